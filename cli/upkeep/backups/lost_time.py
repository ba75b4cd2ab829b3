"""The service may have run on after its backup was made, and what it did then must not be done again blindly.

A job that a machine was given needs nothing here. If the machine still has its journal, that answers for the job;
if it comes with a new one, `machines.connect` writes the job off. Pending messages are sent, perhaps a second time.
"""

from datetime import datetime

from sqlalchemy import select, update

from nightdesk.cli.upkeep.access import counted
from nightdesk.router.decide.decision import end_without_model
from nightdesk.router.intake import reminders
from nightdesk.shared.base.text import json_line, steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, InboxItem, Job, Listener, Message, Session, Thinker, Trigger
from nightdesk.shared.domain.history import steps, stream
from nightdesk.shared.domain.work import delegations, jobs, sessions
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners

_RESTORED = "The service was restored from a backup"
_UNKNOWN = f"{_RESTORED}, so it is not known whether this ran."


def id_after_gap(last_id: int) -> int:
    """Return an id beyond any given out since the backup. Those live on: `/approve a12` must not mean something new."""
    return (last_id * 2 // 1000 + 2) * 1000


def allow_for(tx: Tx, made: datetime, settings: Settings) -> list[str]:
    """Keep restored work from being repeated blindly, and return what to tell the operator."""
    unsent = tx.count(Message, Message.state == "pending")
    live = tx.scalars(select(Session).where(Session.state.in_(LIVE))).all()
    for session in live:
        if session.agent and delegations.waiting(tx, session):
            cause = f"I was restored from a backup, and may have sent this to {session.agent} already"
            sessions.fail(tx, session, cause, resumable=False)
    for session in (live := [session for session in live if session.live]):
        _warn(tx, session, made)
    unknown = _write_off(tx)
    reminders.fire(tx, settings)
    failed = _fail_requests(tx)
    _start_from_now(tx)
    notes = {
        f"{counted(len(live), 'session')} will go on, warned to check before repeating anything.": len(live),
        f"{counted(unknown, 'job')} may have run since, and ended as unknown.": unknown,
        f"{counted(failed, 'request')} may have been handled since. Each sender is told to ask again.": failed,
        f"{counted(unsent, 'message')} will be sent, perhaps a second time.": unsent,
    }
    undone = "If you changed the operator's token or a key in the settings after the backup, change it again."
    return [*(note for note, count in notes.items() if count), undone]


def _warn(tx: Tx, session: Session, made: datetime) -> None:
    """Tell a live session of the restore, and close its queued calls, which would begin as jobs no journal knows."""
    calls, results = steps.last_calls(tx, owners.SESSION.of(tx, session))
    if len(calls) - len(results) > bool(session.awaited_job_id):
        sessions.close_calls(tx, session, _RESTORED, _UNKNOWN)
    text = (
        f"{_RESTORED} of {made:%Y-%m-%d %H:%M} UTC. You may have gone on since, and lost the record of it. Your "
        "workspace may hold later changes, or be new. Check before you repeat anything that has an effect."
    )
    # Not `inbox.put`: a parked session stays parked, and reads this with its next event.
    line = json_line(steer_event(steps.SERVICE, text))
    tx.add(InboxItem(space=session.space, session_id=session.id, kind="note", line=line, due_at=tx.now))


def _write_off(tx: Tx) -> int:
    """End as unknown the open jobs that no journal answers for: service jobs, and those that have no machine yet."""
    found = tx.scalars(select(Job).where(Job.state == "open", Job.by_service | Job.machine_id.is_(None))).all()
    for job in found:
        if job.by_service:
            jobs.end_service_job(tx, job, "unknown", _UNKNOWN, None)
        else:
            job.state, job.output = "unknown", _UNKNOWN
            jobs.ended(tx, job)
    return len(found)


def _fail_requests(tx: Tx) -> int:
    """Fail pending requests, which new sessions would repeat blindly. Reports stay: they only lead to messages."""
    pending = tx.scalars(select(Trigger).where(Trigger.state == "pending", Trigger.kind != "report")).all()
    for trigger in pending:
        end_without_model(tx, trigger, "I was restored from a backup, and may have done this already")
    return sum(trigger.addressed for trigger in pending)


def _start_from_now(tx: Tx) -> None:
    """Have channels and thinkers skip what came before now, as on their first start."""
    for listener in tx.scalars(select(Listener).where(Listener.source.in_(CHANNELS))):
        stale = CHANNELS[listener.source].reset_on_restore  # the store has lost those requests' keys
        listener.cursors = {name: value for name, value in listener.cursors.items() if not name.startswith(stale)}
    if tx.count(Thinker):
        stream.catch_up(tx)
        tx.execute(update(Thinker).values(cursor=stream.last_id(tx)))
