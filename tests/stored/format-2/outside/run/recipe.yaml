task: classify:Classify
out: run
seed: 1
data:
  train:
    path: train.csv
    source: null
    target: null
    encoding: null
    corpora: null
  valid:
    path: valid.csv
    source: null
    target: null
    encoding: null
    corpora: null
  encoding: utf-8
  max_length: null
  cache: null
  temperature: null
  format: null
  delimiter: null
  quoted: null
  strict: true
  deduplicate: false
  hold_out: 1000
  columns:
    text: text
    label: label
tokenizer:
  vocab_size: null
  path: null
  add_tokens: null
  add_tags: null
model:
  init: ../bert/run
  freeze: null
  lora:
    rank: null
    alpha: null
    targets: null
    base_precision: auto
train:
  steps: 6
  epochs: null
  minutes: 1.0e-09
  batch_tokens: null
  batch_examples: 4
  micro_tokens: 2048  # chosen by the engine
  recompute: false
  shuffle: true
  curriculum: 0
  epoch_batches: null
  clip: 1.0
  precision: auto
  device: cpu
  fixed_shapes: auto
  compile: auto
optim:
  name: adamw  # chosen by the task
  lr: 0.0001  # chosen by the task
  schedule: wsd
  warmup: 1  # chosen by the engine
  decay_share: 0.6
  shrink: 0.1
  anneal_from: null
  epoch_rates: null
  min_lr: 0.0
  width: null
  cycle: run
  epoch_decay: 1.0
  weight_decay: 0.01  # chosen by the engine
  beta1: 0.9
  beta2: 0.98  # chosen by the engine
  eps: 1.0e-08  # chosen by the engine
  bias_correction: true
  momentum: 0.9
  accumulator: 1.0
  average: 0.0
parallel:
  processes: 1
  strategy: data
  pipeline_stages: null
  split: null
  schedule: 1f1b
  average_every: 4
  timeout: 300.0
  restarts: 3
valid:
  every: 2
  every_epochs: null
  at: null
  snapshots: false
  metric: loss
  patience: null
  max_examples: null
checkpoint:
  every: 100  # chosen by the engine
  keep: 1
log:
  every: 1
  gradients: false
  tensorboard: false
  trackers: null
  trace: null
stages: null
