"""Thinkers: scripts in the data folder that watch the team's trajectory from a sandbox."""
