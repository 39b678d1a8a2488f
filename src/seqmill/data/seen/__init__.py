"""Keeping apart what a model is trained on and what it is scored on."""
