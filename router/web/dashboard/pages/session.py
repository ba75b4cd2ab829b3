"""The page that shows one session with its steps."""

from collections.abc import Iterator

from sqlalchemy import Select, select

from nightdesk.router.web.dashboard.pages import story
from nightdesk.router.web.dashboard.pages.story import Entry
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.router.web.deps import found
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Connection, File, Message, Pull, Session, Step, Tally, Thread, Trigger
from nightdesk.shared.domain.work import forks, inbox
from nightdesk.shared.domain.work.messages import API

_STEPS = 60
_WITH_FILES = 200  # of its latest triggers are looked at


def load(tx: Tx, visit: Visit) -> Values:
    session = found(tx, Session, visit.asked["id"])
    own = select(Step).where(Step.owner_id == session.ref)
    steps, older = visit.newest(tx, Step, own, _STEPS)
    later = tx.find(Step, visit.asked.get("before", ""))
    entries = story.tell(tx, session, steps[::-1], is_latest=not later)
    entries += _unread(tx, session, steps[-1].created_at if older else 0, later.created_at if later else tx.now + 1)
    given = select(Trigger).where(Trigger.session_id == session.id, Trigger.kind != "report")
    # A note has no position, which an index knows, so a long session's other steps are not read.
    verdicts = tx.rows(Step, owner_id=session.ref, position=None, source="watchdog", newest=True, limit=5)
    return {
        "session": session,
        "entries": sorted(entries, key=lambda entry: entry.at),
        "older": older,
        "is_latest": not later,
        "raw": f"/v1/sessions/{session.ref}/steps" + (f"?after={Step.ref_of(steps[-1].id - 1)}" if older else ""),
        "files": _files(tx, session),
        "triggers": tx.scalars(given.order_by(Trigger.id).limit(10)).all(),
        "approvals": tx.scalars(select(Approval).filter_by(session_id=session.id, state="pending")).all(),
        "pulls": tx.scalars(select(Pull).where(Pull.session_id == session.id, Pull.url.is_not(None))).all(),
        "connections": tx.rows(Connection, session_id=session.id),
        "verdicts": verdicts,
        "children": {each: forks.children(tx, each) for each in forks.family(tx, session.root)},
        "cost": tx.get(Tally, ("", f"session:{session.root.id}")),
    }


def follow_ups(session: Session) -> Select[Trigger]:
    """Return a query for what people have written on the session's pages, newest first."""
    thread = Thread.named(f"session {session.root.ref}").where(Thread.space == session.space, Thread.source == API)
    said = Trigger.thread_id.in_(thread), Trigger.role == "member", Trigger.withheld.is_(None)
    return select(Trigger).where(*said).order_by(Trigger.id.desc())


def _unread(tx: Tx, session: Session, since: float, until: float) -> Iterator[Entry]:
    """Yield the follow-ups of this period that no step holds, as the session has not read them, and their answers."""
    waiting = {item.trigger_id for item in inbox.unread(tx, session.root)}
    then = follow_ups(session).where(Trigger.created_at >= since, Trigger.created_at < until)
    for trigger in tx.scalars(then.limit(_STEPS)).all()[::-1]:
        is_taken = trigger.session is session.root and trigger.state in ("forwarded", "dispatched")
        if is_taken and trigger.id not in waiting:
            continue
        yield Entry(trigger.ref, "said", trigger.sender, trigger.text, unread=trigger, at=trigger.created_at)
        after = select(Message).where(Message.thread_id == trigger.thread_id, Message.created_at >= trigger.created_at)
        for message in tx.scalars(after.order_by(Message.id).limit(_STEPS)):
            if trigger.id in message.triggers[-1:]:
                yield Entry(message.ref, "said", "Nightdesk", message.text, at=message.created_at)


def _files(tx: Tx, session: Session) -> list[File]:
    """Return the files that the session was sent or has reported, newest first."""
    lists = select(Trigger.files).filter_by(session_id=session.id, withheld=None).order_by(Trigger.id.desc())
    return tx.rows(
        File, id=[*{number for each in tx.scalars(lists.limit(_WITH_FILES)) for number in each}], newest=True
    )
