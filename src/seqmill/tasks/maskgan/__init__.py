"""`task=maskgan`: filling the blanks in text, by likelihood and then against a discriminator."""
