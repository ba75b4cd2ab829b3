"""What a purge has found. It is stored before anything is changed, since a row that is erased tells nothing more."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from nightdesk.cli.upkeep.purging.marks import Marks


@dataclass
class Trail:
    """What has been met so far in one trajectory."""

    answering: bool = False  # its next reply, with that reply's results, answers their words
    replied: bool = False


@dataclass
class Notes:
    marks: Marks | None = None  # up to which the store has been looked through
    todo: list[tuple[str, Any]] = field(default_factory=list)  # a change of `erase`, and which row it is for
    gone: set[str] = field(default_factory=set)  # public ids, such as t7 and s2
    edited: set[str] = field(default_factory=set)  # of what stays, less a quotation
    touched: set[str] = field(default_factory=set)  # the other trajectories that had read some of it
    threads: set[int] = field(default_factory=set)
    files: set[int] = field(default_factory=set)
    trails: dict[str, Trail] = field(default_factory=dict)
    heads: set[int] = field(default_factory=set)  # digests of how the purged texts begin
    quotes: dict[int, float] = field(default_factory=dict)  # digests of their runs of words, and since when
    stopped: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def packed(self) -> bytes:
        return zlib.compress(_FORM.dump_json(self), 1)

    @staticmethod
    def unpacked(content: bytes) -> "Notes":
        return _FORM.validate_json(zlib.decompress(content))


_FORM = TypeAdapter(Notes)
