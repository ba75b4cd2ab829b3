"""Records how a session's time is spent, which its steps can't tell: a gap between two may be any kind of wait.

Marks gather on the session's owner, whose row each turn writes anyway, so they cost no round trip. Every `MOST` of them
move to a `Stretch`. `[time, kind]` says what the session does from then on. `[time, kind, end]` is a hold-up from
outside, which is marked once it is over, and may reach back past earlier marks.
"""

from typing import Any, Literal, get_args

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session, Stretch

Work = Literal["model", "command", "tool", "agent"]  # a tool is a job that the service runs, such as an MCP call
Wait = Literal["queue", "answer", "approval", "review", "forks", "budget", "retry", "recovery", "idle"]
Ending = Literal["done", "failed", "stopped"]
Doing = Work | Wait | Ending | Literal["unknown"]
HoldUp = Literal["command_approval", "tool_approval", "machine", "owner", "halt"]

# The kinds of approval for which a job waits while it is open.
APPROVALS: dict[str, HoldUp] = {
    "job": "command_approval",
    "host": "command_approval",
    "tool": "tool_approval",
    "post": "tool_approval",
}
ENDINGS: tuple[str, ...] = get_args(Ending)
MOST = 32
_AT_ONCE = 1000  # owners that are read in one statement


def doing(owner: Owner) -> Doing:
    return next((mark[1] for mark in reversed(owner.marks or []) if len(mark) == 2), "unknown")


def begin(tx: Tx, owner: Owner, kind: Doing, since: float | None = None) -> None:
    """Mark what a session does from now on, or has done `since`. Other owners have no marks.

    Another agent works on while our turn to look at its task is queued or interrupted.
    """
    is_marked = owner.queue == "worker" or (owner.queue == "agent" and kind not in ("queue", "recovery"))
    if is_marked and kind != doing(owner):
        latest = max((mark[0] for mark in owner.marks or []), default=tx.now)
        _add(tx, owner, [tx.now if since is None else max(since, latest), kind])


def held_up(tx: Tx, owner: Owner, kind: HoldUp, since: float) -> None:
    """Mark a hold-up that ends now."""
    if owner.queue == "worker" and since < tx.now:
        _add(tx, owner, [since, kind, tx.now])


def all_held_up(tx: Tx, kind: HoldUp, since: dict[int, float]) -> None:
    """Mark a hold-up that ends now for each of these sessions, by id."""
    names = {Session.ref_of(number): moment for number, moment in since.items()}
    for at in range(0, len(names), _AT_ONCE):
        for owner in tx.rows(Owner, id=list(names)[at : at + _AT_ONCE]):
            held_up(tx, owner, kind, names[owner.id])


def _add(tx: Tx, owner: Owner, mark: list[Any]) -> None:
    owner.marks = marks = [*(owner.marks or []), mark]
    is_later = tx.now > marks[0][0]  # so that no two stretches end at one moment
    if len(marks) >= MOST and is_later and doing(owner) not in ENDINGS:
        stretch = Stretch(session_id=Session.number_of(owner.id), space=owner.space, marks=marks)
        stretch.began_at, stretch.ended_at = min(each[0] for each in marks), tx.now
        owner.marks = [[tx.now, doing(owner)]]
        tx.insert(stretch)
