"""Limits on a sandbox's memory, processes and disk."""
