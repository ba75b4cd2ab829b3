"""Checking out a repository, and publishing a pull request."""
