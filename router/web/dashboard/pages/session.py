"""The page that shows one session with its steps."""

from sqlalchemy import select

from nightdesk.router.web.dashboard.pages.steps import pieces
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.router.web.deps import found
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Connection, Job, Pull, Session, Step, Tally, Trigger
from nightdesk.shared.domain.work import forks

_STEPS = 60


def load(tx: Tx, visit: Visit) -> Values:
    session = found(tx, Session, visit.asked["id"])
    own = select(Step).where(Step.owner_id == session.ref)
    steps, older = visit.newest(tx, Step, own, _STEPS)
    open_jobs = tx.scalars(select(Job).filter_by(session_id=session.id, state="open").order_by(Job.id))
    given = select(Trigger).where(Trigger.session_id == session.id, Trigger.kind != "report")
    verdicts = own.where(Step.type == "note", Step.source == "watchdog").order_by(Step.id.desc()).limit(5)
    return {
        "session": session,
        "steps": [(step, pieces(step)) for step in reversed(steps)],
        "older": older,
        "commands": [job for job in open_jobs if job.operation.type == "command"],
        "triggers": tx.scalars(given.order_by(Trigger.id).limit(10)).all(),
        "approvals": tx.scalars(select(Approval).filter_by(session_id=session.id, state="pending")).all(),
        "pulls": tx.scalars(select(Pull).where(Pull.session_id == session.id, Pull.url.is_not(None))).all(),
        "connections": tx.rows(Connection, session_id=session.id),
        "verdicts": tx.scalars(verdicts).all(),
        "children": {each: forks.children(tx, each) for each in forks.family(tx, session.root)},
        "cost": tx.get(Tally, ("", f"session:{session.root.id}")),
    }
