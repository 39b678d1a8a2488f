"""`task=elmo`: the bidirectional LSTM language model."""
