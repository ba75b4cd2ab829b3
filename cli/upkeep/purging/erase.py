"""Makes the changes that `find` has listed. A row that others point to stays as an empty shell; the rest are deleted.

The service goes on between batches, so each change reads its row afresh, and each batch leaves the store fit for work.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cached_property, partial
from math import inf
from typing import Any

from sqlalchemy import bindparam, delete, exists, or_, select, update

from nightdesk.cli.upkeep.purging import find, trajectories
from nightdesk.cli.upkeep.purging.scope import Scope
from nightdesk.router.search import index
from nightdesk.shared.db import schema as s
from nightdesk.shared.db.operations import Operation
from nightdesk.shared.db.schema.policy import NOBODY, PURGED, Blank
from nightdesk.shared.db.tx import Tx
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.work import approvals, jobs, messages, sessions
from nightdesk.shared.turns import owners

_BY = "an operator's purge"
_READERS = ("recall", "mind_branch")  # service jobs whose results quote the store. The rest act outside it
_TABLES = {mapper.class_.__tablename__: mapper.class_ for mapper in s.Base.registry.mappers}
_THREAD = bindparam("thread", type_=s.Thread.id.type)
_IN_USE = select(
    or_(
        exists().where(s.Trigger.thread_id == _THREAD, s.Trigger.text != PURGED),
        exists().where(s.Message.thread_id == _THREAD, s.Message.text != PURGED),
        exists().where(s.Link.thread_id == _THREAD, s.Link.session_id == s.Session.id, s.Session.brief != PURGED),
    )
)


class Batch:
    """The changes of one transaction. `finish` then sees to what was made from the changed rows."""

    def __init__(self, tx: Tx, scope: Scope) -> None:
        self.tx, self.scope = tx, scope
        self.stale = defaultdict[Any, set[int]](set)  # rows whose passages are out of date
        self.edited: list[Any] = []  # those of them that get new ones
        self.positions = defaultdict[str, list[int]](list)  # of the steps that were changed, by owner

    def make(self, change: str, key: Any) -> None:
        if change in _OTHERS:
            _OTHERS[change](self, key)
        elif row := self.tx.get(_OF_ROWS[change][0], key):  # unless it has gone meanwhile
            _OF_ROWS[change][1](self, row)

    def read_ahead(self, changes: Sequence[tuple[str, Any]]) -> None:
        """Read the rows for the changes that are like the first in one round trip."""
        if (first := changes[0][0]) not in _OTHERS:
            self.tx.rows(_OF_ROWS[first][0], id=[key for change, key in changes if change == first])

    def finish(self) -> None:
        for name, positions in self.positions.items():
            self.tx.execute(delete(s.Summary).where(trajectories.covering(name, positions)))
            self.restart(name)
        for table, numbers in self.stale.items():
            index.forget(self.tx, table, numbers)
        index.add_again(self.tx, self.edited)

    def restart(self, name: str) -> None:
        """Have a turn that is under way begin again. It must not use what it has made of the old rows."""
        if (owner := self.tx.get(s.Owner, name)) and owner.lease_until is not None:
            if owner.lease_until > self.tx.now:
                self.scope.restarted_at = time.monotonic()
            owners.park(self.tx, owner, self.tx.now)

    def restart_readers(self) -> None:
        running = select(s.Owner).where(s.Owner.lease_until.is_not(None), ~owners.RUNS_WHILE_HALTED)
        for owner in self.tx.scalars(running).all():
            service_job = self.tx.find(s.Job, owner.id)
            if service_job is None or service_job.operation.type in _READERS:
                self.restart(owner.id)

    def blank(self, row: s.Numbered) -> None:
        """Delete or blank the row, as its table's policy says."""
        if isinstance(row.policy.purge, Blank):
            for column, value in row.policy.purge.items():
                setattr(row, column, copy(value))
        else:
            self.tx.delete(row)

    def blank_where(self, table: type[s.Base], *where: Any) -> None:
        purge = table.policy.purge
        change = update(table).values(purge) if isinstance(purge, Blank) else delete(table)
        self.tx.execute(change.where(*where).execution_options(synchronize_session=False))

    def index_again(self, row: Any) -> None:
        self.stale[type(row)].add(row.id)
        self.edited.append(row)

    @cached_property
    def awaited_threads(self) -> set[int | None]:
        """The threads in which a schedule or a post is yet to say something."""
        places = [
            *self.tx.scalars(select(s.Schedule.place).where(s.Schedule.next_at.is_not(None))),
            *self.tx.scalars(select(s.Post.place).where(s.Post.trigger_id.in_(find.still_to_post(self.tx)))),
        ]
        return {*self.tx.scalars(select(s.Schedule.thread_id).distinct()), *(each.get("thread_id") for each in places)}


