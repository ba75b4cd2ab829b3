"""What one purge is about, and what it has found so far."""

from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, delete, select, update

from nightdesk.cli.upkeep.purging.quotes import Quotes
from nightdesk.shared.base.text import Event, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Base, Numbered, Session
from nightdesk.shared.db.schema.policy import NOBODY, PURGED, Blank

Row = TypeVar("Row", bound=Numbered)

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

    def erase(self, row: Numbered, *texts: str | None, counted: bool = True) -> None:
        """Delete or blank the row, as its table's policy says. It is counted unless an earlier purge blanked it."""
        self.gone.add(row.ref)
        self.counts[row.__tablename__] += counted and not is_blank(row)
        self.note(*texts)
        if isinstance(row.policy.purge, Blank):
            for column, value in row.policy.purge.items():
                setattr(row, column, copy(value))
        else:
            self.tx.delete(row)

    def erase_where(self, table: type[Base], *where: ColumnElement[bool]) -> None:
        purge = table.policy.purge
        self.tx.execute((update(table).values(purge) if isinstance(purge, Blank) else delete(table)).where(*where))

    def note(self, *texts: str | None) -> None:
        """Remember these texts, so that `is_copy` recognises them."""
        self._heads |= {_head(text) for text in texts if text}

    def is_copy(self, text: object) -> bool:
        return isinstance(text, str) and _head(text) in self._heads

    def is_theirs(self, event: Event) -> bool:
        """Return whether this line of a prompt stands for something that is purged."""
        kind = event.get("kind")
        ids = [event.get(key) for key in (*_IDS, *(["session"] if kind in ("session", "brief", "child") else []))]
        ids += [str(event.get("text")).partition(" ")[0]] if kind == "schedule" else []
        people = [event.get("sender"), event.get("from"), str(event.get("by")).partition(" ")[2]]
        return (
            any(isinstance(ref, str) and ref in self.gone for ref in ids)
            or any(isinstance(name, str) and name in self.names for name in people)
            or (kind in _COPIES and not any(ids) and self.is_copy(event.get("text") or event.get("brief")))
        )

    def unquote(self, row: Numbered, when: float, column: str) -> None:
        """Take the person's words out of a row that stays."""
        value: Any = getattr(row, column)
        if self.quotes and (kept := self.quotes.remove(value, when, self.is_theirs)) != value:
            setattr(row, column, kept)
            self.edited.add(row.ref)

    def each(self, table: type[Row], *where: ColumnElement[bool], options: Any = ()) -> Iterator[Row]:
        """Yield a table's rows in order, with few in memory. They may be changed or deleted on the way."""
        query, after = select(table).where(*where).options(*options).order_by(table.id).limit(_AT_ONCE), 0
        while rows := self.tx.scalars(query.where(table.id > after)).all():
            after = rows[-1].id
            self.advance(f"{table.__tablename__}, at {rows[-1].ref}")
            yield from rows


def is_blank(row: Numbered) -> bool:
    """Return whether a purge has blanked the row's text and names. A row that was all one quotation keeps its names."""
    blank = row.policy.purge if isinstance(row.policy.purge, Blank) else {}
    marks = {column: value for column, value in blank.items() if value in (PURGED, NOBODY)}
    return PURGED in marks.values() and all(getattr(row, column) == value for column, value in marks.items())


def _head(text: str) -> int:
    return hash(headline(text[: 20 * _HEAD], _HEAD))
