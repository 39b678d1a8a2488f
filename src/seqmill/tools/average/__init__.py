"""`seqmill average`: choosing some of a run's models, and writing their mean."""