def _session(batch: Batch, session: s.Session) -> None:
    """Stop and blank it, with all that its model reads, so that it can be reopened at any moment."""
    tx = batch.tx
    if session.live:
        batch.restart(session.ref)
        sessions.stop(tx, session, _BY)
        _tell_others(batch, session)
    batch.blank(session)
    if session.workspace not in ("none", "removed") and not (session.machine and session.machine.revoked):
        own = [job.wire_id for job in tx.copies(s.Job, session_id=session.id)]
        session.workspace = "removed"
        jobs.add(tx, session, Operation(type="remove", jobs=own))
    batch.blank_where(s.InboxItem, s.InboxItem.session_id == session.id)
    _trajectory(batch, session.ref)


def _tell_others(batch: Batch, session: s.Session) -> None:
    """Tell others who had asked something of a stopped session. What it had not read is back with the Router."""
    scope, asked = batch.scope, batch.tx.rows(s.Trigger, session_id=session.id, addressed=True)
    read = [each for each in asked if each.state != "pending" and each.ref not in scope.gone]
    for thread in {each.thread for each in read if each.sender not in (NOBODY, *scope.names)}:
        messages.say(batch.tx, thread, f"{session.ref} was stopped by {_BY}. Ask again for what you still need.")


def _trajectory(batch: Batch, name: str) -> None:
    """Delete it at one go, since no model can be shown a part of one."""
    if owner := batch.tx.get(s.Owner, name):
        batch.restart(name)
        own = delete(s.Step).where(s.Step.owner_id == name).execution_options(synchronize_session=False)
        batch.stale[s.Step].update(batch.tx.scalars(own.returning(s.Step.id)))
        batch.blank_where(s.Summary, s.Summary.owner_id == name)
        owner.shown_steps, owner.rebuild_id = 0, None


def _step(batch: Batch, step: s.Step, *, exposed: bool = False) -> None:
    tx = batch.tx
    content, data = trajectories.cleaned(batch.scope, step)
    changed = (content, data) != (step.content, step.data)
    data = trajectories.without_hidden(step, data) if exposed or (changed and step.type == "reply") else data
    trajectories.rewrite(tx, step, content, data)
    batch.positions[step.owner_id] += [step.position] if changed and step.position is not None else []
    if not changed:
        return
    if step.ref in batch.scope.gone:
        batch.stale[s.Step].add(step.id)
    else:
        batch.index_again(step)
    session = tx.find(s.Session, step.owner_id) if step.type == "reply" else None
    if session and session.live and not tx.copies(s.Step, owner_id=session.ref, type="reply", after=step.id, limit=1):
        sessions.close_calls(tx, session, *trajectories.CLOSINGS)
        owners.wake(tx, owners.SESSION.of(tx, session))


def _summary(batch: Batch, key: Any) -> None:
    if summary := batch.tx.get(s.Summary, tuple(key)):
        summary.text = batch.scope.quotes.remove(summary.text, inf)


def _pull(batch: Batch, pull: s.Pull) -> None:
    batch.blank(pull)
    pull.state = pull.state if pull.state in ("open", "merged") else "closed"


def _trigger(batch: Batch, trigger: s.Trigger) -> None:
    """State and a digest of the key stay, so that no redelivery or edit runs it again."""
    if trigger.key and trigger.reason != NOBODY:
        trigger.key = s.Trigger.purged_key(trigger.key)
    if trigger.state == "pending":
        trigger.state = "ignored"
        batch.restart(owners.ROUTER.name(trigger.space))
    for file in batch.tx.rows(s.File, id=late) if (late := [*{*trigger.files} - batch.scope.notes.files]) else ():
        batch.blank(file)  # fetched since the trigger was looked at
    trigger.router_unaware, trigger.replaced_by = False, None
    batch.blank(trigger)
    batch.stale[s.Trigger].add(trigger.id)


def _mentions(batch: Batch, trigger: s.Trigger) -> None:
    trigger.mentions = {who: name for who, name in trigger.mentions.items() if who not in batch.scope.names}


