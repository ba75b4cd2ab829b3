"""What each table declares about its rows: who may read them, what a purge does, and whether clients are told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

PURGED = "[purged]"  # in place of a text
NOBODY = "purged"  # in place of a name


class Blank(dict[str, object]):
    """A purge leaves the row, since others point to it, and gives these columns these values."""


class Keep(str):
    """A purge leaves the table alone, for this reason."""


@dataclass(frozen=True)
class Policy:
    purge: Literal["delete"] | Blank | Keep
    # The columns that may quote a purged person, each with the column that says when it was written. None means now.
    quotes: Mapping[str, str | None] = field(default_factory=dict)
    unfiltered: str | None = None  # why any space may read it, for a table that is not `InSpace`
    feed: str | None = None  # the `kind` under which `/v1/events` announces its rows
