"""How well, and how fast, a long past is brought back."""
