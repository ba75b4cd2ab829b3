"""How long to wait before trying again."""

import random
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

LONGEST_ASKED_WAIT = 3600


def backoff(failures: int, longest: float = 30) -> float:
    return min(0.5 * 2.0 ** min(failures - 1, 20), longest) * random.uniform(0.75, 1)


def retry_after(headers: Mapping[str, str], default: float = 0) -> float:
    """Return the seconds that `Retry-After` asks for, in either of its two forms, or in OpenAI's milliseconds."""
    value, milliseconds = headers.get("retry-after", ""), headers.get("retry-after-ms")
    try:
        if milliseconds:
            seconds = float(milliseconds) / 1000
        else:
            seconds = float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return default
    return min(seconds, LONGEST_ASKED_WAIT) if seconds > 0 else 0
