# English to German, for the best score.
task: seq2seq
out: runs/multi30k-best
data:
  train: {source: data/multi30k/train.en, target: data/multi30k/train.de}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
tokenizer.vocab_size: 5000
model: {layers: 4, decoder_layers: 3, width: 192, heads: 4, ffn: 512, dropout: 0.25}
train: {epochs: 12, batch_tokens: 2048}
optim: {weight_decay: 0.1, decay_share: 0.8}
valid: {every: 1000, beam: 5}
