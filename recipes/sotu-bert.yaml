# A small BERT on the State of the Union addresses: short sequences, and then longer ones.
# It expects data/sotu/{train,valid}.txt: a sentence a line, and a blank line between addresses.
task: bert
out: runs/sotu-bert
data:
  train: data/sotu/train.txt
  valid: data/sotu/valid.txt
tokenizer.vocab_size: 8000
model:
  preset: small
  dropout: 0
train:
  steps: 1000
  batch_tokens: 4096
stages:
  - {steps: 0.9, max_length: 64}
  - {max_length: 128, lr: 0.002}
