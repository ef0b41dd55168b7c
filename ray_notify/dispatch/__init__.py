"""Moves due rows from the queue to gateway mailboxes: dispatcher, fan-out task and router."""
