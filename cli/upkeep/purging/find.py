"""One pass of a purge: chooses the rows, and lists what `erase` is to do to them. It changes nothing."""

from collections.abc import Callable
from math import inf
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import load_only, undefer

from nightdesk.cli.upkeep.purging import trajectories
from nightdesk.cli.upkeep.purging.marks import Marks, chunks
from nightdesk.cli.upkeep.purging.scope import Scope
from nightdesk.shared.base import spaces
from nightdesk.shared.db import schema as s
from nightdesk.shared.db.schema.policy import NOBODY, PURGED
from nightdesk.shared.db.tx import Tx
from nightdesk.shared.domain.work import budgets, messages

_HOUSEKEEPING = ("release", "remove")
_OF_SESSIONS: list[Any] = [s.Trigger, s.Message, s.Job, s.File, s.Pull, s.Approval, s.Connection, s.Host]


def run(scope: Scope, until: Marks) -> None:
    """Look at each kind of row before those that are made from it."""
    scope.begin_pass(until)
    # What others had said first is not the person's. Only talk and steps can show that: other rows change after their
    # time, so they may seem to have had words before they were written.
    scope.quotes.settled = False
    stages: list[Callable[[Scope], None]] = [_sessions, _triggers, _posts, _approvals, _messages, _memories]
    for stage in (*stages, _schedules, _stream, trajectories.find):
        stage(scope)
    _quotations(scope, [s.Message])
    scope.quotes.settled = True
    _quotations(scope, [each.class_ for each in s.Base.registry.mappers if each.class_ not in (s.Message, s.Job)])
    for stage in (_inbox, _jobs, _files, _threads, _network, _formers, _accounts, _count_passages):
        stage(scope)


def _sessions(scope: Scope) -> None:
    """A session and its forks go together, with their pull requests. One that is reopened meanwhile goes again."""
    families, taken_on = dict[int, bool](), list[int]()
    for session in scope.each(s.Session):
        old = not scope.since and session.ended_at is not None and session.ended_at < scope.before
        theirs = session.root.requester in scope.names or scope.owns(session.space) or session.root.ref in scope.gone
        families[session.root.id] = families.get(session.root.id, True) and (old or theirs)
        if scope.since and theirs and session.root.ref not in scope.gone:
            taken_on += [session.root.id] if session.root.id <= scope.since.last(s.Session) else []
    _look_again(scope, taken_on)
    for session in scope.each(s.Session):
        if families.get(session.root.id):
            if session.live and not (session.parent and session.parent.live) and session.ref not in scope.notes.stopped:
                scope.notes.stopped.append(session.ref)
            scope.erase(session, session.brief)
    for pull in scope.each(s.Pull):
        if scope.has_session(pull.session_id):
            scope.erase(pull, counted=False)


def _look_again(scope: Scope, sessions: list[int]) -> None:
    """Go back to all that these sessions have, with their forks. They became the person's after the last pass."""
    while sessions:
        scope.again[s.Session].update(sessions)
        for table in _OF_SESSIONS:
            scope.again[table].update(scope.tx.scalars(select(table.id).where(table.session_id.in_(sessions))))
        sessions = [*scope.tx.scalars(select(s.Session.id).where(s.Session.parent_id.in_(sessions)))]


def _triggers(scope: Scope) -> None:
    others, needed = set[str](), set[int]() if scope.names else still_to_post(scope.tx)
    for trigger in scope.each(s.Trigger, options=[undefer(s.Trigger.original)]):
        released = (trigger.key or "").split("/")
        old = scope.is_old(trigger.created_at, trigger.session_id) and trigger.state != "pending"
        old &= trigger.id not in needed
        derived = trigger.is_report and scope.has_session(trigger.session_id) and (old or bool(scope.names))
        derived |= released[0] == "release" and len(released) > 1 and released[1] in scope.gone and bool(scope.names)
        if not (old or derived or trigger.sender in scope.names or scope.owns(trigger.space)):
            if scope.names & trigger.mentions.keys():
                scope.plan("mentions", trigger.id)
            others |= {trigger.sender, trigger.thread.name} if scope.names else set()
            continue
        if trigger.sender in scope.names:
            scope.quotes.learn(trigger.original or trigger.text, trigger.created_at)
        _may_be_empty(scope, trigger.thread_id)
        _take_files(scope, trigger.files)
        scope.erase(trigger, trigger.text)
    # Other people's names, and what others said first, are not theirs.
    for name in others:
        scope.quotes.find(name, 0)
    for trigger in scope.each(s.Trigger, s.Trigger.text != PURGED) if scope.quotes else ():
        if trigger.ref not in scope.gone:
            scope.quotes.find(trigger.text, trigger.created_at)


