"""Finding models in transformers' format, and converting their configs and weights to seqmill's."""
