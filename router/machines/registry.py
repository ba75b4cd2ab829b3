"""Applies a machine's frames to the store, and works out which frames to send it."""

import base64
import secrets
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NamedTuple

from sqlalchemy import bindparam, func, select, update

from nightdesk.daemon.protocol import frames as protocol
from nightdesk.daemon.protocol.frames import Answer, Asking, Hello, Id, ProtocolError, Result, Run, Stop, ref_in
from nightdesk.router.access import masking, people
from nightdesk.router.access.vault import Vault
from nightdesk.router.machines import offers
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import clean, clip, headline
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import NO_PLAN, Lookup, Plan, Rows
from nightdesk.shared.db.schema import LIVE, Approval, Connection, File, Job, Machine, Owner, Secret, Session
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import approvals, files, jobs, messages
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import marks

_NOTE_CHARS = 500
_LISTED = 50
_MOST_FILES = 200
_AT_ONCE = 1000  # jobs that are read in one statement
_OPEN = (
    select(Job.id, Job.stopping, Job.session_id)
    .filter_by(state="open", machine_id=bindparam("machine"))
    .order_by(Job.id)
)


class Told(NamedTuple):
    stop: bool  # whether the last frame about the job was one
    family: tuple[int, ...]  # its session's lineage


Sent = dict[int, Told]  # by job


class RefusalError(Exception):
    """Ends a machine's connection, and tells it why."""

    def __init__(self, reason: str, *, revoked: bool = False, retry: bool = False) -> None:
        super().__init__(reason)
        self.revoked, self.retry = revoked, retry


REVOKED = "this machine has been revoked. To use it again, pair it with a new code from `nightdesk machine add`"


def connect(tx: Tx, hello: Hello, personal: str | None, lease_seconds: float) -> tuple[str, str]:
    """Register the machine. Return its name, and a name for this connection, which displaces any earlier one."""
    machine = tx.get(Machine, personal or hello.name) or Machine(id=hello.name)
    if machine.owner and not personal:
        raise RefusalError(f"the name {hello.name} belongs to a personal machine; choose another --name")
    _check_allowed(tx, machine)
    if machine.journal not in (None, hello.journal) and machine.online(tx.now):
        raise RefusalError(f"another machine named {machine.id} is online; give each its own --name", retry=True)
    if machine.journal is None and not personal:
        audit.record(tx, "machine-joined", machine.id)
    tx.add(machine)
    if machine.journal != hello.journal:
        # Only the journal keeps a job from starting twice.
        jobs.end_as_unknown(tx, machine.id, "The machine lost its job journal")
    machine.journal, machine.system = hello.journal, _brief(hello.system)
    machine.sandbox, machine.problem, machine.workspace = (
        note and _brief(note) for note in (hello.sandbox, hello.problem, hello.workspace)
    )
    machine.folders, machine.commands = ([*map(_brief, notes[:_LISTED])] for notes in (hello.folders, hello.commands))
    machine.trusts_server = hello.trusts_server and personal is not None
    machine.connection = connection = f"{_brief(hello.instance)} {secrets.token_hex(8)}"
    last_seen, machine.online_until = machine.online_until or 0, tx.now + lease_seconds
    save_instructions(tx, machine.id, hello.instructions)
    _take_unplaced(tx, machine)
    _mark_absence(tx, machine.id, last_seen)
    for job in tx.rows(Job, state="open", machine_id=machine.id, asked=True) if personal else ():
        _end_asking(tx, job)  # it asks again about those that still wait
    tx.topics.add(jobs.machine_topic(machine.id))
    return machine.id, connection


def _check_allowed(tx: Tx, machine: Machine) -> None:
    if machine.revoked:
        raise RefusalError(REVOKED, revoked=True)
    if machine.owner and people.is_shut_out(tx, machine.owner):
        raise RefusalError(f"{machine.owner}'s access has ended, and this machine is off until it is back", retry=True)


def _take_unplaced(tx: Tx, machine: Machine) -> None:
    """Give a pool machine the jobs that were made while none was online."""
    if machine.owner is None:
        unplaced = (Job.state == "open", Job.machine_id.is_(None), ~Job.by_service)
        tx.execute(
            update(Session).where(Session.id.in_(select(Job.session_id).where(*unplaced))).values(machine_id=machine.id)
        )
        tx.execute(update(Job).where(*unplaced).values(machine_id=machine.id))


