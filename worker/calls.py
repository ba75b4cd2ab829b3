"""Carries out a reply's tool calls, in order.

A call either has its result at once, or opens a job that the session then awaits. Both are recorded in the
transaction that begins the call, so after a crash the call is picked up and never begun again.
"""

from nightdesk.daemon.protocol import frames
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import json_line
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Job, Owner, Session, Step, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.domain.work import approvals, forks, inbox, jobs, pulls, sessions
from nightdesk.shared.model.tools import Recall, Schedule, Share, ToolError, Unschedule
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.worker.tools.act import Act, check_machine
from nightdesk.worker.tools.catalog import (
    TOOLS,
    Bash,
    Edit,
    Finish,
    HandBack,
    Output,
    Read,
    Report,
    Start,
    Stop,
    WorkerTool,
    Write,
)

_AWAITED = ("bash", "mcp_call")
BASH_SECONDS = 5
FILE_SECONDS = 60  # file operations are quick, but a session's first job waits for its workspace


def advance(tx: Tx, owner: Owner, session: Session, settings: Settings) -> float | None:
    """Carry out the open calls. Return the seconds left to wait if one of them awaits a job."""
    if session.following and any(job.operation.get("first") for job in jobs.running(tx, session)):
        session.state = "waiting"  # a follower begins once its branch is checked out
        owners.park(tx, owner)
        return None
    calls, results = steps.last_calls(tx, owner)
    for call in calls[len(results) :]:
        try:
            tool = TOOLS.parse(call)
            if isinstance(tool, Finish) and _left_running(tx, owner):
                raise ToolError("a command in this reply is still running. See its result, then finish.")
            result = None if session.awaited_job_id else _begin(tx, session, tool, settings)
            job = tx.get_one(Job, session.awaited_job_id) if session.awaited_job_id else None
            if job:
                # Cutting an earlier call short would let the next overtake it.
                interrupted = isinstance(tool, Bash) and call is calls[-1] and _has_message(tx, session)
                if job.state == "open" and tx.now < session.await_until and not interrupted:
                    return session.await_until - tx.now
                session.awaited_job_id = None
                result = _conclude(tx, session, tool, job)
        except ToolError as error:
            steps.record_result(tx, owner, call, error.result)
            continue
        if job and job.state == "open" and call.name in _AWAITED:
            steps.append(tx, owner, "result", call.name, result or "", running=job.ref)
        else:
            steps.record_result(tx, owner, call, result or "")
        if isinstance(tool, Finish):
            sessions.finish(tx, session, tool.outcome, tool.text, job.files if job else ())
            break
    return None


def _left_running(tx: Tx, owner: Owner) -> bool:
    """Return whether a call of the latest reply was to give a result, and answered before its job had ended."""
    (reply,) = tx.copies(Step, owner_id=owner.id, type="reply", newest=True, limit=1)
    return any("running" in step.data for step in tx.copies(Step, owner_id=owner.id, type="result", after=reply.id))


def _begin(tx: Tx, session: Session, tool: WorkerTool, settings: Settings) -> str | None:
    """Return the call's result, or None once the session awaits a job."""

    def run(operation: frames.Operation) -> Job:
        check_machine(session)
        return jobs.create(tx, session, frames.to_json(operation))

    match tool:
        case Start():
            return _started(run(frames.Command(tool.command, tool.timeout_seconds)))
        case Bash():
            job = run(frames.Command(tool.command, tool.timeout_seconds))
        case Stop() if child := next((each for each in forks.live(tx, session) if each.ref == tool.job), None):
            sessions.stop(tx, child, sessions.PARENT)
            return f"Stopped {child.ref}."
        case Stop():
            job = _command(tx, session, tool.job)
            if job.state != "open":
                return f"{job.ref} had already ended ({job.state})."
            job.announce = False
            jobs.stop(tx, job)
        case Output():
            if (job := _command(tx, session, tool.job)).by_service:
                return f"{job.ref} is still running." if job.state == "open" else job.output
            job = run(frames.Output(job.wire_id, tool.offset))
        case Read():
            job = run(frames.Read(tool.path, tool.line))
        case Write():
            job = run(frames.Write(tool.path, tool.content))
        case Edit():
            job = run(frames.Edit(tool.path, tool.old, tool.new))
        case HandBack():
            return _hand_back(tx, session, tool)
        case Recall() if pulls.is_private_follower(session):
            raise ToolError("you answer a pull request's readers, so this space's history is closed to you.")
        case Act():
            if isinstance(begun := tool.begin(tx, session, settings), str):
                return begun
            job = begun
        case Report(wait=True) | Share() | Schedule() | Unschedule() if session.parent_id:
            raise ToolError("a fork reaches no person. Finish, and tell your parent what is needed.")
        case Report() | Share() | Schedule() | Unschedule() if session.silent:
            raise ToolError("nobody asked for this work, so nobody hears of it until you finish as done.")
        case Share():
            approval = approvals.ask_to_share(tx, tool, session.audience[0], session.requester, session)
            session.continues, session.owed = False, []
            return f"{session.requester} has been asked, as {approval.ref}. Their decision will come as an event."
        case Schedule() | Unschedule() if spaces.is_public(session.space) or session.speculative:
            raise ToolError("only work that a member asked for, away from outsiders, can change schedules.")
        case Schedule():
            schedules.check_asked_by_person(tx, session)
            return schedules.add(tx, tool, session.audience[0], session.requester, settings.zone)
        case Unschedule():
            return schedules.cancel(tx, tool.schedule, session.space)
        case Report() | Finish():
            if not tool.files:
                return _deliver(tx, session, tool, [])
            job = run(frames.Fetch(tool.files))
    session.awaited_job_id = job.id
    own = tool.wait_seconds if isinstance(tool, Act) else None
    session.await_until = tx.now + (own or (BASH_SECONDS if isinstance(tool, Bash) else FILE_SECONDS))
    return None


