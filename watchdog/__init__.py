"""Keeps work moving when a process dies or a session is stuck."""
