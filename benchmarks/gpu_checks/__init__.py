"""The parts of gpu.py. They use seqmill only through its commands and its documented files."""
