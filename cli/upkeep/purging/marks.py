"""Where the store ended at one moment, and which of its older rows may have got new words since."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from sqlalchemy import func, select

from nightdesk.shared.db import schema as s
from nightdesk.shared.db.database import Tx

_TABLES: list[Any] = [each.class_ for each in s.Base.registry.mappers if issubclass(each.class_, s.Numbered)]
_NUMBERED = [table for table in _TABLES if table not in (s.Passage, s.Vector) and issubclass(table, s.InSpace)]
_FED = {table.policy.feed: table for table in _TABLES if table.policy.feed}
_ENDS = select(*(select(func.max(table.id)).scalar_subquery() for table in _NUMBERED))

Changed = defaultdict[type[s.Numbered], set[int]]


@dataclass(frozen=True)
class Marks:
    at: float
    ends: dict[str, int]  # each table's last id
    open_jobs: list[int]
    waiting_posts: list[int]

    @classmethod
    def of(cls, tx: Tx) -> "Marks":
        """Under the write lock, no row with a lower id is yet to be committed."""
        ends = {table.__tablename__: end or 0 for table, end in zip(_NUMBERED, tx.execute(_ENDS).one(), strict=True)}
        waiting = tx.scalars(select(s.Post.id).where(s.Post.session_id.is_not(None)))
        return cls(tx.now, ends, [*tx.scalars(select(s.Job.id).where(s.Job.state == "open"))], [*waiting])

    def last(self, table: type[s.Numbered]) -> int:
        return self.ends.get(table.__tablename__, 0)

    def rows_since(self, earlier: "Marks") -> int:
        return sum(max(0, end - earlier.ends.get(name, 0)) for name, end in self.ends.items())


def changed(tx: Tx, since: Marks, until: Marks) -> Changed:
    """Return the rows, of those that can be changed, which have to be looked at again."""

    def new(table: type[s.Numbered], *columns: Any) -> Any:
        return tx.execute(select(*columns).where(table.id > since.last(table), table.id <= until.last(table)))

    found: Changed = defaultdict(set)
    for kind, number in new(s.Change, s.Change.kind, s.Change.row_id):
        found[_FED[kind]].add(number)
    found[s.Job] = set(since.open_jobs) - set(until.open_jobs)
    found[s.Post] = set(since.waiting_posts)
    found[s.Memory] = set(tx.scalars(select(s.Memory.id).where(s.Memory.updated_at >= since.at)))
    # A session and its pull requests are changed by its steps and jobs, by what it is sent, and by a message's edit.
    named = {*new(s.Step, s.Step.owner_id).scalars(), *new(s.Former, s.Former.origin).scalars()}
    active = found[s.Session]
    active.update(filter(None, map(s.Session.number_of, named)))
    active.update(new(s.InboxItem, s.InboxItem.session_id).scalars(), new(s.Job, s.Job.session_id).scalars())
    for jobs in chunks(found[s.Job]):
        active.update(tx.scalars(select(s.Job.session_id).where(s.Job.id.in_(jobs))))
    for some in chunks(active):
        found[s.Pull].update(tx.scalars(select(s.Pull.id).where(s.Pull.session_id.in_(some))))
        unread = select(s.InboxItem.id).where(s.InboxItem.session_id.in_(some), s.InboxItem.unread)
        found[s.InboxItem].update(tx.scalars(unread))
    return found


def chunks(values: Any, size: int = 200) -> list[list[Any]]:
    ordered = sorted(values)
    return [ordered[at : at + size] for at in range(0, len(ordered), size)]
