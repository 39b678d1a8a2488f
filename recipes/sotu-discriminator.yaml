# MaskGAN's discriminator, trained alone against the generator of recipes/sotu-infill.yaml.
task: maskgan
out: runs/sotu-discriminator
model:
  init: runs/sotu-infill
  freeze: generator,critic
  dropout: 0
data:
  train: data/sotu/train.txt
  valid: data/sotu/valid.txt
mask.kind: span
loss.rollouts: 1
optim:
  name: muon
  discriminator_lr: 0.003
train:
  epochs: 2
  batch_tokens: 2048
valid:
  every: 500
  max_examples: 1000
