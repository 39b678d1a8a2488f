"""The training engine, which turns a recipe into a run folder. Nothing here names a task."""
