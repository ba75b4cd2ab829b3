"""Removes the workspaces of sessions that ended long ago, once their changes are saved."""

import logging

from sqlalchemy import select

from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Machine, Session
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.settings.main import Daemon

log = logging.getLogger(__name__)

_AT_ONCE = 10


def due(tx: Tx, settings: Daemon) -> list[Session]:
    busy = (
        select(Job.id).where(Job.session_id == Session.id, Job.state == "open", Job.machine_id == Machine.id).exists()
    )
    query = select(Session).join(Machine).where(Machine.online_until > tx.now, ~busy)
    query = query.where(Session.workspace.in_(("present", "saving")), Session.ended_at < tx.now - settings.keep_seconds)
    return list(tx.scalars(query.order_by(Session.ended_at).limit(_AT_ONCE)))


def act(tx: Tx, settings: Daemon) -> None:
    """Take one step for each due session: ask for its diff, or, with the diff stored, remove its workspace."""
    for session in due(tx, settings):
        own = tx.rows(Job, session_id=session.id)
        diff = next((job for job in own if job.id == session.saved_job_id), None)
        restores = [job for job in own if job.operation.type == "restore"]
        if restores and not restores[-1].succeeded:  # the only copy of its earlier changes is in its home
            session.workspace = "kept"
            continue
        if tx.get_one(Machine, session.machine_id).owner:  # it worked in place, and has only logs to lose
            session.saved_job_id = None
        elif session.workspace == "present" or diff is None:
            since = None if jobs.checkouts(tx, session) else session.applied  # a fresh checkout lacks what was applied
            session.saved_job_id = jobs.create(tx, session, operations.Diff(since=since)).id
            session.workspace = "saving"
            jobs.release(tx, session)
            continue
        elif cause := _why_keep(session, diff):
            log.warning("Kept the workspace of %s, as %s", session.ref, cause, extra={"ids": {"session": session.ref}})
            session.workspace = "kept"
            continue
        jobs.create(tx, session, operations.Operation(type="remove", jobs=[job.wire_id for job in own]))
        session.workspace = "removed"


def _why_keep(session: Session, diff: Job) -> str | None:
    if not (diff.succeeded and diff.files):
        return "its diff failed"
    leaves_out = len(diff.files) > 1  # the second file names what the patch lacks
    return "its diff leaves out some of its work" if leaves_out and not session.speculative else None