def _may_be_empty(scope: Scope, thread: int) -> None:
    scope.notes.threads.add(thread)
    scope.again[s.Thread].add(thread)


def _take_files(scope: Scope, files: list[int]) -> None:
    scope.notes.files.update(files)
    scope.again[s.File].update(files)


def _posts(scope: Scope) -> None:
    """The posts that purged requests asked for, and those for or about a purged person."""
    for post in scope.each(s.Post):
        if s.Trigger.ref_of(post.trigger_id) in scope.gone or _is_about(scope, post.place):
            scope.erase(post)


def still_to_post(tx: Tx) -> set[int]:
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
            scope.erase(approval, approval.text)
        if scope.names & {approval.approver, approval.decided_by}:
            scope.plan("approver", approval.id)


def _is_purged(scope: Scope, message: s.Message) -> bool:
    if not scope.names:
        return scope.is_old(message.created_at, message.session_id) and message.state != "pending"
    about = [*map(s.Trigger.ref_of, message.triggers), message.asks, s.Post.ref_of(message.post_id or 0)]
    shared = message.draft == "approved" and scope.is_copy(message.text)
    return scope.owns(message.space) or scope.has_session(message.session_id) or shared or bool(scope.gone & {*about})


def _messages(scope: Scope) -> None:
    for message in scope.each(s.Message):
        if _is_purged(scope, message):
            _take_files(scope, message.files if message.post_id else [])  # its own copies
            _may_be_empty(scope, message.thread_id)
            scope.erase(message, message.text)
        elif scope.names & {*(message.key or "").split(":")}:
            scope.plan("key", message.id)


def _memories(scope: Scope) -> None:
    for memory in scope.each(s.Memory):
        theirs = memory.person in scope.names or scope.owns(memory.space) or memory.source in scope.gone
        if theirs and memory.forgotten and memory.person == NOBODY:
            scope.gone.add(memory.ref)
        elif theirs:
            scope.erase(memory, memory.text, counted=not memory.forgotten)


def _schedules(scope: Scope) -> None:
    for schedule in scope.each(s.Schedule):
        over = not scope.names and schedule.next_at is None and schedule.thread_id in scope.notes.threads
        if over or schedule.person in scope.names or scope.owns(schedule.space) or _is_about(scope, schedule.place):
            scope.erase(schedule)


def _stream(scope: Scope) -> None:
    for step in scope.each(s.StreamStep):
        ties = [step.fields.get(key) for key in ("trigger", "reply_to", "from", "to")]
        tied = any(isinstance(tie, str) and (tie in scope.gone or tie in scope.names) for tie in ties)
        copied = scope.names and step.thread_id in scope.notes.threads and scope.is_copy(step.content)
        if tied or copied or step.created_at < scope.before:
            scope.erase(step)
    for entry in scope.each(s.ThinkerLog, s.ThinkerLog.created_at < scope.before) if scope.before else ():
        scope.erase(entry, counted=False)
    read = s.Receipt.created_at < (inf if scope.names and scope.gone else scope.before)
    unseen = s.Receipt.created_at >= (scope.since.at if scope.since else 0)
    for keys in chunks(scope.tx.scalars(select(s.Receipt.key).where(read, unseen, s.Receipt.output != ""))):
        scope.plan("receipts", tuple(keys))


def _quotations(scope: Scope, tables: list[Any]) -> None:
    for table in sorted(tables, key=lambda table: table.__tablename__):
        for row in scope.each(table, options=[undefer("*")]) if scope.quotes and table.policy.quotes else ():
            scope.edit(row)


def _inbox(scope: Scope) -> None:
    for item in scope.each(s.InboxItem):
        if scope.has_session(item.session_id):
            scope.plan("sessions", item.session_id)
        elif scope.names and scope.quotes.remove(item.line, inf, scope.is_theirs) != item.line:
            scope.notes.touched.add(s.Session.ref_of(item.session_id))
            scope.plan("line", item.id)


