"""Model architectures, which know nothing of data, tasks or processes."""
