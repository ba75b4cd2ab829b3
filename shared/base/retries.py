"""How long to wait before trying again."""

import random


def backoff(failures: int, longest: float = 30) -> float:
    return min(0.5 * 2.0 ** min(failures - 1, 20), longest) * random.uniform(0.75, 1)
