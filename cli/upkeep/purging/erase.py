"""Purging rows, in one transaction. A row that others point to stays as an empty shell, and the rest are deleted."""

from collections.abc import Callable
from itertools import filterfalse
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import undefer

from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.purging import trajectories
from nightdesk.cli.upkeep.purging.scope import Scope, is_blank
from nightdesk.router.search import index
from nightdesk.router.search.meaning import vectors
from nightdesk.shared.base import spaces
from nightdesk.shared.db import schema as s
from nightdesk.shared.db.operations import Operation
from nightdesk.shared.db.schema.policy import NOBODY, PURGED
from nightdesk.shared.db.tx import Row, Tx
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.work import approvals, budgets, jobs, messages, sessions
from nightdesk.shared.turns import owners

_BY = "an operator's purge"
_HOUSEKEEPING = ("release", "remove")
_READERS = ("recall", "mind_branch")  # service jobs whose results quote the store. The rest act outside it


def run(scope: Scope) -> None:
    """Purge all that is in the scope, handling each kind of row before those that are made from it."""
    tx = scope.tx
    # A turn that is under way has read the old rows, and must not write what it makes of them.
    for owner in tx.scalars(select(s.Owner).where(s.Owner.lease_until.is_not(None), ~owners.RUNS_WHILE_HALTED)).all():
        service_job = tx.find(s.Job, owner.id)
        if service_job is None or service_job.operation.type in _READERS:
            owners.park(tx, owner, tx.now)
    stages: list[Callable[[Scope], None]] = [_sessions, _triggers, _posts, _approvals, _messages, _memories]
    for stage in (
        *stages,
        _schedules,
        _stream,
        trajectories.erase,
        _inbox,
        _jobs,
        _quotations,
        _files,
        _tell_others,
        _threads,
    ):
        stage(scope)
        access.write_change_feed(tx)
    _network(scope)
    _formers(scope)
    _accounts(scope)
    _search(scope)
    trajectories.forget_deleted(scope)


def _sessions(scope: Scope) -> None:
    """Blank the sessions in scope and their pull requests. A session and its forks go together."""
    tx, families = scope.tx, dict[int, bool]()
    for session in scope.each(s.Session):
        old = session.ended_at is not None and session.ended_at < scope.before
        theirs = session.root.requester in scope.names or scope.owns(session.space)
        families[session.root.id] = families.get(session.root.id, True) and (old or theirs)
    for session in scope.each(s.Session):
        if families[session.root.id]:
            if session.live:
                scope.stopped.append(session.ref)
                sessions.stop(tx, session, _BY)
            scope.erase(session, session.brief)
            if session.workspace not in ("none", "removed") and not (session.machine and session.machine.revoked):
                own = [job.wire_id for job in tx.scalars(select(s.Job).where(s.Job.session_id == session.id))]
                session.workspace = "removed"
                jobs.add(tx, session, Operation(type="remove", jobs=own))
    for pull in scope.each(s.Pull):
        if scope.has_session(pull.session_id):
            scope.erase(pull, counted=False)
            pull.state = pull.state if pull.state in ("open", "merged") else "closed"


def _triggers(scope: Scope) -> None:
    """Blank the triggers in scope. State and a digest of the key stay, so no redelivery or edit runs one again."""
    others, needed = set[str](), _still_to_post(scope.tx)
    for trigger in scope.each(s.Trigger, options=[undefer(s.Trigger.original)]):
        released = (trigger.key or "").split("/")
        old = scope.is_old(trigger.created_at, trigger.session_id) and trigger.state != "pending"
        old &= trigger.id not in needed
        derived = trigger.is_report and scope.has_session(trigger.session_id) and (old or bool(scope.names))
        derived |= released[0] == "release" and len(released) > 1 and released[1] in scope.gone and bool(scope.names)
        if not (old or derived or trigger.sender in scope.names or scope.owns(trigger.space)):
            if scope.names & trigger.mentions.keys():
                trigger.mentions = {who: name for who, name in trigger.mentions.items() if who not in scope.names}
            others |= {trigger.sender, trigger.thread.name} if scope.names else set()
            continue
        if trigger.sender in scope.names:
            scope.quotes.learn(trigger.original or trigger.text, trigger.created_at)
        scope.threads.add(trigger.thread_id)
        scope.files.update(trigger.files)
        if trigger.key and trigger.reason != NOBODY:
            trigger.key = s.Trigger.purged_key(trigger.key)
        trigger.state = "ignored" if trigger.state == "pending" else trigger.state
        trigger.router_unaware, trigger.replaced_by = False, None
        scope.erase(trigger, trigger.text)
    # Other people's names, and what others said first, are not theirs.
    for name in others:
        scope.quotes.find(name, 0)
    for trigger in scope.each(s.Trigger, s.Trigger.text != PURGED) if scope.quotes else ():
        scope.quotes.find(trigger.text, trigger.created_at)


