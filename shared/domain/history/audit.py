"""The audit log: who did what. An entry is written in its act's transaction, and holds no secret and nobody's words."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import AuditEntry

SERVICE = "service"

Action = Literal[
    "signed-in",
    "signed-out",
    "sign-in-refused",
    "private-space-opened",
    "approved",
    "denied",
    "approval-ended",
    "released",
    "changes-applied",
    "pull-requested",
    "session-stopped",
    "schedule-cancelled",
    "memory-added",
    "memory-changed",
    "memory-forgotten",
    "thinker-started",
    "thinker-stopped",
    "halted",
    "resumed",
    "budget-renewed",
    "purged",
    "backed-up",
    "restored",
    "reinstated",
    "secret-set",
    "secret-removed",
    "login-stored",
    "login-removed",
    "host-allowed",
    "host-removed",
    "token-issued",
    "person-revoked",
    "person-admitted",
    "peer-added",
    "peer-removed",
    "role-changed",
    "sign-on-ended",
    "access-ended",
    "machine-joined",
    "machine-invited",
    "machine-paired",
    "machine-revoked",
]


@dataclass(frozen=True)
class Origin:
    """Where the present work came in: a request, a channel or a command."""

    via: str = SERVICE
    name: str | None = None  # who proved to be there. In a channel, each message has a sender of its own
    speaks_as: str | None = None  # in a browser with the operator's token, the user who asked for the link


_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


def origin() -> Origin:
    return _origin.get() or Origin()


@contextmanager
def coming_from(source: Origin) -> Iterator[None]:
    """Name the origin for each entry that is recorded in this block, also by the writes that it starts."""
    before = _origin.set(source)
    try:
        yield
    finally:
        _origin.reset(before)


def record(
    tx: Tx,
    action: Action,
    subject: str | None = None,
    *,
    by: str | None = None,
    space: str | None = None,
    **detail: object,
) -> None:
    """Record an act, such as `record(tx, "secret-removed", name)`. Give only ids, names and numbers.

    The actor is the request's caller. `by` is the person in whose name it is done, and the actor if there is no caller.
    """
    source = origin()
    actor, named = source.name or by or SERVICE, by or source.speaks_as
    entry = AuditEntry(created_at=tx.now, actor=actor, via=source.via, action=action, subject=subject, space=space)
    entry.acting_as = None if named == actor else named
    entry.detail = {key: value for key, value in detail.items() if value not in (None, [])}
    tx.insert(entry)
