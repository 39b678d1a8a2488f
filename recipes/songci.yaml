# Song Ci, written to a tune's form. It expects data/songci/{train,valid}.txt, in SongNet's line
# format, as made from the Quan Song Ci of github.com/chinese-poetry. Rhyme needs the `rhyme` extra.
task: songnet
out: runs/songci
data:
  train: data/songci/train.txt
  valid: data/songci/valid.txt
model.dropout: 0.1
train:
  epochs: 1
  batch_tokens: 2048
optim.warmup: 66
valid.max_examples: 200
