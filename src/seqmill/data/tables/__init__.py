"""Named columns from CSV, TSV, JSON, Parquet and workbooks. Every cell is text."""
