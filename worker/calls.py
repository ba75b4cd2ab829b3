"""Carries out a reply's tool calls, in order.

A call either has its result at once, or opens a job that the session then awaits. Both are recorded in the
transaction that begins the call, so after a crash the call is picked up and never begun again.
"""

from nightdesk.shared.base.text import optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner, Session
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import inbox, jobs
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.worker.tools.base import WorkerTool
from nightdesk.worker.tools.catalog import TOOLS


def advance(tx: Tx, owner: Owner, session: Session, settings: Settings) -> float | None:
    """Carry out the open calls. Return the seconds left to wait if one of them awaits a job."""
    if session.following and any(getattr(job.operation, "first", False) for job in jobs.running(tx, session)):
        session.state = "waiting"  # a follower begins once its branch is checked out
        owners.park(tx, owner)
        return None
    calls, results = steps.last_calls(tx, owner)
    for call in calls[len(results) :]:
        try:
            tool = TOOLS.parse(call)
            awaited = session.awaited_job_id
            result = tx.get_one(Job, awaited) if awaited else tool.carry_out(tx, session, settings)
            job = None if isinstance(result, str) else result
            if not isinstance(result, str):
                if seconds := _wait(tx, session, tool, result, is_last=call is calls[-1]):
                    return seconds
                result = (tool.still_running if result.state == "open" else tool.conclude)(tx, session, result)
        except ToolError as error:
            steps.record_result(tx, owner, call, error.result)
            continue
        running = job and job.state == "open" and tool.blocks_finish and job.ref
        steps.record_result(tx, owner, call, result, **optional(running=running))
        if tool.afterwards(tx, session, job):
            break
    return None


def _wait(tx: Tx, session: Session, tool: WorkerTool, job: Job, *, is_last: bool) -> float:
    """Begin or go on waiting for the job. Return the seconds left, or 0 once the wait is over."""
    if not session.awaited_job_id:
        session.awaited_job_id, session.await_until = job.id, tx.now + tool.wait_seconds
    # Cutting an earlier call short would let the next overtake it.
    interrupted = tool.yields_to_messages and is_last and _has_message(tx, session)
    if job.state == "open" and tx.now < session.await_until and not interrupted:
        return session.await_until - tx.now
    session.awaited_job_id = None
    return 0


def _has_message(tx: Tx, session: Session) -> bool:
    return any(item.kind in ("trigger", "steer") and item.due_at <= tx.now for item in inbox.unread(tx, session))