def _posts(scope: Scope) -> None:
    """Delete the posts that purged requests asked for, and those for or about a purged person."""
    for post in scope.each(s.Post):
        if s.Trigger.ref_of(post.trigger_id) in scope.gone or _is_about(scope, post.place):
            scope.erase(post)


def _still_to_post(tx: Tx) -> set[int]:
    """Return the requests whose posts have yet to go out."""
    asking = tx.scalars(select(s.Approval.proposal).filter_by(kind="share", state="pending"))
    approving = s.Post.id.in_([proposal["post"] for proposal in asking if "post" in proposal])
    sending = s.Post.id.in_(select(s.Message.post_id).where(s.Message.state == "pending"))
    return set(tx.scalars(select(s.Post.trigger_id).where(s.Post.session_id.is_not(None) | approving | sending)))


def _is_about(scope: Scope, place: dict[str, Any]) -> bool:
    return bool(scope.names & {place.get("person"), *(each["person"] for each in place.get("mentions", ()))})


def _approvals(scope: Scope) -> None:
    for approval in scope.each(s.Approval):
        old = scope.is_old(approval.created_at, approval.session_id) and approval.state != "pending"
        theirs = approval.approver in scope.names or scope.owns(approval.space)
        draft = scope.tx.get(s.Message, approval.message_id) if approval.message_id else None
        theirs |= scope.has_session(approval.session_id) or (draft is not None and _is_purged(scope, draft))
        theirs |= s.Post.ref_of(approval.proposal.get("post", 0)) in scope.gone
        if old or theirs or scope.quotes.find(approval.text, approval.created_at):
            approvals.cancel(scope.tx, id=approval.id)
            scope.erase(approval, approval.text)
            approval.approver = NOBODY if approval.approver in scope.names else approval.approver


def _is_purged(scope: Scope, message: s.Message) -> bool:
    if not scope.names:
        return scope.is_old(message.created_at, message.session_id) and message.state != "pending"
    about = [*map(s.Trigger.ref_of, message.triggers), message.asks, s.Post.ref_of(message.post_id or 0)]
    shared = message.draft == "approved" and scope.is_copy(message.text)
    return scope.owns(message.space) or scope.has_session(message.session_id) or shared or bool(scope.gone & {*about})


def _messages(scope: Scope) -> None:
    for message in scope.each(s.Message):
        if _is_purged(scope, message):
            scope.files.update(message.files if message.post_id else ())  # its own copies
            scope.erase(message, message.text)
            scope.threads.add(message.thread_id)
            message.state = "failed" if message.state == "pending" else message.state
            message.error = NOBODY if message.state == "failed" else None
            if message.state == "failed":
                owners.park(scope.tx, owners.OUTBOX.of(scope.tx, message.thread), scope.tx.now)
        elif scope.names & {*(message.key or "").split(":")}:
            message.key = None


def _memories(scope: Scope) -> None:
    for memory in scope.each(s.Memory):
        if memory.person in scope.names or scope.owns(memory.space) or memory.source in scope.gone:
            scope.erase(memory, memory.text, counted=not memory.forgotten)
            memories.forget(scope.tx, memory)


def _schedules(scope: Scope) -> None:
    for schedule in scope.each(s.Schedule):
        over = not scope.names and schedule.next_at is None and schedule.thread_id in scope.threads
        if over or schedule.person in scope.names or scope.owns(schedule.space) or _is_about(scope, schedule.place):
            scope.erase(schedule)


