"""The page about one run or several, and their ranked table, made from their folders alone."""
