"""Reaches an engine that shares no files or kernel with the daemon, through a container that runs the daemon's code."""
