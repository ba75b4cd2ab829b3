"""The page of the agent's memories and thoughts."""

from sqlalchemy import select

from nightdesk.router.web.dashboard.visit import ROWS, Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Memory, StreamStep


def load(tx: Tx, visit: Visit) -> Values:
    memories, older = visit.newest(tx, Memory, select(Memory).where(~Memory.forgotten))
    stream = tx.scalars(select(StreamStep).order_by(StreamStep.id.desc()).limit(ROWS)).all()
    return {"memories": memories, "older": older, "stream": stream}
