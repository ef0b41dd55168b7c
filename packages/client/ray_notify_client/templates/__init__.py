"""Validates a send against its template. The server and `FakeServer` share this code."""
