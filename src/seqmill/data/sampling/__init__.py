"""Samplers, which decide the examples of each update."""
