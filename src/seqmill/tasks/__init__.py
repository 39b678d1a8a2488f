"""Tasks: what is learnt from which examples, and how it is judged."""
