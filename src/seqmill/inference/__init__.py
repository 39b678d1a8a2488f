"""Using a trained model: loading it, and evaluating it on a data set."""
