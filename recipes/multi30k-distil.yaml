# English to German, by a student with a shallower decoder, for greedy search (--beam 1). It learns from
# the references and from a teacher's translations of the same sources. Train multi30k-best.yaml first.
task: seq2seq
out: runs/multi30k-distil
data:
  train:
    - {name: real, source: data/multi30k/train.en, target: data/multi30k/train.de, weight: 1}
    - {name: distilled, source: data/multi30k/train.en, translate_with: runs/multi30k-best, weight: 2}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
tokenizer.vocab_size: 6000
model: {layers: 4, decoder_layers: 2, width: 192, heads: 4, ffn: 512, positions: rotary, dropout: 0.1}
train: {epochs: 12, batch_tokens: 2048}
optim.decay_share: 0.8
valid.every: 2000
