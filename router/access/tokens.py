"""How tokens, cookies and pairing codes are stored."""

import hashlib


def digest(secret: str) -> str:
    """Return the hash of a token or code. These are long and random, so a fast hash is enough."""
    return hashlib.sha256(secret.strip().encode()).hexdigest()
