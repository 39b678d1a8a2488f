"""Architectures: the maths, with no knowledge of data, tasks or processes."""
