"""Keeps idle talk from the Router: parallel calls with no history pass it over, and the Router gets all the rest."""
