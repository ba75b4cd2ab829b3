"""Thinking while idle. It has a turn of its own, so no message ever waits for it."""