def _mark_absence(tx: Tx, name: str, last_seen: float) -> None:
    """Mark how long each session has waited for a machine that is back."""
    waiting = select(Job.session_id, func.min(Job.created_at)).join(Job.session).group_by(Job.session_id)
    found = tx.execute(waiting.where(Job.state == "open", Job.machine_id == name, Session.state.in_(LIVE)))
    marks.all_held_up(tx, "machine", {session: max(since, last_seen) for session, since in found})


def save_instructions(tx: Tx, name: str, text: str) -> None:
    tx.get_one(Machine, name).instructions = clean(text[: protocol.MAX_OUTPUT_CHARS]) or None


def keep_online(tx: Tx, name: str, connection: str | None, seconds: float) -> None:
    """Mark the machine online for `seconds` (0: offline), unless it is revoked or `connection` was replaced."""
    machine = tx.get(Machine, name)
    if machine and connection in (None, machine.connection) and not machine.revoked:
        if seconds and not machine.online(tx.now):  # the renewal is late, though the connection has held
            _take_unplaced(tx, machine)
            _mark_absence(tx, name, machine.online_until)
            tx.topics.add(jobs.machine_topic(name))
        machine.online_until = tx.now + seconds


def plan_for_due(name: str) -> Plan:
    return Plan([Rows(Machine, id=name), Lookup(_OPEN, machine=name), Rows(Secret)])


def due(
    tx: Tx, name: str, connection: str, sent: Sent, vault: Vault, settings: Settings
) -> tuple[list[Run | Stop | Answer], Sent]:
    """Return the frames to send, and the new value of `sent`: what this connection has sent of each open job."""
    machine = tx.get_one(Machine, name)
    _check_allowed(tx, machine)
    if machine.connection != connection:
        # A router that was frozen may have read an older hello only now: this daemon's, or that of one before it.
        itself = (machine.connection or "").rpartition(" ")[0] <= connection.rpartition(" ")[0]
        raise RefusalError(f"a newer connection is serving {name}; give each machine its own data", retry=itself)
    found = tx.lookup(Lookup(_OPEN, machine=name))
    news = {number: session for number, stop, session in found if number not in sent or sent[number].stop != stop}
    fresh = list(news)[:_AT_ONCE]
    tx.expect(Rows(Job, id=fresh), Rows(Session, id=[news[number] for number in fresh]))
    frames: list[Run | Stop | Answer] = []
    sent = {number: sent[number] for number, _, _ in found if number not in news}
    for job in (tx.get_one(Job, number) for number in news):
        frames.append(_frame(tx, job, vault, settings))
        sent[job.id] = Told(job.stopping, job.session.lineage)
    if machine.trusts_server:
        # Sent at every look, since a daemon that has restarted is asking afresh.
        decided = select(Approval).where(Approval.job_id.in_(sent), Approval.state != "pending")
        for approval in tx.scalars(decided):
            frames.append(Answer(Id(tx.get_one(Job, approval.job_id).wire_id), approval.state == "approved"))
    return frames, sent


def _frame(tx: Tx, job: Job, vault: Vault, settings: Settings) -> Run | Stop:
    ids = Id(job.wire_id), Id(job.session.wire_id)
    if job.stopping:
        return Stop(*ids)
    session = job.session
    run = Run(*ids, _operation(tx, job), spaces.is_public(session.space), hatch=session.space == spaces.THINKERS)
    # The settings may name the team's own hosts and paths, and a personal machine takes no variables.
    plain = {} if run.public or (session.machine and session.machine.owner) else settings.command_variables
    return replace(
        offers.added_to(run, session, settings),
        space=session.space,
        secrets=vault.environment(tx, session) if job.operation.type == "command" else {},
        variables={**plain, **vault.placeholders(tx, session)},  # any job may be the one that runs the setup
        authority=vault.authority.certificate,
    )


def _operation(tx: Tx, job: Job) -> protocol.Operation:
    """Return the job's operation as a machine takes it, with the contents of a stored file in place of its id."""

    def content(file: int | None) -> str:
        return base64.b64encode(tx.get_one(File, file).content).decode() if file else ""

    match job.operation:
        case operations.Put(path=path, file=file):
            return protocol.Write(path, content(file), base64=True)
        case operations.Restore(file=patch, first=first):
            return protocol.Restore(content(patch), first)
    return protocol.operation_from_json(vars(job.operation))


