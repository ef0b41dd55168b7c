"""Exports and erases the personal data of a user or an address."""
