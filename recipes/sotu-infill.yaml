# MaskGAN's generator, trained by likelihood on the State of the Union addresses.
# It expects data/sotu/{train,valid}.txt, with one sentence a line.
task: maskgan
out: runs/sotu-infill
data:
  train: data/sotu/train.txt
  valid: data/sotu/valid.txt
mask.kind: span
tokenizer.vocab_size: 4000
model.dropout: 0.1
train:
  epochs: 1
  batch_tokens: 2048
valid.max_examples: 1000
