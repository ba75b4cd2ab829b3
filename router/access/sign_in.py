"""Signing a browser in. Its cookie is a random secret, and never the token itself."""

import hmac
import secrets
from dataclasses import dataclass
from typing import Literal

from fastapi.requests import HTTPConnection
from sqlalchemy import delete, select

from nightdesk.router.access import people
from nightdesk.router.access.people import Caller
from nightdesk.router.access.tokens import digest
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Account, AuditEntry, Person, SignIn
from nightdesk.shared.domain.history import audit

SECONDS = {"link": 3600, "cookie": 30 * 86400}
CSRF_HEADER = "X-CSRF-Token"
REFUSALS_AN_HOUR = 20  # that are recorded for each means, since strangers could fill a log that nobody can trim


@dataclass(frozen=True)
class Visitor:
    caller: Caller
    person: str  # with the operator's token, the user who asked for the link
    csrf: str


def cookie_name(connection: HTTPConnection) -> str:
    """Return the cookie's name. It includes the port, since browsers share cookies between a host's ports."""
    return f"nightdesk-{connection.url.port or 0}"


def issue(tx: Tx, kind: Literal["link", "cookie"], token_hash: str, person: str, account: int | None = None) -> str:
    tx.execute(delete(SignIn).where(SignIn.expires_at < tx.now))
    secret, expires_at = secrets.token_urlsafe(32), tx.now + SECONDS[kind]
    behind = {"token_hash": token_hash, "account": account}
    tx.add(SignIn(secret_hash=digest(secret), kind=kind, person=person, expires_at=expires_at, **behind))
    return secret


def with_token(tx: Tx, token: str, operator_token: str) -> str | None:
    """Return a new cookie if the token is good, and otherwise None."""
    if not (caller := _caller(tx, digest(token), operator_token)):
        refused(tx, "token", _holder(tx, digest(token)))
        return None
    _record(tx, caller.name, caller.name, means="token")
    return issue(tx, "cookie", digest(token), caller.name)


def with_link(tx: Tx, code: str, operator_token: str) -> str | None:
    if not (link := _find(tx, code, "link")) or not (caller := _caller(tx, link.token_hash, operator_token)):
        refused(tx, "link", link.person if link else None)
        return None
    tx.delete(link)
    _record(tx, caller.name, link.person, means="link")
    return issue(tx, "cookie", link.token_hash, link.person)


def with_account(tx: Tx, account: Account) -> str:
    _record(tx, account.person, account.person, means="sso", role=account.role)
    return issue(tx, "cookie", "", account.person, account.id)


def refused(tx: Tx, means: str, person: str | None, cause: str | None = None) -> None:
    lately = select(AuditEntry.detail).where(
        AuditEntry.action == "sign-in-refused", AuditEntry.created_at > tx.now - 3600
    )
    room = REFUSALS_AN_HOUR - sum(detail["means"] == means for detail in tx.scalars(lately))
    if room > 0:
        with audit.coming_from(audit.Origin("dashboard")):
            audit.record(tx, "sign-in-refused", person, means=means, cause=cause, at_limit=room == 1 or None)


def identify(tx: Tx, cookie: str, operator_token: str) -> Visitor | None:
    if not (found := _find(tx, cookie, "cookie")):
        return None
    if found.account:
        caller = people.identify_signed_on(tx, found.person, found.account)
    else:
        caller = _caller(tx, found.token_hash, operator_token)
    return Visitor(caller, found.person, hmac.new(cookie.encode(), b"csrf", "sha256").hexdigest()) if caller else None


def end(tx: Tx, cookie: str) -> None:
    if found := tx.get(SignIn, digest(cookie)):
        audit.record(tx, "signed-out", found.person)
        tx.delete(found)


def _record(tx: Tx, actor: str, person: str, *, means: str, role: str | None = None) -> None:
    with audit.coming_from(audit.Origin("dashboard", actor, person)):
        audit.record(tx, "signed-in", person, means=means, role=role)


def _holder(tx: Tx, token_hash: str) -> str | None:
    return person.name if (person := tx.first(Person, token_hash=token_hash)) else None


def _find(tx: Tx, secret: str, kind: str) -> SignIn | None:
    found = tx.get(SignIn, digest(secret))
    return found if found and found.kind == kind and found.expires_at > tx.now and not found.suspended else None


def _caller(tx: Tx, token_hash: str, operator_token: str) -> Caller | None:
    return Caller() if secrets.compare_digest(token_hash, digest(operator_token)) else people.identify(tx, token_hash)
