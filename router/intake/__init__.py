"""Stores triggers, and settles those that need no model."""
