"""Campaigns, which send one message to an audience of users."""
