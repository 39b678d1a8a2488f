"""The tasks whose model is a BERT-style encoder. The modules directly here are what they share."""
