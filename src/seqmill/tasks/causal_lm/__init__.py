"""`task=causal_lm`: predicting each next token of a document."""
