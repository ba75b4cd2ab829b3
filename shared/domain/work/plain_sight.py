"""Text for a person to approve, in which nothing is hidden from them."""

import re

_UNUSUAL = re.compile(r"\r(?!\n)|[^\t\n\r -~]")
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\uffa0\ufe00-\ufe0f\U000e0100-\U000e01ef]")


def visible(text: str) -> str:
    """Return the text with each character that shows as nothing, or moves or hides others, spelled as its escape."""
    return _UNUSUAL.sub(lambda found: _spelled(found[0]), text)


def _spelled(char: str) -> str:
    return char if char.isprintable() and not _BLANK.match(char) else ascii(char)[1:-1]
