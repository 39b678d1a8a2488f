"""From plain files to the examples of each update. Nothing here imports torch."""
