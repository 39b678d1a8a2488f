"""`task=rerank`: scoring how well a document answers a query."""
