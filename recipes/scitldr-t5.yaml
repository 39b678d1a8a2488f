# Fine-tune T5-small to sum up a paper's abstract in a sentence.
# It expects SciTLDR as data/scitldr/{train,valid}.jsonl, with the fields `source` and `target`,
# and needs the `transformers` and `rouge` extras.
task: seq2seq
out: runs/scitldr-t5
model.init: google-t5/t5-small
data:
  train: data/scitldr/train.jsonl
  valid: data/scitldr/valid.jsonl
  source_prefix: "summarize: "
train:
  steps: 120
  batch_examples: 8
optim: {lr: 0.0005, warmup: 0.1}
valid:
  metric: rougeL
  max_examples: 100
