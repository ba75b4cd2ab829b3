"""Gives each session the environment that its projects ask for: image, variables, setup and services."""
