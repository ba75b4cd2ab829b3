"""Search by meaning: the embedding models, the stored vectors, and finding the nearest."""
