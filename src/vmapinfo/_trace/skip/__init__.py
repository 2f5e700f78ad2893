"""Skips large operators: placeholders stand in for their results."""
