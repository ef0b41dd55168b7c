"""Benchmarks that compare ray-notify with its peers in the same run. See `python -m benchmarks --help`."""