def _stream(scope: Scope) -> None:
    for step in scope.each(s.StreamStep):
        ties = [step.fields.get(key) for key in ("trigger", "reply_to", "from", "to")]
        tied = any(isinstance(tie, str) and (tie in scope.gone or tie in scope.names) for tie in ties)
        copied = scope.names and step.thread_id in scope.threads and scope.is_copy(step.content)
        if tied or copied or step.created_at < scope.before:
            scope.erase(step)
    scope.erase_where(s.ThinkerLog, s.ThinkerLog.created_at < scope.before)
    read = s.Receipt.created_at < (scope.tx.now + 1 if scope.names and scope.gone else scope.before)
    scope.erase_where(s.Receipt, read)


def _inbox(scope: Scope) -> None:
    for item in scope.each(s.InboxItem):
        if scope.has_session(item.session_id):
            scope.tx.delete(item)
        elif scope.names:
            line = scope.quotes.remove(item.line, item.due_at, scope.is_theirs)
            scope.touched |= {s.Session.ref_of(item.session_id)} if line != item.line else set()
            item.line = line


def _jobs(scope: Scope) -> None:
    """Blank the jobs in scope, and stop any that is open: a command that lost some words would be another command."""
    carriers = set(scope.tx.scalars(select(s.Session.id).where(s.Session.space == spaces.THINKERS)))
    for job in scope.each(s.Job):
        if job.operation.type in _HOUSEKEEPING or job.operation.purged:
            continue
        # What a thinker has read is not recorded.
        thought = job.session_id in carriers and job.state != "open"
        thought &= job.created_at < scope.before or bool(scope.names and scope.gone)
        whole = thought or scope.has_session(job.session_id)
        fields = vars(job.operation)
        whole |= s.Approval.ref_of(fields.get("approval", 0)) in scope.gone  # a merge that lost its proposal
        if whole or (scope.quotes and scope.quotes.remove(fields, job.created_at) != fields):
            job.announce &= not whole
            if job.state == "open" and job.by_service:
                jobs.end_service_job(scope.tx, job, "stopped", "", None)
            elif job.state == "open":
                jobs.stop(scope.tx, job)
                job.stopping = True
            blank = {key: type(value)() for key, value in fields.items() if isinstance(value, str | list | dict)}
            job.operation = job.operation.changed(**blank | {"type": job.operation.type, "purged": True})
            scope.erase(job)
        else:
            scope.unquote(job, scope.tx.now if job.state == "open" else job.created_at, "output")


def _quotations(scope: Scope) -> None:
    """Take the person's words out of the rows that stay. Talk goes first, as it shows what others had said before."""
    tables = [mapper.class_ for mapper in s.Base.registry.mappers if scope.quotes and mapper.class_.policy.quotes]
    for table in sorted(tables, key=lambda table: (not table.policy.feed, table.__tablename__)):
        for row in filterfalse(is_blank, scope.each(table, options=[undefer("*")])):
            for column, time in table.policy.quotes.items():
                scope.unquote(row, (time and getattr(row, time)) or scope.tx.now, column)


def _files(scope: Scope) -> None:
    """Empty the files in scope. Another session's file that is all that is left of its workspace is never touched."""
    tx = scope.tx
    saved = select(s.Job.files).where(s.Job.id.in_(select(s.Session.saved_job_id)))
    kept = {number for numbers in tx.scalars(saved) for number in numbers}
    for file in scope.each(s.File, s.File.name != NOBODY):
        whole = scope.has_session(file.session_id) or scope.owns(file.space) or file.id in scope.files
        if not whole and file.session_id and s.Session.ref_of(file.session_id) in scope.touched and file.id not in kept:
            content = tx.scalars(select(s.File.content).where(s.File.id == file.id)).one()
            whole = bool(scope.quotes.find(f"{file.name}\n{content.decode(errors='replace')}", tx.now))
        if whole:
            scope.erase(file)


