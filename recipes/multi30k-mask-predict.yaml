# Mask-Predict, English to German. Train recipes/multi30k.yaml first: this goes on from its weights.
task: mask_predict
out: runs/multi30k-mask-predict
model.init: runs/multi30k
data:
  train: {source: data/multi30k/train.en, target: data/multi30k/train.de}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
train.epochs: 4
valid.max_examples: 400
