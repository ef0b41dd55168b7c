"""Decides what a recipient is sent. A send and a dry run share this code."""
