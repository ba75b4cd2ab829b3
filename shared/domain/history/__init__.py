"""Trajectories, and their summaries."""
