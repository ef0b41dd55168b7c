"""HTTP/1.1, HTTP/2, TLS and connection pools, shared by the providers."""
