"""The settings, and what follows from them alone."""
