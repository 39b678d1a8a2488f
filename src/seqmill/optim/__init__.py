"""Optimisers, learning-rate schedules, and a moving average of the weights."""
