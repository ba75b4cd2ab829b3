"""A signed webhook for any other service."""
