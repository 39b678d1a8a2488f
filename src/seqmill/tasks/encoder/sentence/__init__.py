"""Models in sentence-transformers' format, which embed lines as that library does."""
