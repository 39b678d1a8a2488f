"""Searching for outputs, with any model that offers a `Decoding`."""
