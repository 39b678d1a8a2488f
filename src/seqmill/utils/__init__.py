"""Helpers that know nothing of models or data: errors, files, messages, devices and randomness."""
