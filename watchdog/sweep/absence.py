"""Sessions whose machine is offline: their requesters are told, and if it is gone for good they fail."""

from sqlalchemy import func, select

from nightdesk.shared.base.text import steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Job, Machine, Session
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import inbox, jobs, sessions
from nightdesk.shared.settings.main import Daemon

PERSONAL_GONE_SECONDS = 14 * 86400  # a laptop may be shut for a holiday


def due(tx: Tx, settings: Daemon, uptime: float) -> list[tuple[Session, float, bool]]:
    """Return the sessions to act on, each with when its machine was last seen and whether it counts as gone.

    A machine can't be blamed for the time that the service itself was down, hence `uptime`.
    """
    if uptime < min(settings.offline_seconds, settings.gone_seconds):
        return []
    awaited = (Job.session_id == Session.id) & Job.machine_id.is_not_distinct_from(Session.machine_id)
    since = func.coalesce(func.max(Machine.online_until), func.min(Job.created_at))
    query = select(Session, since).join(Job, awaited).outerjoin(Machine, Machine.id == Session.machine_id)
    query = query.where(Job.state == "open", ~Job.by_service, Session.state.in_(LIVE))
    found = []
    for session, seen in tx.execute(query.group_by(Session.id).having(since < tx.now)):
        personal = session.machine and session.machine.owner
        gone = tx.now - seen >= (PERSONAL_GONE_SECONDS if personal else settings.gone_seconds)
        if gone or (tx.now - seen >= settings.offline_seconds and session.told_offline != seen):
            found.append((session, seen, gone))
    return found


def act(tx: Tx, settings: Daemon, uptime: float) -> None:
    for session, seen, gone in due(tx, settings, uptime):
        if gone:
            _give_up(tx, session)
            continue
        session.told_offline, title = seen, sessions.title(session)
        offline = session.machine and f"The machine {session.machine.id} is offline, so {title} waits until it is back."
        sessions.notify(tx, session, offline or f"No machine is online, so {title} waits for one.")


def _give_up(tx: Tx, session: Session) -> None:
    """Fail the session. Its jobs stay open as stops, which the machine carries out should it ever return."""
    machine = session.machine
    cause = machine and f"its machine, {machine.id}, is gone, so I can't tell how its last commands ended"
    sessions.fail(tx, session, cause or "no machine came online", resumable=False)
    jobs.stop_all(tx, session)
    if machine and machine.owner is None:  # if it is reopened, it starts afresh on another
        for job in jobs.running(tx, session):
            job.announce = False
        session.machine, session.workspace, session.applied = None, "none", None
        text = "Your machine was lost with your workspace, and how your last jobs ended is unknown. You start afresh."
        inbox.put(tx, session, "note", steer_event(steps.SERVICE, text))