def _jobs(scope: Scope) -> None:
    """A job that quotes them goes whole: a command that lost some words would be another command."""
    for job in scope.each(s.Job):
        if job.operation.type in _HOUSEKEEPING or job.operation.purged:
            continue
        # What a thinker has read is not recorded.
        thought = job.space == spaces.THINKERS and job.state != "open"
        thought &= job.created_at < scope.before or bool(scope.names and scope.gone)
        whole = thought or scope.has_session(job.session_id)
        fields = vars(job.operation)
        whole |= s.Approval.ref_of(fields.get("approval", 0)) in scope.gone  # a merge that lost its proposal
        if whole:
            scope.plan("announce", job.id)
        if whole or (scope.quotes and scope.quotes.remove(fields, job.created_at) != fields):
            scope.erase(job)
        else:
            scope.edit(job)


def _files(scope: Scope) -> None:
    """Another session's file that is all that is left of its workspace is never touched."""
    for file in scope.each(s.File, s.File.name != NOBODY):
        whole = scope.has_session(file.session_id) or scope.owns(file.space) or file.id in scope.notes.files
        if not whole and file.session_id and s.Session.ref_of(file.session_id) in scope.notes.touched:
            content = scope.tx.scalars(select(s.File.content).where(s.File.id == file.id)).one()
            text = f"{file.name}\n{content.decode(errors='replace')}"
            whole = bool(scope.quotes.find(text, inf)) and not _is_saved(scope.tx, file)
        if whole:
            scope.erase(file)


def _is_saved(tx: Tx, file: s.File) -> bool:
    keepers = (s.Session.id == file.session_id) | (s.Session.parent_id == file.session_id)
    saved = select(s.Job.files).where(s.Job.id.in_(select(s.Session.saved_job_id).where(keepers)))
    return any(file.id in numbers for numbers in tx.scalars(saved))


def _threads(scope: Scope) -> None:
    for thread in scope.each(s.Thread, s.Thread.source != messages.HOME):
        is_blank = thread.name == f"{NOBODY}-{thread.ref}" and not (thread.address or thread.room or thread.session_id)
        if (thread.id in scope.notes.threads or scope.owns(thread.space)) and not is_blank:
            scope.plan("threads", thread.id)


def _network(scope: Scope) -> None:
    """A host that the person allowed for others stays, without the name."""
    for connection in scope.each(s.Connection):
        if scope.has_session(connection.session_id) or scope.quotes.find(connection.host, connection.last_at):
            scope.erase(connection)
    for host in scope.each(s.Host):
        if scope.has_session(host.session_id) or scope.owns(host.space):
            scope.erase(host)
        elif host.allowed_by in scope.names:
            scope.plan("allowed_by", host.id)


def _formers(scope: Scope) -> None:
    for former in scope.each(s.Former):
        purged = former.trigger in scope.gone or former.origin in scope.gone or former.origin in scope.notes.edited
        if purged or scope.owns(former.space) or scope.quotes.remove(former.fields, inf) != former.fields:
            scope.erase(former, counted=False)


def _accounts(scope: Scope) -> None:
    """Past usage loses the person's name. Sums stay, and today's keep the name, so that no budget starts afresh."""
    if scope.since or not scope.names:
        return
    today, theirs = budgets.today(scope.tx), [f"person:{name}" for name in scope.names]
    past = s.Usage.person.in_(scope.names), s.Usage.day < today
    for numbers in chunks(usage.id for usage in scope.each(s.Usage, *past, options=[load_only(s.Usage.id)])):
        scope.plan("usage", tuple(numbers))
    for days in chunks(scope.tx.scalars(select(s.Tally.day).where(s.Tally.scope.in_(theirs), s.Tally.day < today))):
        scope.plan("tallies", tuple(days))


def _count_passages(scope: Scope) -> None:
    """Passages and their vectors go with the rows that they were made from."""
    for origins in () if scope.since else chunks(scope.gone | scope.notes.edited, 1000):
        scope.notes.counts["passages"] += scope.look().count(s.Passage, s.Passage.origin.in_(origins))
