"""When a kind of process was last seen at work, whichever process that was."""

from typing import Literal

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Heartbeat

Kind = Literal["worker", "watchdog"]


def beat(tx: Tx, kind: Kind) -> None:
    (tx.get(Heartbeat, kind) or tx.insert(Heartbeat(kind=kind, at=tx.now))).at = tx.now


def last(tx: Tx, kind: Kind) -> float:
    return heartbeat.at if (heartbeat := tx.get(Heartbeat, kind)) else 0
