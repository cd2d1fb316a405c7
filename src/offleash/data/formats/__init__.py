"""Reads, writes and edits tables as JSONL, JSON, CSV, TSV and Parquet."""
