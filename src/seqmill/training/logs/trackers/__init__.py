"""Experiment trackers: Weights & Biases and MLflow.

The run only writes files. For each tracker, a process of its own follows them and sends what that
tracker lacks. So a library that fails or hangs cannot touch training, and what was missed is sent
later. `logger.py` is the run's side, and nothing else here imports torch.
"""
