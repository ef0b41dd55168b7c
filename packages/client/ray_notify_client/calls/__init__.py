"""The methods of both clients, one module for each part of the API."""
