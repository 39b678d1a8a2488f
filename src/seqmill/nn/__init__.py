"""Layers and losses over packed batches.

A packed batch holds its sequences back to back, with no padding, so activations are
`[tokens, width]`. A `layout.Layout` says where each sequence begins and ends.
"""
