"""`task=bert`: predicting masked tokens, and whether one text follows another."""
