"""What one purge is about, and how it looks through the store."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, select

from nightdesk.cli.upkeep.purging.marks import Changed, Marks, changed, chunks
from nightdesk.cli.upkeep.purging.notes import Notes
from nightdesk.cli.upkeep.purging.quotes import Quotes, digest
from nightdesk.shared.base.text import Event, headline
from nightdesk.shared.db.schema import Numbered, Session
from nightdesk.shared.db.schema.policy import NOBODY, PURGED, Blank
from nightdesk.shared.db.tx import Row, Tx

_AT_ONCE = 200
_HEAD = 150  # characters, which even a shortened copy has
_IDS = ("trigger", "id", "memory", "step_id")
_COPIES = ("earlier", "steer", "fact", "preference", "goal", "session")  # lines that may name no id


@dataclass(frozen=True)
class Terms:
    names: list[str]  # empty in a purge by age
    texts: list[str]
    before: float  # 0 in a purge by person


class Scope:
    """A purge's terms and notes. A *pass* looks at the rows between two marks, and lists what is to be changed."""

    tx: Tx  # the snapshot that is being read. `each` replaces it again and again
    until: Marks

    def __init__(self, terms: Terms, notes: Notes, read: Callable[[], Tx], advance: Callable[[str], None]) -> None:
        self.names, self.before, self.notes = frozenset(terms.names), terms.before, notes
        self.gone, self.quotes = notes.gone, Quotes(terms.texts, notes.quotes)
        self.since: Marks | None = None  # in the first pass
        self.again: Changed = defaultdict(set)  # rows from before `since` that this pass looks at too
        self.restarted_at = float("-inf")  # when a running turn was last ended, by this process's clock
        self._read, self._advance = read, advance
        self._listed: set[tuple[str, Any]] = set()

    def begin_pass(self, until: Marks) -> None:
        self.since, self.until, self.tx = self.notes.marks, until, self._read()
        self.again = changed(self.tx, self.since, until) if self.since else defaultdict(set)
        self.notes.marks, self.notes.todo, self._listed = until, [], set()

    def plan(self, change: str, key: Any) -> None:
        """List a change of `erase`, once in a pass."""
        if (change, key) not in self._listed:
            self._listed.add((change, key))
            self.notes.todo.append((change, key))

    def erase(self, row: Numbered, *texts: str | None, counted: bool = True) -> None:
        """Have the row deleted or blanked, unless an earlier purge has blanked it."""
        if not is_blank(row):
            self.notes.counts[row.__tablename__] += counted and row.ref not in self.gone
            self.plan(row.__tablename__, row.id)
        self.gone.add(row.ref)
        self.note(*texts)

    def edit(self, row: Numbered) -> None:
        """Have the person's words taken out of a row that stays, if it holds any."""
        if row.ref not in self.gone and not is_blank(row) and self.unquoted(row):
            self.notes.edited.add(row.ref)
            self.plan(f"quotations in {row.__tablename__}", row.id)

    def unquoted(self, row: Numbered) -> dict[str, Any]:
        """Return the columns that quote the person, as they would be without that."""
        kept = {}
        for column, time in row.policy.quotes.items() if self.quotes else ():
            value, when = getattr(row, column), (time and getattr(row, time)) or float("inf")
            if (new := self.quotes.remove(value, when, self.is_theirs)) != value:
                kept[column] = new
        return kept

    def owns(self, space: str) -> bool:
        return space.startswith("private:") and space.removeprefix("private:") in self.names

    def has_session(self, number: int | None) -> bool:
        return number is not None and Session.ref_of(number) in self.gone

    def is_old(self, moment: float, session: int | None = None) -> bool:
        """Return whether a row is old enough to purge. What belongs to a session stays for as long as that does."""
        return moment < self.before and (session is None or self.has_session(session))

    def note(self, *texts: str | None) -> None:
        """Remember these texts, so that `is_copy` recognises them."""
        self.notes.heads.update(_head(text) for text in texts if text)

    def is_copy(self, text: object) -> bool:
        return isinstance(text, str) and _head(text) in self.notes.heads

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

    def each(self, table: type[Row], *where: ColumnElement[bool], options: Any = ()) -> Iterator[Row]:
        """Yield this pass's rows of a table in order, with few in memory, and no snapshot held for long."""
        query = select(table).where(*where).options(*options).order_by(table.id)
        after, last = self.since.last(table) if self.since else 0, self.until.last(table)
        for numbers in chunks(number for number in self.again[table] if number <= after):
            yield from self.look().scalars(query.where(table.id.in_(numbers))).all()
        while after < last:
            rows = self.look().scalars(query.where(table.id > after, table.id <= last).limit(_AT_ONCE)).all()
            after = rows[-1].id if len(rows) == _AT_ONCE else last
            self._advance(f"Looking in {table.__tablename__}, at {table.ref_of(after)}")
            yield from rows

    def look(self) -> Tx:
        self.tx = self._read()
        return self.tx


def is_blank(row: Numbered) -> bool:
    """Return whether a purge has blanked the row's text and names. A row that was all one quotation keeps its names."""
    blank = row.policy.purge if isinstance(row.policy.purge, Blank) else {}
    marks = {column: value for column, value in blank.items() if value in (PURGED, NOBODY)}
    return PURGED in marks.values() and all(getattr(row, column) == value for column, value in marks.items())


def _head(text: str) -> int:
    return digest(headline(text[: 20 * _HEAD], _HEAD))