def _conclude(tx: Tx, session: Session, tool: WorkerTool, job: Job) -> str:
    if isinstance(tool, Report | Finish):
        if job.state == "open":
            jobs.stop(tx, job)
        if not job.succeeded:
            cause = "the machine did not answer in time." if job.state == "open" else job.output
            raise ToolError(f"nothing was reported, because the files could not be attached: {cause}")
        return _deliver(tx, session, tool, job.files)
    if job.state == "open":
        started = _started(job)
        if asked := tx.first(Approval, job_id=job.id, kind="tool", state="pending"):
            started += f"\nIt waits for {asked.approver} to approve {asked.ref}. Don't call it again."
        return f"{job.ref} has been told to stop; an event will confirm it." if job.stopping else started
    if isinstance(tool, Act):
        return tool.conclude(tx, session, job)
    if isinstance(tool, Bash | Stop) or job.state != "exited":
        return json_line(jobs.event(job))
    if not job.succeeded:
        raise ToolError(job.output)
    if isinstance(tool, Output) and not job.truncated and _command(tx, session, tool.job).state != "open":
        return f"{job.output}\n[{tool.job} has ended, and there is no more output.]".lstrip()
    return job.output


def _started(job: Job) -> str:
    job.announce = True
    return f"Started {job.ref}"


def _command(tx: Tx, session: Session, ref: str) -> Job:
    job = tx.find(Job, ref)
    if job is None or job.session_id != session.id or not (job.announce or job.operation["type"] == "command"):
        running = ", ".join(job.ref for job in jobs.running(tx, session)) or "none"
        raise ToolError(f"you have no command with that job id. Running now: {running}.")
    return job


def _has_message(tx: Tx, session: Session) -> bool:
    return any(item.kind in ("trigger", "steer") and item.due_at <= tx.now for item in inbox.unread(tx, session))


def _deliver(tx: Tx, session: Session, tool: Report | Finish, files: list[int]) -> str:
    if isinstance(tool, Finish):
        return "Finished."  # `advance` ends the session once this result is recorded
    sessions.report(tx, session, "question" if tool.wait else "progress", tool.text, files)
    if not tool.wait:
        return "Reported."
    session.question, session.asked_at, session.continues = tool.text, tx.now, False
    session.remind_at, session.reminded = None, False
    return "Asked. The answer will come as an event."


def _hand_back(tx: Tx, session: Session, tool: HandBack) -> str:
    triggers = []
    for ref in dict.fromkeys(tool.triggers):
        trigger = tx.find(Trigger, ref)
        yours = trigger and trigger.session_id == session.id and trigger.state in ("forwarded", "dispatched")
        if not trigger or not yours or trigger.is_report:
            raise ToolError(f"{ref} is not a message that you were given.")
        if pulls.on_thread(session, trigger.thread):
            raise ToolError(f"{ref} is about your own pull request, so nobody else can take it.")
        if trigger.handed_back:
            raise ToolError(f"{ref} has been handed back before, and the Router chose you. Answer it yourself.")
        triggers.append(trigger)
    for trigger in triggers:
        inbox.hand_back(tx, session, trigger)
    return "Handed back."
