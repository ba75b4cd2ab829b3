"""A session's own copy of a project."""
