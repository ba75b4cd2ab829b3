"""A personal machine: its owner's policy, and the questions put to them."""
