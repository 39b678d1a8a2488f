# A small BERT on the State of the Union addresses.
# It expects data/sotu/{train,valid}.txt: a sentence a line, and a blank line between addresses.
task: bert
out: runs/sotu-bert
data:
  train: data/sotu/train.txt
  valid: data/sotu/valid.txt
  max_length: 64
tokenizer.vocab_size: 8000
model:
  preset: small
  dropout: 0
train:
  steps: 900
  batch_tokens: 4096
optim.warmup: 0.04
