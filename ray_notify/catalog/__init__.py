"""Loads, validates, lints, publishes and caches templates."""
