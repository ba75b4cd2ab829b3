"""The page of the audit log."""

from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, get_args
from urllib.parse import urlencode

from fastapi import HTTPException
from sqlalchemy import select

from nightdesk.router.web.api.grants.audit import Wanted
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import AuditEntry
from nightdesk.shared.domain.history.audit import Action

_ROWS = 50

# What follows the actor's name, and comes before the subject.
WORDS: dict[Action, str] = {
    "signed-in": "signed in",
    "signed-out": "signed out",
    "sign-in-refused": "refused to sign in",
    "private-space-opened": "opened",
    "approved": "approved",
    "denied": "denied",
    "approval-ended": "ended the standing approval",
    "released": "released",
    "changes-applied": "applied the changes of",
    "pull-requested": "asked for a pull request of",
    "session-stopped": "stopped",
    "schedule-cancelled": "cancelled the schedule",
    "memory-added": "added the memory",
    "memory-changed": "changed the memory",
    "memory-forgotten": "erased the memory",
    "thinker-started": "started the thinker",
    "thinker-stopped": "stopped the thinker",
    "halted": "halted all work",
    "resumed": "resumed all work",
    "budget-renewed": "renewed the budget of",
    "purged": "purged",
    "backed-up": "made a backup",
    "restored": "restored a backup",
    "reinstated": "turned on what a restore left off",
    "secret-set": "set the secret",
    "secret-removed": "removed the secret",
    "login-stored": "logged the service in for",
    "login-removed": "logged the service out of",
    "host-allowed": "allowed the host",
    "host-removed": "removed the host",
    "token-issued": "issued a token to",
    "peer-added": "issued a token to the peer",
    "peer-removed": "removed the peer",
    "person-revoked": "revoked",
    "person-admitted": "admitted",
    "role-changed": "changed the role of",
    "sign-on-ended": "ended the sign-on of",
    "access-ended": "ended the access of",
    "machine-joined": "let in the pool machine",
    "machine-invited": "made a pairing code for",
    "machine-paired": "paired the machine",
    "machine-revoked": "revoked the machine",
}


def load(tx: Tx, visit: Visit) -> Values:
    if not visit.service.caller.is_operator:
        raise HTTPException(403, "Only an operator may read the audit log")
    asked = {name: visit.asked.get(name, "").strip() for name in ("action", "actor", "from", "to")}
    filters: dict[str, Any] = {"action": asked["action"] if asked["action"] in WORDS else None, "actor": asked["actor"]}
    filters |= {"since": _midnight(asked["from"]), "until": _midnight(asked["to"], days_later=1)}
    filters = {name: value for name, value in filters.items() if value}
    entries, older = visit.newest(tx, AuditEntry, select(AuditEntry).where(*Wanted(**filters).conditions), _ROWS)
    export = {kind: f"/v1/audit/export?{urlencode(filters | {'format': kind})}" for kind in ("csv", "jsonl")}
    found = {"entries": entries, "older": older, "export": export}
    return found | {"asked": asked, "actions": get_args(Action), "words": WORDS}


def _midnight(day: str, days_later: int = 0) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return datetime.combine(date.fromisoformat(day) + timedelta(days_later), time(), UTC)
    return None
