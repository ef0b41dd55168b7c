"""The domain types and the settings, which every other package may import."""
