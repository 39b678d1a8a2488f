# English to German image captions (github.com/multi30k/dataset), with every default.
task: seq2seq
out: runs/multi30k
data:
  train:
    source: data/multi30k/train.en
    target: data/multi30k/train.de
  valid:
    source: data/multi30k/val.en
    target: data/multi30k/val.de
