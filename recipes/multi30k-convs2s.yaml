# ConvS2S, English to German. It expects Multi30k as recipes/multi30k.yaml does.
task: seq2seq
out: runs/multi30k-convs2s
data:
  train: {source: data/multi30k/train.en, target: data/multi30k/train.de}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
model.architecture: convs2s
model.dropout: 0.2
train.epochs: 2
