"""Deleting a person's data, or old data."""
