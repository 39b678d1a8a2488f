# A small ELMo on the State of the Union addresses.
# It expects data/sotu/{train,valid}.txt, with one sentence a line.
task: elmo
out: runs/sotu-elmo
data:
  train: data/sotu/train.txt
  valid: data/sotu/valid.txt
tokenizer.unit: words  # The text is not tokenised.
train:
  epochs: 1
  batch_tokens: 1280
valid.every: 400
