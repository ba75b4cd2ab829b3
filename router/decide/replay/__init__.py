"""Runs recorded triggers through a changed Router. Nothing is carried out, and only the cost is stored."""
