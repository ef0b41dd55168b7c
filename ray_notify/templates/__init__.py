"""The message language: parses and compiles single ICU messages, for any channel."""
