"""`seqmill sweep`: a grid of ordinary runs, which share one folder and one cache."""
