# Adversarial training. Train recipes/sotu-infill.yaml first: this goes on from its weights.
task: maskgan
out: runs/sotu-maskgan
model.init: runs/sotu-infill
data:
  train: data/sotu/train.txt
  valid: data/sotu/valid.txt
train:
  steps: 200
  batch_tokens: 512
valid:
  every: 100
  max_examples: 500
