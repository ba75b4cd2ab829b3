"""What the lists of sessions and of triggers share: their search, their filters and their pages."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sqlalchemy import ColumnElement, Select, String, cast, select

from nightdesk.router.web.dashboard.visit import ROWS, Values, Visit
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session, Trigger
from nightdesk.shared.domain.standing import rows as standings

Row = TypeVar("Row", bound=Session | Trigger)
Condition = ColumnElement[bool]

SEARCHED = 10_000  # rows that one page of a search reads
SIFTED = 300  # rows whose standing one page works out, to filter by it
LONGEST = 200  # characters of a search
SPACES = {"team": "The team's", "private": "Private", "public": "Public"}


@dataclass(frozen=True)
class Tab:
    label: str
    where: Sequence[Condition] = ()
    tone: str | None = None  # of the standings that it lists


@dataclass(frozen=True)
class Listing(Generic[Row]):
    table: type[Row]
    tabs: Mapping[str, Tab]  # by `show`. The first is the default
    has: Callable[[Tx, str], Condition]  # whether a row has this word

    def load(self, tx: Tx, visit: Visit, *where: Condition) -> Values:
        """Return a page of the rows that have every word of `q`, newest first."""
        asked, table = visit.asked, self.table
        chosen = asked["show"] if asked.get("show") in self.tabs else next(iter(self.tabs))
        tab, words = self.tabs[chosen], search_of(visit).split()
        query = select(table).where(*where, *tab.where)
        if (space := asked.get("space")) in SPACES:
            query = query.where(table.space == space if space == spaces.TEAM else table.space.startswith(f"{space}:"))
        oldest = self._search_ends_at(tx, visit) if words else None
        matching = query.where(*(self.has(tx, word) for word in dict.fromkeys(words)), table.id >= (oldest or 0))
        found, older = visit.newest(tx, table, matching, SIFTED if tab.tone else ROWS)
        if len(words) == 1 and "before" not in asked:
            found = list(dict.fromkeys([*self._named(tx, query, words[0]), *found]))
        standings.read_ahead(tx, found)
        if tab.tone:
            found = [row for row in found if standings.of(tx, row).tone == tab.tone]
            found, older = found[:ROWS], visit.link_before(found[ROWS - 1].ref) if found[ROWS:] else older
        further = visit.link_before(table.ref_of(oldest)) if oldest and not older else None
        shown: Values = {"rows": found, "older": older, "further": further, "searched": SEARCHED, "longest": LONGEST}
        kept = {name: value for name, value in asked.items() if value and name not in ("show", "before")}
        tabs = {name: each.label for name, each in self.tabs.items()}
        return shown | {"tabs": tabs, "chosen": chosen, "asked": kept, "spaces": SPACES}

    def _named(self, tx: Tx, query: Select[Row], word: str) -> Sequence[Row]:
        """Return the row with just this id, however old it is."""
        number = self.table.number_of(word.lower())
        return tx.scalars(query.where(self.table.id == number)).all() if number else []

    def _search_ends_at(self, tx: Tx, visit: Visit) -> int | None:
        """Return the oldest row that this page searches, if there are older ones. No index finds a part of a word."""
        query = select(self.table.id).order_by(self.table.id.desc()).offset(SEARCHED - 1).limit(2)
        before = self.table.number_of(visit.asked.get("before", ""))
        with tx.everywhere():  # or it would read any number of other spaces' rows
            ends = tx.scalars(query.where(self.table.id < before) if before else query).all()
        return ends[0] if len(ends) == 2 else None


def search_of(visit: Visit) -> str:
    return visit.asked.get("q", "")[:LONGEST].strip()


def in_id(table: type[Session | Trigger], word: str) -> list[Condition]:
    """Return the condition that a row's id has this word in it, if the word could be part of one."""
    if not (part := re.fullmatch(f"({table.prefix})?([0-9]+)", word.lower())):
        return []
    digits = cast(table.id, String)
    return [digits.startswith(part[2]) if part[1] else digits.contains(part[2])]
