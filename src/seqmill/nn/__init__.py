"""Building blocks over packed `[tokens, width]` activations."""
