# Self-critical training. Train recipes/multi30k.yaml first: this goes on from its weights.
task: seq2seq
out: runs/multi30k-self-critical
model.init: runs/multi30k
data:
  train: {source: data/multi30k/train.en, target: data/multi30k/train.de}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
loss.reward: chrf
train:
  steps: 100
  batch_tokens: 1024
optim.warmup: 0.1
valid.metric: greedy_reward
