"""`task=mask_predict`: translating all of a sentence's tokens at once."""
