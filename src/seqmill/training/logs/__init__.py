"""What a run writes for people: the console, `metrics.jsonl`, TensorBoard and the report."""
