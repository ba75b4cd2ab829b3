"""Which old jobs nothing needs any more. A session's steps have each command and its result."""

from dataclasses import dataclass

from sqlalchemy import delete, exists, select

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Job, Owner, Session, Step, Thinker, ThinkerLog
from nightdesk.shared.domain.history import retention

_AT_ONCE = 200
_READ_LATER = ("checkout", "rerun")  # a reopened session checks out again, and has only so many reruns of a CI run


@dataclass(frozen=True)
class Found:
    jobs: list[int]
    cursor: int


def find(tx: Tx, before: float) -> Found | None:
    """Return the next jobs to delete. Those of a workspace wait for the job that removes it to grow old."""
    cursor = retention.state(tx).jobs
    found, last = dict[int, Job](), cursor
    for job in tx.copies(Job, after=cursor, limit=_AT_ONCE):
        if job.created_at >= before:
            break
        session = tx.get_one(Session, job.session_id)
        if job.operation.type == "remove":
            earlier = _unneeded(tx, [each for each in tx.copies(Job, session_id=session.id) if each.id < job.id])
            if len(found) + len(earlier) > _AT_ONCE:  # the next batch begins at this job again
                return Found(sorted({*_unneeded(tx, [*found.values()]), *earlier[-_AT_ONCE:]}), last)
            found |= {number: tx.get_one(Job, number) for number in earlier}
        if session.workspace == "none" or session.space == spaces.THINKERS or job.operation.type == "remove":
            found[job.id] = job
        last = job.id
    return Found(_unneeded(tx, [*found.values()]), last) if last > cursor else None


def delete_found(tx: Tx, found: Found) -> None:
    """What `find` has returned can't be needed again: only a new job comes to be pointed to."""
    quietly = {"synchronize_session": False}
    steps = select(Job.id).where(Job.step_of.in_(found.jobs))
    tx.execute(delete(Job).where(Job.id.in_([*found.jobs, *tx.scalars(steps)])).execution_options(**quietly))
    unused = Owner.id.in_(map(Job.ref_of, found.jobs)), ~exists().where(Step.owner_id == Owner.id)
    tx.execute(delete(Owner).where(*unused).execution_options(**quietly))
    tx.add(cursors := retention.state(tx))
    cursors.jobs = max(cursors.jobs, found.cursor)


def _unneeded(tx: Tx, jobs: list[Job]) -> list[int]:
    """Return the ids of those that can go. A service job and its steps go or stay together, under its id."""
    whole = [job for job in jobs if job.step_of is None and job.operation.type not in _READ_LATER]
    unneeded = []
    for at in range(0, len(whole), _AT_ONCE):
        some = whole[at : at + _AT_ONCE]
        parts = [*some, *tx.copies(Job, step_of=[job.id for job in some])]
        needed = _pointed_to(tx, parts)
        kept = {
            job.step_of or job.id
            for job in parts
            if job.state == "open" or job.id in needed or vars(job.operation).get("checks_out")
        }
        unneeded += [job.id for job in some if job.id not in kept]
    return unneeded


def _pointed_to(tx: Tx, jobs: list[Job]) -> set[int | None]:
    numbers, sessions = [job.id for job in jobs], {job.session_id for job in jobs}
    found = set[int | None]()
    for column in (Approval.job_id, ThinkerLog.job_id, Thinker.job_id):
        found.update(tx.scalars(select(column).where(column.in_(numbers))))
    kept = Session.saved_job_id, Session.awaited_job_id, Session.diff_job_id
    for among in (Session.id, Session.parent_id):  # a fork starts from a diff that is its parent's job
        for row in tx.execute(select(*kept).where(among.in_(sessions))):
            found.update(row)
    return found
