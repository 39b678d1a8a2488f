"""Named columns from CSV, TSV, JSON Lines and Parquet. Every cell is text."""
