"""A run's loggers: the console, `metrics.jsonl`, TensorBoard and the report.

The run talks to one `RunLogger`. To add a destination, subclass it and list it in `build_logger`.
"""
