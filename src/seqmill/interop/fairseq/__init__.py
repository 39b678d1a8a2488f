"""Importing fairseq's checkpoints."""
