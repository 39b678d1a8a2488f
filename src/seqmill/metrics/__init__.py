"""Scores of generated text and of rankings, computed by the field's own libraries."""