def plan_for_result(name: str, result: Result, sent: Sent) -> Plan:
    if (told := sent.get(job := Job.number_of(ref_in(result.job)) or 0)) is None:
        return NO_PLAN  # a repeat
    own = Rows(Job, id=job), Rows(Session, id=told.family), Rows(Owner, id=Session.ref_of(told.family[-1]))
    about = Rows(Connection, session_id=told.family[-1]), Rows(Approval, state="pending", job_id=job)
    return Plan([*own, *about, Rows(Machine, id=name), Rows(Secret)], family=told.family)


def plan_for_count(frame: protocol.Connections, sent: Sent) -> Plan:
    """Name the session's family if it has an open job, so that its connections are counted before that job's result."""
    session = Session.number_of(ref_in(frame.session))
    return Plan(family=next((told.family for told in sent.values() if told.family[-1] == session), ()))


def record(tx: Tx, name: str, result: Result, vault: Vault) -> None:
    """Store a job's result. A repeat, or a result for a job that is not this machine's, changes nothing."""
    if not (job := _own_open_job(tx, name, result.job)):
        return
    if len(result.files) > _MOST_FILES:
        raise ProtocolError(f"result.files has more than {_MOST_FILES} files")
    if any(number and abs(number) >= 2**31 for number in (result.exit_code, result.signal)):
        raise ProtocolError("result.exit_code or result.signal is out of range")
    if job.operation.purged:  # while it ran
        result = replace(result, output="", files={})
    job.state, job.exit_code, job.signal = result.state, result.exit_code, result.signal
    job.output, job.truncated = clip(result.output, protocol.MAX_OUTPUT_CHARS), result.truncated
    if result.span and job.operation.type == "output":
        job.operation = job.operation.changed(span=result.span[:3])
    fetched = {path: _decode(content) for path, content in result.files.items()}
    if hidden := vault.to_mask(tx, job.session.space):
        job.output = masking.mask(job.output, hidden, spliced=result.spliced)
        if leaked := next(filter(None, (masking.found_in(content, hidden) for content in fetched.values())), None):
            job.exit_code, job.output, fetched = 1, f"A file holds the secret {leaked}. Take it out first.", {}
    named = ((PurePosixPath(path).name[:200] or "file", content) for path, content in fetched.items())
    job.files = [files.store(tx, job.space, *each, job.session_id).id for each in named]
    _end_asking(tx, job)
    approvals.cancel(tx, job_id=job.id)
    jobs.ended(tx, job)


def asking(tx: Tx, name: str, frame: Asking) -> None:
    """Tell the requester, once, that their machine is waiting for them. The words are ours, not the machine's."""
    if (job := _own_open_job(tx, name, frame.job)) and not job.session.speculative:
        job.asked, operation = True, vars(job.operation)
        subject = operation.get("command") or operation.get("path") or ", ".join(operation.get("paths", []))
        verb = {"command": "run", "put": "save"}.get(job.operation.type, job.operation.type)
        if tx.get_one(Machine, name).trusts_server:
            details = [f"{key}: {operation[key]}" for key in ("content", "old", "new") if key in operation]
            approvals.ask_to_run(tx, job, f"{verb} this on {name}", "\n".join([subject, *details]))
            return
        text = f"{name} needs your approval, on that machine, to {verb}: {clip(subject, 500)}"
        for thread in job.session.audience:
            messages.say_once(tx, thread, text, key=f"asking:{job.ref}:{thread.ref}")


def allowed(tx: Tx, name: str, frame: protocol.Allowed) -> None:
    """Note that a job no longer waits for its machine's owner, who may have answered there. A repeat does nothing."""
    if job := _own_open_job(tx, name, frame.job):
        _end_asking(tx, job)
        approvals.cancel(tx, job_id=job.id)


def _end_asking(tx: Tx, job: Job) -> None:
    if job.asked:
        job.asked = False
        marks.all_held_up(tx, "owner", {job.session_id: job.created_at})


def _decode(encoded: str) -> bytes:
    try:
        return base64.b64decode(encoded, validate=True)
    except ValueError:
        raise ProtocolError("result.files holds something that is not base64") from None


def _own_open_job(tx: Tx, name: str, wire_id: str) -> Job | None:
    job = tx.find(Job, ref_in(wire_id))
    return job if job and (job.wire_id, job.machine_id, job.state) == (wire_id, name, "open") else None


def _brief(note: str) -> str:
    return headline(clean(note[: _NOTE_CHARS * 2]), _NOTE_CHARS)
