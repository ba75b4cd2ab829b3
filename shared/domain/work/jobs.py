"""Jobs, as the service sees them: open until their machine says how they ended."""

from typing import Literal

from sqlalchemy import delete, select

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import Event, new_event, optional
from nightdesk.shared.db import operations, traces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Operation
from nightdesk.shared.db.schema import Approval, File, Job, Pull, Session
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import placement
from nightdesk.shared.domain.work import inbox
from nightdesk.shared.turns import marks, owners

Ending = Literal["exited", "stopped", "timed_out", "unknown"]


def machine_topic(machine: str) -> str:
    return f"machine:{machine}"


def create(tx: Tx, session: Session, operation: Operation) -> Job:
    """Open a job on the session's machine, first choosing a machine or restoring the workspace if need be.

    A session is pinned to its machine from its first job on, for as long as it has a workspace there.
    """
    machine = session.machine
    unpinned = session.workspace in ("none", "removed")
    if machine is None or (unpinned and machine.owner is None and not machine.online(tx.now)):
        session.machine = placement.least_loaded(tx)
        tx.flush()
        for job in tx.rows(Job, session_id=session.id, state="open", machine_id=None, by_service=False):
            job.machine_id = session.machine_id
    if session.workspace == "removed" and session.saved_job_id:
        saved = tx.get_one(Job, session.saved_job_id)
        _restore(tx, session, saved).announce = saved.session_id == session.id
        session.applied = None
    session.workspace = "present"
    return add(tx, session, operation)


def _restore(tx: Tx, session: Session, saved: Job) -> Job:
    """Open the jobs that make a workspace again: its checkouts with their environments, and then its changes."""
    steps = checkouts(tx, session)
    if not steps:  # what was applied comes with the fresh copy
        file = None if session.applied == saved.output.strip() else saved.files[0]
        return add(tx, session, operations.Restore(file=file))
    for step in steps:
        for earlier in tx.rows(Job, session_id=step.session_id, step_of=step.step_of):
            if earlier.operation.type == "prepare":
                add(tx, session, earlier.operation)
    latest = {each.checks_out: each.command for each in map(operations.Command.of, steps)}
    first = "".join(f"(\n{command}\n)\n" for command in latest.values())
    return add(tx, session, operations.Restore(file=saved.files[0], first=f"set -e\n{first}"))


def checkouts(tx: Tx, session: Session) -> list[Job]:
    """Return the steps that checked a repository out in the session's workspace, or before that in its ancestors'."""
    inherited = checkouts(tx, session.parent) if session.parent else []
    own = tx.scalars(select(Job).where(Job.session_id == session.id, Job.step_of.is_not(None)).order_by(Job.id))
    return [step for step in inherited if step.created_at <= session.created_at] + [
        step for step in own if step.succeeded and vars(step.operation).get("checks_out")
    ]


def create_service_job(tx: Tx, session: Session, operation: Operation) -> Job:
    """Open a service job: one that a router runs, because it needs a credential that no machine gets."""
    job = _new(tx, session, operation, by_service=True)
    owners.wake(tx, owners.of_service_job(tx, job))
    return job


def steps_of(tx: Tx, service_job: Job) -> list[Job]:
    return tx.rows(Job, session_id=service_job.session_id, step_of=service_job.id)


def end_service_job(tx: Tx, service_job: Job, state: Ending, output: str, exit_code: int | None) -> None:
    for step in steps_of(tx, service_job):
        if step.state == "open":
            stop(tx, step)
        if isinstance(step.operation, operations.Put):  # it was stored only for the way
            tx.execute(delete(File).where(File.id == step.operation.file))
        elif step.state != "open":
            _discard_temporary(tx, step)
    if (pull := approved_pull(tx, service_job)) and pull.state == "approved":
        pull.state = "new"  # the approval is used up, and nothing is left to wait for
    for approval in tx.rows(Approval, job_id=service_job.id, state="pending"):
        approval.state = "cancelled"
        mark_decided(tx, approval)
    service_job.state, service_job.output, service_job.exit_code = state, output, exit_code
    owners.park(tx, owners.of_service_job(tx, service_job))
    ended(tx, service_job)


def mark_decided(tx: Tx, approval: Approval) -> None:
    """Mark how long a job was held up by its approval."""
    if approval.job_id and approval.session_id:
        marks.all_held_up(tx, marks.APPROVALS[approval.kind], {approval.session_id: approval.created_at})


def approved_pull(tx: Tx, job: Job) -> Pull | None:
    """Return the pull request that this job sends because a person approved it, if it does."""
    approved = isinstance(job.operation, operations.Publish) and job.operation.approved
    return tx.get_one(Pull, approved) if approved else None


