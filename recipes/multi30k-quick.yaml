# English to German, to a useful model in the shortest time.
task: seq2seq
out: runs/multi30k-quick
data:
  train: {source: data/multi30k/train.en, target: data/multi30k/train.de}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
tokenizer.vocab_size: 6000
model: {layers: 3, decoder_layers: 2, width: 128, heads: 4, ffn: 384, positions: rotary, norm_place: post, dropout: 0}
model.start_tokens: 262144  # About half of the corpus.
train: {steps: 350, batch_tokens: 1536}
optim: {lr: 0.012, warmup: 0.04, momentum: 0.8, weight_decay: 0.1, decay_share: 0.7}
valid.every: 350
checkpoint.every: 250
