"""Exporting models to Hugging Face transformers."""
