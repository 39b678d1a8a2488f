# English sonnets. It expects Deep-speare's (github.com/jhlau/deepspeare) as
# data/sonnets/deepspeare.{train,valid}.txt. Rhyme needs the `rhyme` extra.
task: songnet
out: runs/sonnets
data:
  train: data/sonnets/deepspeare.train.txt
  valid: data/sonnets/deepspeare.valid.txt
tokenizer.min_count: 3
model.dropout: 0.2
train.epochs: 4
valid.max_examples: 100
