"""Commands that study or convert a run without training it for keeps."""
