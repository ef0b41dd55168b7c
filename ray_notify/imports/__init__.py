"""Reads users files and audience files, and merges their rows into the database."""
