"""Commands that inspect, measure or demonstrate training, and that average its checkpoints."""
