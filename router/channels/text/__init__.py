"""Markdown and HTML, as the channels need them."""
