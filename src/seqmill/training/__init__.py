"""The engine: from a recipe to a run folder. Nothing here names a task."""
