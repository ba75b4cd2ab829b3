"""How the last call to each model went, whichever process made it. It is kept among the heartbeats."""

from sqlalchemy import select

from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Heartbeat
from nightdesk.shared.model import outcomes

_MODEL = "model "


async def save(store: Store) -> None:
    """Store how this process's latest model calls went. Were each call to do so, all would wait for one row."""

    def write(tx: Tx, ages: dict[tuple[str, str], float]) -> None:
        for (model, outcome), age in ages.items():
            kind = f"{_MODEL}{outcome} {model}"
            row = tx.get(Heartbeat, kind) or tx.insert(Heartbeat(kind=kind, at=0))
            row.at = max(row.at, tx.now - age)

    if ages := outcomes.take():
        await store.write(write, ages)


def last_calls(tx: Tx) -> dict[str, tuple[str, float]]:
    """Return the outcome of the last call to each model, and when that was."""
    rows = tx.scalars(select(Heartbeat).where(Heartbeat.kind.startswith(_MODEL)).order_by(Heartbeat.at))
    return {model: (outcome, row.at) for row in rows for _, outcome, model in [row.kind.split(" ", 2)]}
