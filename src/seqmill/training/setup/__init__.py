"""The steps from a user's settings to a run that is ready for its first update."""
