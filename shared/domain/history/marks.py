"""What a session does between its steps, which the steps' own times can't tell: for one, which wait a gap was.

Marks gather on the session's owner, whose row each turn writes anyway, and the next step takes them along. So they
cost no statement. `[time, kind]` says what it does from then on. `[time, kind, end]` is a hold-up from outside, which
is marked once it is over, and may reach back past earlier steps.
"""

from itertools import pairwise
from typing import Any, Literal

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session

Doing = Literal["model", "command", "queue", "answer", "review", "forks", "budget", "retry", "idle"]
HoldUp = Literal["approval", "machine", "owner", "halt"]

MOST = 40  # between two steps, as in a long outage. Past that, the briefest is forgotten


def begin(tx: Tx, owner: Owner, kind: Doing) -> None:
    if kind != next((mark[1] for mark in reversed(owner.marks or []) if len(mark) == 2), None):
        _add(owner, [tx.now, kind])


def held_up(tx: Tx, session_id: int, kind: HoldUp, since: float) -> None:
    """Mark a hold-up that ends now."""
    if since < tx.now and (owner := tx.get(Owner, Session.ref_of(session_id))):
        _add(owner, [since, kind, tx.now])


def _add(owner: Owner, mark: list[Any]) -> None:
    marks = [*(owner.marks or []), mark]
    if len(marks) > MOST:
        begun = [at for at, each in enumerate(marks) if len(each) == 2]
        lengths = {at: marks[after][0] - marks[at][0] for at, after in pairwise(begun)}
        lengths |= {at: each[2] - each[0] for at, each in enumerate(marks) if len(each) == 3}
        del marks[min(lengths, key=lengths.__getitem__)]
    owner.marks = marks
