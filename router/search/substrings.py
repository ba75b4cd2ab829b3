"""Conditions that find any part of a text, in any case.

Neither database can be left to fold case: SQLite folds only ASCII, and PostgreSQL only what its locale says. So each
letter becomes the set of its cases, which both match by themselves.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, or_

from nightdesk.shared.db.database import Tx

_CASED_BELOW = 0x1F000  # no later character has cases


def contains(tx: Tx, part: str, *columns: SQLColumnExpression[Any]) -> ColumnElement[bool]:
    """Return a condition that one of the columns has this part. No index helps, so bound the rows that it reads."""
    folded = part.casefold()
    forms = part, folded.replace("\u0307", ""), folded.replace("ss", "ß")
    spellings = {unicodedata.normalize(norm, form) for form in forms for norm in ("NFC", "NFD")}
    if tx.get_bind().dialect.name == "sqlite":
        operator, patterns = "GLOB", {f"*{_pattern(each, _for_glob)}*" for each in spellings if each}
    else:
        operator, patterns = "~", {_pattern(each, re.escape) for each in spellings if each}
    return or_(*(column.bool_op(operator)(pattern) for column in columns for pattern in sorted(patterns)))


def _pattern(text: str, literal: Callable[[str], str]) -> str:
    return "".join(f"[{cases}]" if (cases := _cases().get(_folded(each))) else literal(each) for each in text)


def _for_glob(character: str) -> str:
    return f"[{character}]" if character in "*?[" else character


def _folded(character: str) -> str:
    """Going by way of the capital, and without a dot above, makes Turkish's four kinds of i one letter."""
    return character.upper().casefold().replace("\u0307", "")


@cache
def _cases() -> dict[str, str]:
    found = defaultdict[str, str](str)
    for character in map(chr, range(_CASED_BELOW)):
        if character.lower() != character.upper():
            found[_folded(character)] += character
    return dict(found)
