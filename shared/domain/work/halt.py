"""The panic button: no model call and no command, anywhere, until someone resumes."""

from sqlalchemy import select

from nightdesk.shared.base.text import steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Halt, Job, Owner, Session, Trigger
from nightdesk.shared.domain.history import audit, steps
from nightdesk.shared.domain.work import inbox, jobs, messages
from nightdesk.shared.turns import marks, owners
from nightdesk.shared.turns.halt_state import TOPIC, current

_WHY = "All work was halted for a time, which ended your jobs and background processes. Check before you repeat any."


def halt(tx: Tx, by: str) -> None:
    """Halt all work. Running turns lose their leases, so replies on their way change nothing. A repeat does nothing."""
    if current(tx):
        return
    audit.record(tx, "halted", by=by)
    tx.add(Halt(id=1, by=by, since=tx.now))
    tx.topics.add(TOPIC)
    with tx.everywhere():
        for owner in tx.scalars(select(Owner).where(Owner.lease_until.is_not(None), ~owners.RUNS_WHILE_HALTED)).all():
            owners.park(tx, owner, tx.now)
        for session in tx.rows(Session, state=LIVE):
            busy = tx.count(Job, Job.session_id == session.id, Job.state == "open")
            jobs.stop_all(tx, session)
            jobs.release(tx, session)
            if session.state == "running":
                session.state = "queued"
            if busy:
                inbox.put(tx, session, "note", steer_event(steps.SERVICE, _WHY))


def resume(tx: Tx) -> None:
    if halted := current(tx):
        audit.record(tx, "resumed")
        tx.delete(halted)
        tx.topics.add(TOPIC)
        for owner in tx.scalars(select(Owner).where(Owner.due_at <= tx.now)).all():
            owners.enqueue(tx, owner)
            marks.held_up(tx, owner, "halt", halted.since)


def tell(tx: Tx, trigger: Trigger) -> None:
    """Tell the sender of a request that work is halted, once for each person and space."""
    if trigger.addressed and (halted := current(tx)):
        text = "I've been halted. Your request is kept, and I'll take it up when I'm resumed."
        messages.say_once(tx, trigger.thread, text, key=f"halt:{halted.since}:{trigger.space}:{trigger.sender}")
