"""A model's verdicts on whether sessions make progress."""
