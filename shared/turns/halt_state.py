"""Whether all work is halted."""

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Halt

TOPIC = "halt"


def current(tx: Tx) -> Halt | None:
    return tx.get(Halt, 1)
