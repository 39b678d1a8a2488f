"""Decoding: beam search, sampling and their constraints, for any model with a `DecoderState`."""
