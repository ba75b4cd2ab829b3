"""A session's latest diff, which all who look at it share. Another is taken only when files may have changed."""

from dataclasses import dataclass

from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Job, Session, Step
from nightdesk.shared.db.schema.policy import NOBODY
from nightdesk.shared.domain.work import jobs

_REST_SECONDS = 5  # between two diffs of a session that is at work
_BUSY_SECONDS = 10  # that a diff holds for while a command runs
_WRITING = ("command", "write", "edit", "restore", "prepare")


@dataclass(frozen=True)
class Latest:
    job: Job | None = None
    patch: File | None = None  # if the job failed, that of the last one that did not
    behind: bool = False  # files may have changed since
    can_take: bool = False  # its workspace is within reach
    busy: bool = False  # a command is running

    @property
    def state(self) -> str | None:
        """Names the workspace's content, as the patch has it."""
        return self.job.output.strip() if self.job and self.job.succeeded and self.patch else None


def of(tx: Tx, session: Session) -> Latest:
    machine = session.machine
    if not machine or machine.owner or session.workspace == "none":
        return Latest()
    seen = _progress(tx, session)
    job, patch = _stored(tx, session.diff_job_id)
    busy = len(seen) > 1
    behind = not job or operations.Diff.of(job).seen != seen or (busy and tx.now > job.created_at + _BUSY_SECONDS)
    can_take = session.workspace != "removed" and machine.online(tx.now)
    saved, saved_patch = _stored(tx, session.saved_job_id)
    # The saved one has the last word on a workspace that is gone, but lacks what had been applied by then.
    is_later = saved and saved.succeeded and (not job or (saved.id > job.id and saved.output != job.output))
    if is_later and not can_take:
        job, patch = saved, saved_patch
    return Latest(job, patch, behind and session.workspace != "removed", can_take, busy)


def take(tx: Tx, session: Session, *, again: bool = False) -> Job | None:
    """Return the open job that brings the diff up to date, starting one if that is due or asked for `again`."""
    latest = of(tx, session)
    if not (latest.can_take and (latest.behind or again)):
        return None
    for job in tx.rows(Job, session_id=session.id, state="open"):
        if isinstance(job.operation, operations.Diff) and job.operation.seen is not None:
            return job
    if latest.job and session.state == "running" and not again and tx.now < latest.job.created_at + _REST_SECONDS:
        return None
    job = jobs.create(tx, session, operations.Diff(seen=_progress(tx, session)))
    if not session.at_work and not latest.busy and session.state not in ("queued", "running"):
        jobs.release(tx, session)
    return job


def left_out(tx: Tx, job: Job) -> list[str]:
    """Return a line for each changed file that the job's patch lacks, with the cause."""
    return [line for file in job.files[1:] for line in tx.get_one(File, file).content.decode().splitlines()]


def _progress(tx: Tx, session: Session) -> list[int]:
    """Return the session's last step, and then its open jobs that may change files."""
    step = tx.first(Step, owner_id=session.ref, newest=True)
    running = tx.rows(Job, session_id=session.id, state="open")
    return [step.id if step else 0, *(job.id for job in running if job.operation.type in _WRITING)]


def _stored(tx: Tx, number: int | None) -> tuple[Job | None, File | None]:
    """Return an ended diff with its patch, unless retention or a purge has taken either."""
    job = tx.get(Job, number) if number else None
    patch = tx.get(File, job.files[0]) if job and job.files else None
    if not job or job.state == "open" or job.operation.purged or (patch and patch.name == NOBODY):
        return None, None
    return job, patch
