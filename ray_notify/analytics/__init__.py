"""Exports events to Parquet and builds reports, outside the send path."""