def stop(tx: Tx, job: Job) -> None:
    """Stop a job, unless it is housekeeping: a restore that was stopped would lose the session's saved changes."""
    if job.operation.type == "mind_merge":  # it is the approver's act, not the session's
        return
    if job.by_service:
        end_service_job(tx, job, "stopped", "This was stopped, and may or may not have taken effect.", None)
    elif job.operation.type not in ("restore", "release", "remove"):
        job.stopping = True
        _tell_machine(tx, job)


def stop_all(tx: Tx, session: Session) -> None:
    for job in tx.rows(Job, session_id=session.id, state="open"):
        stop(tx, job)


def release(tx: Tx, session: Session) -> None:
    """End the session's sandbox, once the jobs before this one have been started or stopped."""
    if not (session.machine and session.machine.revoked) and session.workspace not in ("none", "removed"):
        add(tx, session, Operation(type="release"))


def add(tx: Tx, session: Session, operation: Operation) -> Job:
    job = _new(tx, session, operation, machine_id=session.machine_id)
    _tell_machine(tx, job)
    return job


def _new(tx: Tx, session: Session, operation: Operation, **columns: object) -> Job:
    job = Job(session=session, space=session.space, operation=operation, state="open", created_at=tx.now, **columns)
    return tx.insert(job)


def running(tx: Tx, session: Session) -> list[Job]:
    """Return the open jobs whose results the session's model expects as events."""
    return tx.rows(Job, session_id=session.id, state="open", announce=True)


def ended(tx: Tx, job: Job) -> None:
    """Pass on a result that has just been recorded."""
    tx.topics.add(job.ref)
    traces.job_ended(tx, job)
    if not job.step_of or tx.get_one(Job, job.step_of).state != "open":
        _discard_temporary(tx, job)
    if job.step_of:
        owners.wake(tx, owners.of_service_job(tx, tx.get_one(Job, job.step_of)))
    elif job.session.space == spaces.THINKERS:
        tx.topics.add(stream.TOPIC)
    elif isinstance(job.operation, operations.Diff) and job.operation.wakes:
        if (waiting := tx.get_one(Session, job.operation.wakes)).live:
            owners.wake(tx, owners.SESSION.of(tx, waiting))
    elif isinstance(job.operation, operations.Diff) and job.operation.seen is not None:
        _keep_one_patch(tx, job)
    elif job.announce or (job.operation.type == "restore" and not job.succeeded):
        inbox.put(tx, job.session, "job", event(job))
        if job.operation.type == "fetch" and job.succeeded:  # a `read` of an image that outlasted its wait
            inbox.put(tx, job.session, "note", image_event(job))
    elif job.session.awaited_job_id == job.id:
        owners.wake(tx, owners.SESSION.of(tx, job.session))


def _keep_one_patch(tx: Tx, job: Job) -> None:
    """Make this the diff that people see. The patch before it goes, unless this one is the same or has failed."""
    session = job.session
    last = tx.get(Job, session.diff_job_id) if session.diff_job_id else None
    session.diff_job_id = job.id
    if last is None:
        return
    spare, last.files = last.files, []
    if not job.succeeded or _contents(tx, spare) == _contents(tx, job.files):
        spare, job.files = job.files, spare
    tx.execute(delete(File).where(File.id.in_(spare)))


def _contents(tx: Tx, files: list[int]) -> list[bytes]:
    return list(tx.scalars(select(File.content).where(File.id.in_(files)).order_by(File.id)))


def _discard_temporary(tx: Tx, job: Job) -> None:
    """Delete the job's files if they were stored only for the way to or from the sandbox."""
    if isinstance(operation := job.operation, operations.Put | operations.Fetch) and operation.temporary:
        files = [operation.file] if isinstance(operation, operations.Put) else job.files
        tx.execute(delete(File).where(File.id.in_(files)))


def end_as_unknown(tx: Tx, machine: str, cause: str) -> None:
    """End the machine's open jobs as unknown. No result will come for them, and none may be sent again."""
    for job in tx.rows(Job, state="open", machine_id=machine):
        job.state, job.output = "unknown", f"{cause}, so it is not known whether this ran."
        ended(tx, job)


def event(job: Job) -> Event:
    unusual = optional(signal=job.signal, truncated=job.truncated)
    return new_event("job", job=job.ref, state=job.state, exit_code=job.exit_code, **unusual, output=job.output)


def image_event(job: Job) -> Event:
    """Return the event that shows a model the image which this job has fetched."""
    return new_event("read", images={operations.Fetch.of(job).paths[0]: File.ref_of(job.files[0])})


def _tell_machine(tx: Tx, job: Job) -> None:
    if job.machine_id:
        tx.topics.add(machine_topic(job.machine_id))
