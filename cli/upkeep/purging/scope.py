"""What one purge is about, and what it has found so far."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, select

from nightdesk.cli.upkeep.purging.quotes import Quotes
from nightdesk.shared.base.text import Event, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Numbered, Session

Row = TypeVar("Row", bound=Numbered)

NOBODY = "purged"  # in place of a name
_AT_ONCE = 200
_HEAD = 150  # characters, which even a shortened copy has
_IDS = ("trigger", "id", "memory", "step_id")
_COPIES = ("earlier", "steer", "fact", "preference", "goal", "session")  # lines that may name no id


@dataclass
class Scope:
    tx: Tx
    names: frozenset[str]  # empty in a purge by age
    before: float  # 0 in a purge by person
    quotes: Quotes
    advance: Callable[[str], None]
    gone: set[str] = field(default_factory=set)  # public ids, such as t7 and s2
    edited: set[str] = field(default_factory=set)  # of what stays, less a quotation
    touched: set[str] = field(default_factory=set)  # the other trajectories that had read some of it
    threads: set[int] = field(default_factory=set)
    files: set[int] = field(default_factory=set)
    stopped: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    _heads: set[int] = field(default_factory=set)

    def owns(self, space: str) -> bool:
        return space.startswith("private:") and space.removeprefix("private:") in self.names

    def has_session(self, number: int | None) -> bool:
        return number is not None and Session.ref_of(number) in self.gone

    def is_old(self, moment: float, session: int | None = None) -> bool:
        """Return whether a row is old enough to purge. What belongs to a session stays for as long as that does."""
        return moment < self.before and (session is None or self.has_session(session))

    def take(self, row: Numbered, *texts: str | None, new: bool = True) -> None:
        self.gone.add(row.ref)
        self.counts[row.__tablename__] += new
        self.note(*texts)

    def note(self, *texts: str | None) -> None:
        """Remember these texts, so that `is_copy` recognises them."""
        self._heads |= {_head(text) for text in texts if text}

    def is_copy(self, text: object) -> bool:
        return isinstance(text, str) and _head(text) in self._heads

    def is_theirs(self, event: Event) -> bool:
        """Whether this line of a prompt stands for something that is purged."""
        kind = event.get("kind")
        ids = [event.get(key) for key in (*_IDS, *(["session"] if kind in ("session", "brief", "child") else []))]
        ids += [str(event.get("text")).partition(" ")[0]] if kind == "schedule" else []
        people = [event.get("sender"), event.get("from"), str(event.get("by")).partition(" ")[2]]
        return (
            any(isinstance(ref, str) and ref in self.gone for ref in ids)
            or any(isinstance(name, str) and name in self.names for name in people)
            or (kind in _COPIES and not any(ids) and self.is_copy(event.get("text") or event.get("brief")))
        )

    def unquote(self, row: Numbered, when: float, *columns: str) -> bool:
        """Takes their words out of a row that stays. Returns whether there were any."""
        changed = False
        for column in columns if self.quotes else ():
            value: Any = getattr(row, column)
            if (kept := self.quotes.remove(value, when, self.is_theirs)) != value:
                setattr(row, column, kept)
                changed = True
        if changed:
            self.edited.add(row.ref)
        return changed

    def each(self, table: type[Row], *where: ColumnElement[bool], options: Any = ()) -> Iterator[Row]:
        """Yield a table's rows in order, with few in memory. They may be changed or deleted on the way."""
        query, after = select(table).where(*where).options(*options).order_by(table.id).limit(_AT_ONCE), 0
        while rows := self.tx.scalars(query.where(table.id > after)).all():
            after = rows[-1].id
            self.advance(f"{table.__tablename__}, at {rows[-1].ref}")
            yield from rows


def _head(text: str) -> int:
    return hash(headline(text[: 20 * _HEAD], _HEAD))
