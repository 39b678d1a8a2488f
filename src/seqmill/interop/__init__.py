"""Importing models from other libraries, and exporting models to them."""
