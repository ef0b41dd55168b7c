"""The requests, responses and errors of the API. The server validates with these same classes."""