def _approval(batch: Batch, approval: s.Approval) -> None:
    approvals.cancel(batch.tx, id=approval.id)
    batch.blank(approval)


def _approver(batch: Batch, approval: s.Approval) -> None:
    for column in ("approver", "decided_by"):
        if getattr(approval, column) in batch.scope.names:
            setattr(approval, column, NOBODY)


def _message(batch: Batch, message: s.Message) -> None:
    batch.blank(message)
    batch.stale[s.Message].add(message.id)
    message.state = "failed" if message.state == "pending" else message.state
    message.error = NOBODY if message.state == "failed" else None
    if message.state == "failed":
        owners.park(batch.tx, owners.OUTBOX.of(batch.tx, message.thread), batch.tx.now)


def _memory(batch: Batch, memory: s.Memory) -> None:
    batch.blank(memory)
    memories.forget(batch.tx, memory)


def _line(batch: Batch, item: s.InboxItem) -> None:
    item.line = batch.scope.quotes.remove(item.line, inf, batch.scope.is_theirs)


def _job(batch: Batch, job: s.Job) -> None:
    if job.state == "open" and job.by_service:
        jobs.end_service_job(batch.tx, job, "stopped", "", None)
    elif job.state == "open":
        jobs.stop(batch.tx, job)
        job.stopping = True
    blank = {key: type(value)() for key, value in vars(job.operation).items() if isinstance(value, str | list | dict)}
    job.operation = job.operation.changed(**blank | {"type": job.operation.type, "purged": True})
    batch.blank(job)


def _quotations(batch: Batch, row: s.Numbered) -> None:
    for column, value in batch.scope.unquoted(row).items():
        setattr(row, column, value)
    if isinstance(row, s.Trigger | s.Message):
        batch.index_again(row)
    if isinstance(row, s.Trigger) and row.edit_of:  # an edit's words are indexed under what it replaced
        for earlier in [batch.tx.get_one(s.Trigger, row.edit_of), *batch.tx.rows(s.Trigger, edit_of=row.edit_of)]:
            if earlier.replaced_by == row.id:
                batch.index_again(earlier)


def _thread(batch: Batch, thread: s.Thread) -> None:
    """Blank the name of a thread with nothing left, and its address, which for mail holds people and a subject."""
    if batch.scope.owns(thread.space) or not (
        thread.id in batch.awaited_threads or batch.tx.columns(_IN_USE, thread=thread.id)[0][0]
    ):
        batch.blank(thread)
        thread.name, thread.via = f"{NOBODY}-{thread.ref}", thread.via if thread.via == messages.API else None


def _tallies(batch: Batch, days: Iterable[str]) -> None:
    theirs = [f"person:{name}" for name in batch.scope.names]
    batch.blank_where(s.Tally, s.Tally.day.in_(days), s.Tally.scope.in_(theirs))


# The changes by name, each with the table whose id it takes. A purge stores these names, and one that a crash has cut
# short may be finished by the next release.
_OF_ROWS: dict[str, tuple[Any, Callable[[Batch, Any], object]]] = {
    **{name: (table, Batch.blank) for name, table in _TABLES.items()},
    **{f"quotations in {name}": (table, _quotations) for name, table in _TABLES.items()},
    "sessions": (s.Session, _session),
    "pulls": (s.Pull, _pull),
    "triggers": (s.Trigger, _trigger),
    "mentions": (s.Trigger, _mentions),
    "approvals": (s.Approval, _approval),
    "approver": (s.Approval, _approver),
    "messages": (s.Message, _message),
    "key": (s.Message, lambda _, message: setattr(message, "key", None)),
    "memories": (s.Memory, _memory),
    "steps": (s.Step, _step),
    "exposed": (s.Step, partial(_step, exposed=True)),
    "line": (s.InboxItem, _line),
    "announce": (s.Job, lambda _, job: setattr(job, "announce", False)),
    "jobs": (s.Job, _job),
    "threads": (s.Thread, _thread),
    "allowed_by": (s.Host, lambda _, host: setattr(host, "allowed_by", NOBODY)),
}
_OTHERS: dict[str, Callable[[Batch, Any], object]] = {
    "trajectory": _trajectory,
    "summaries": _summary,
    "receipts": lambda batch, keys: batch.blank_where(s.Receipt, s.Receipt.key.in_(keys)),
    "usage": lambda batch, numbers: batch.blank_where(s.Usage, s.Usage.id.in_(numbers)),
    "tallies": _tallies,
}
