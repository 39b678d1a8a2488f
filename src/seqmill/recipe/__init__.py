"""Recipes: the schema of the core keys, and reading them from YAML and the command line."""
