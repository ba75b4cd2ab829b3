"""Delivers what the agent says."""
