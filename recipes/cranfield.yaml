# Fine-tune a hub cross-encoder on Cranfield, with BM25 as the first stage.
# It expects data/cranfield/{queries.tsv,docs.tsv,qrels.txt}, and needs the `rerank` extra.
# Every fifth query is in recipes/cranfield/test.txt, and has no part in the run.
task: rerank
out: runs/cranfield
model:
  init: cross-encoder/ms-marco-MiniLM-L6-v2
  # So few queries teach the blocks less than they make them forget. Only the words are learnt.
  freeze: encoder,heads
  dropout: 0
data:
  queries: data/cranfield/queries.tsv
  docs: data/cranfield/docs.tsv
  qrels: data/cranfield/qrels.txt
  train: recipes/cranfield/train.txt
  valid: recipes/cranfield/valid.txt
  depth: 20
  doc_length: 128
  judged_negatives: 1
loss.negatives: 3
optim.lr: 0.001
train:
  epochs: 6
  batch_examples: 4
valid.every_epochs: 3
