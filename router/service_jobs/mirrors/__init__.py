"""Serves the mirrors of repositories to sandboxes, which so need no token."""
