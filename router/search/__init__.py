"""Finding what was said and done."""
