"""Talking to the agent, and fetching what it made."""
