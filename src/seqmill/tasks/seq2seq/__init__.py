"""The tasks that map one text to another: `seq2seq`, and `mask_predict` in its own folder."""
