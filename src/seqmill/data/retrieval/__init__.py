"""The files of retrieval: queries, documents, judgements and runs. Their ids are always text."""
