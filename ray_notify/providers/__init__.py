"""Implements each provider's protocol: encoding messages, classifying responses and parsing callbacks."""
