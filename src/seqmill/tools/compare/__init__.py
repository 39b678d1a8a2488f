"""`seqmill compare`: whether one system's outputs are better than another's, and where."""
