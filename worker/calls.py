"""Carries out a reply's tool calls, in order.

A call either has its result at once, or opens a job that the session then awaits. Both are recorded in the
transaction that begins the call, so after a crash the call is picked up and never begun again.
"""

from nightdesk.shared.base.text import optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner, Session
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import inbox, jobs
from nightdesk.shared.model.replies import Call
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.worker.tools.base import QUICK_SECONDS, WorkerTool
from nightdesk.worker.tools.catalog import TOOLS

_HELD_SECONDS = 60  # a longer wait parks the session, so that it holds no slot
_OVERTAKEN = "Not run: {} was still running. Call it again if you still want it."


def advance(tx: Tx, owner: Owner, session: Session, settings: Settings) -> float | None:
    """Carry out the open calls. Return the seconds left to wait if one of them awaits a job."""
    if session.following and any(getattr(job.operation, "first", False) for job in jobs.running(tx, session)):
        session.state = "waiting"  # a follower begins once its branch is checked out
        owners.park(tx, owner)
        return None
    calls, results = steps.last_calls(tx, owner)
    for number, call in enumerate(calls[len(results) :], len(results) + 1):
        job = None
        try:
            awaited = session.awaited_job_id
            tool = TOOLS.parse(call) if awaited else _usable(call, session, settings)
            result = tx.get_one(Job, awaited) if awaited else tool.carry_out(tx, session, settings)
            job = None if isinstance(result, str) else result
            if not isinstance(result, str):
                if seconds := _wait(tx, session, tool, result, is_last=call is calls[-1]):
                    if tool.seconds_to_wait() <= _HELD_SECONDS:
                        return seconds
                    _park(tx, owner, session)
                    return None
                result = (tool.still_running if result.state == "open" else tool.conclude)(tx, session, result)
        except ToolError as error:
            steps.record_result(tx, owner, call, error.result, **optional(job=job and job.id, failed=True))
            continue
        running = job and job.state == "open" and tool.blocks_finish and job.ref
        steps.record_result(tx, owner, call, result, **optional(running=running, job=job and job.id))
        if job and job.state == "open" and _waits_long(tool):  # the later calls were meant to come after its end
            for later in calls[number:]:
                steps.record_result(tx, owner, later, _OVERTAKEN.format(job.ref), failed=True)
            break
        if tool.afterwards(tx, session, job):
            break
    return None


def _usable(call: Call, session: Session, settings: Settings) -> WorkerTool:
    if (known := TOOLS.classes.get(call.name)) and (cause := known.unusable(session, settings)):
        raise ToolError(cause)
    return TOOLS.parse(call)


def _waits_long(tool: WorkerTool) -> bool:
    """Return whether the tool is waited for to its end, unless a message comes."""
    return tool.yields_to_messages and tool.seconds_to_wait() > QUICK_SECONDS


def _wait(tx: Tx, session: Session, tool: WorkerTool, job: Job, *, is_last: bool) -> float:
    """Begin or go on waiting for the job. Return the seconds left, or 0 once the wait is over."""
    if not session.awaited_job_id:
        session.awaited_job_id, session.await_until = job.id, tx.now + tool.seconds_to_wait()
    # An earlier call's short wait is not cut shorter, since the next call would overtake it.
    may_yield = (tool.yields_to_messages and is_last) or _waits_long(tool)
    interrupted = may_yield and any(due_at <= tx.now for due_at in _messages(tx, session))
    if job.state == "open" and tx.now < session.await_until and not interrupted:
        return session.await_until - tx.now
    session.awaited_job_id = None
    return 0


def _park(tx: Tx, owner: Owner, session: Session) -> None:
    session.state = "waiting"
    owners.park(tx, owner, min([session.await_until, *_messages(tx, session)]))


def _messages(tx: Tx, session: Session) -> list[float]:
    """Return when each unread message is due."""
    return [item.due_at for item in inbox.unread(tx, session) if item.kind in ("trigger", "steer")]
