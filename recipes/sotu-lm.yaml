# A small language model of the State of the Union addresses.
# It expects data/sotu/{train,valid}.txt, with a blank line between addresses.
task: causal_lm
out: runs/sotu-lm
data:
  train: data/sotu/train.txt
  valid: data/sotu/valid.txt
tokenizer.vocab_size: 8000
model:
  preset: small
  dropout: 0
train.epochs: 1
