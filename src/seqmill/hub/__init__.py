"""Models in transformers' format: finding them, and their settings and weights as ours."""
