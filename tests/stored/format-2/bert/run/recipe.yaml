task: bert
out: run
seed: 1
data:
  train:
    path: train.txt
    source: null
    target: null
    encoding: null
    corpora: null
  valid:
    path: valid.txt
    source: null
    target: null
    encoding: null
    corpora: null
  encoding: utf-8
  max_length: 24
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
  separator: null
  document: block
  short_share: 0.1
  vocabulary: null
tokenizer:
  vocab_size: 327  # chosen by the task
  path: null
  add_tokens: null
  add_tags: null
model:
  init: null
  freeze: null
  lora:
    rank: null
    alpha: null
    targets: null
    base_precision: auto
  start: corpus  # chosen by the task
  start_tokens: 16384  # chosen by the engine
  preset: tiny  # chosen by the task
  layers: 1
  width: 8
  heads: 2
  ffn: 8
  norm: layer  # chosen by the task
  norm_place: post  # chosen by the task
  positions: learned  # chosen by the task
  activation: gelu  # chosen by the task
  tie_output: true  # chosen by the task
  dropout: 0.1  # chosen by the task
  attention_dropout: 0.0  # chosen by the task
  activation_dropout: 0.0  # chosen by the task
train:
  steps: 6
  epochs: null
  minutes: 1.0e-09
  batch_tokens: 100
  batch_examples: null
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
  name: muon  # chosen by the engine
  lr: 0.012  # chosen by the engine
  schedule: wsd
  warmup: 0  # chosen by the engine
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
  metric: mlm_loss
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
  accuracy: true
stages: null
mask:
  rate: 0.15
  max_predictions: 80
  whole_word: false
loss:
  next_sentence: true  # chosen by the task
