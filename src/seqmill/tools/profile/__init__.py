"""`seqmill profile`: where the time of a recipe's updates goes."""
