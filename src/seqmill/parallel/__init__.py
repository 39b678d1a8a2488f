"""Strategies: how gradients are made and applied. The loop says when."""
