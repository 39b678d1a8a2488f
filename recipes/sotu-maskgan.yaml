# Adversarial training. Train recipes/sotu-discriminator.yaml first: this goes on from its weights.
task: maskgan
out: runs/sotu-maskgan
model.init: runs/sotu-discriminator
data:
  train: data/sotu/train.txt
  valid: data/sotu/valid.txt
mask.kind: span
optim: {discriminator_lr: 0.0003, warmup: 0.1}
train:
  steps: 150
  batch_tokens: 512
valid.max_examples: 1000
