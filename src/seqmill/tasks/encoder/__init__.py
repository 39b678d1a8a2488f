"""The tasks whose model is a BERT-style encoder."""
