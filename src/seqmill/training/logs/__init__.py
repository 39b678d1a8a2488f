"""A run's loggers: the console, `metrics.jsonl`, TensorBoard, the report and trackers.

The run talks to one `RunLogger`. To add a destination, subclass it and list it in `build_logger`.
"""
