"""The built-in tasks, in families. A family imports `common`, and never another family."""
