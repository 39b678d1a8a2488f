# English to German, for the best score.
task: seq2seq
out: runs/multi30k-best
data:
  train: {source: data/multi30k/train.en, target: data/multi30k/train.de}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
tokenizer.vocab_size: 6000
model: {layers: 4, decoder_layers: 3, width: 192, heads: 4, ffn: 512, positions: rotary, dropout: 0.2}
train: {epochs: 36, batch_tokens: 2048}
optim: {weight_decay: 0.2, decay_share: 0.8}
valid.every: 2000