def _tell_others(scope: Scope) -> None:
    """Tell others who had asked something of a stopped session. What it had not read is back with the Router."""
    for ref in scope.stopped:
        asked = (s.Trigger.session_id == s.Session.number_of(ref), s.Trigger.addressed, s.Trigger.sender != NOBODY)
        read = scope.tx.scalars(select(s.Trigger).where(*asked, s.Trigger.state != "pending"))
        for thread in {trigger.thread for trigger in read}:
            messages.say(scope.tx, thread, f"{ref} was stopped by {_BY}. Ask again for what you still need.")


def _threads(scope: Scope) -> None:
    """Blank the name of each thread with nothing left, and its address, which for mail holds people and a subject."""
    used = set[int | None]()
    for query in (
        select(s.Trigger.thread_id).where(s.Trigger.text != PURGED),
        select(s.Message.thread_id).where(s.Message.text != PURGED),
        select(s.Link.thread_id).join(s.Session).where(s.Session.brief != PURGED),
        select(s.Schedule.thread_id),
    ):
        used.update(scope.tx.scalars(query.distinct()))
    for places in (
        select(s.Schedule.place).where(s.Schedule.next_at.is_not(None)),
        select(s.Post.place).where(s.Post.trigger_id.in_(_still_to_post(scope.tx))),
    ):
        used.update(place.get("thread_id") for place in scope.tx.scalars(places))
    for thread in scope.each(s.Thread, s.Thread.source != messages.HOME):
        if (thread.id in scope.threads and thread.id not in used) or scope.owns(thread.space):
            scope.erase(thread, counted=False)
            thread.name, thread.via = f"{NOBODY}-{thread.ref}", thread.via if thread.via == messages.API else None


def _network(scope: Scope) -> None:
    """Delete the connections and hosts in scope. A host that the person allowed for others stays, without the name."""
    for connection in scope.each(s.Connection):
        if scope.has_session(connection.session_id) or scope.quotes.find(connection.host, connection.last_at):
            scope.erase(connection)
    for host in scope.each(s.Host):
        if scope.has_session(host.session_id) or scope.owns(host.space):
            scope.erase(host)
    scope.tx.execute(update(s.Host).where(s.Host.allowed_by.in_(scope.names)).values(allowed_by=NOBODY))
    scope.tx.execute(update(s.Approval).where(s.Approval.decided_by.in_(scope.names)).values(decided_by=NOBODY))


def _formers(scope: Scope) -> None:
    for former in scope.each(s.Former):
        purged = former.trigger in scope.gone or former.origin in scope.gone or former.origin in scope.edited
        if purged or scope.owns(former.space) or scope.quotes.remove(former.fields, scope.tx.now) != former.fields:
            scope.tx.delete(former)


def _accounts(scope: Scope) -> None:
    """Take the person's name off past usage. Sums stay, and today's keep the name, so that no budget starts afresh."""
    today, theirs = budgets.today(scope.tx), [f"person:{name}" for name in scope.names]
    scope.erase_where(s.Usage, s.Usage.person.in_(scope.names), s.Usage.day < today)
    scope.erase_where(s.Tally, s.Tally.scope.in_(theirs), s.Tally.day < today)


def _search(scope: Scope) -> None:
    tx = scope.tx
    for passage in scope.each(s.Passage):
        if passage.origin in scope.gone or passage.origin in scope.edited:
            tx.delete(passage)
            scope.counts["passages"] += 1
    scope.erase_where(s.Vector, ~select(s.Passage.id).where(s.Passage.id == s.Vector.passage).exists())
    vectors.rewind(tx)
    for ref in sorted(scope.edited):
        if row := _load_row(tx, s.Step, ref) or _load_row(tx, s.Trigger, ref) or _load_row(tx, s.Message, ref):
            index.add_again(tx, row)
    if scope.counts["passages"] or scope.edited:
        scope.advance("the search index")
        index.rebuild(tx)
    index.invalidate_prepared(tx)


def _load_row(tx: Tx, table: type[Row], ref: str) -> Row | None:
    """Return the row with this public id. Unlike `tx.find`, this does not hold it until the transaction ends."""
    number = table.number_of(ref)
    return tx.scalar(select(table).where(table.id == number)) if number else None
