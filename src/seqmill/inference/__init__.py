"""Using a stored model: loading it as a predictor, and evaluating it on a data set."""
