"""Per-user limits, counted in Redis."""
