"""`seqmill check`: what a recipe's data is like, and how long its run would take."""
