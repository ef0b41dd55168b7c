"""Stores users with their addresses, topics and consent."""
