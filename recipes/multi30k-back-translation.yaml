# English to German, from 5,000 pairs and 24,000 more German lines. First divide Multi30k:
#
#   mkdir few && head -n 5000 data/multi30k/train.en > few/pairs.en
#   head -n 5000 data/multi30k/train.de > few/pairs.de && tail -n +5001 data/multi30k/train.de > few/text.de
#
# Then train the teacher, from German to English, and after it this recipe:
#
#   seqmill train task=seq2seq data.train.source=few/pairs.de data.train.target=few/pairs.en \
#       data.valid.source=data/multi30k/val.de data.valid.target=data/multi30k/val.en out=runs/multi30k-reverse
task: seq2seq
out: runs/multi30k-back-translation
data:
  train:
    - {name: real, source: few/pairs.en, target: few/pairs.de, weight: 1}
    - {name: back-translated, target: few/text.de, translate_with: runs/multi30k-reverse, weight: 3}
  valid: {source: data/multi30k/val.en, target: data/multi30k/val.de}
tokenizer.vocab_size: 4000
model: {layers: 3, decoder_layers: 2, width: 128, heads: 4, ffn: 384, positions: rotary, dropout: 0.1}
train: {steps: 3000, batch_tokens: 1024}
optim: {lr: 0.007, decay_share: 0.9}
valid.every: 1000
