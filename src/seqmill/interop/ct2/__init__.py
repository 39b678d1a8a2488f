"""Exporting models to CTranslate2, and searching with it."""
