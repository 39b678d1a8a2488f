"""The files of retrieval: queries, documents, judgements and runs. Ids are always text."""
