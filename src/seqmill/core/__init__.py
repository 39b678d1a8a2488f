"""All that the engine knows of a task: its interface, and the folders that store its models."""
