"""Signing a browser in. Its cookie is a random secret, and never the token itself."""

import hmac
import secrets
from dataclasses import dataclass
from typing import Literal

from fastapi.requests import HTTPConnection
from sqlalchemy import delete

from nightdesk.router.access import people
from nightdesk.router.access.people import Caller
from nightdesk.router.access.tokens import digest
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import SignIn

SECONDS = {"link": 3600, "cookie": 30 * 86400}
CSRF_HEADER = "X-CSRF-Token"


@dataclass(frozen=True)
class Visitor:
    caller: Caller
    person: str  # with the operator's token, the user who asked for the link
    csrf: str


def cookie_name(connection: HTTPConnection) -> str:
    """Return the cookie's name. It includes the port, since browsers share cookies between a host's ports."""
    return f"nightdesk-{connection.url.port or 0}"


def issue(tx: Tx, kind: Literal["link", "cookie"], token_hash: str, person: str) -> str:
    tx.execute(delete(SignIn).where(SignIn.expires_at < tx.now))
    secret, expires_at = secrets.token_urlsafe(32), tx.now + SECONDS[kind]
    tx.add(SignIn(secret_hash=digest(secret), kind=kind, token_hash=token_hash, person=person, expires_at=expires_at))
    return secret


def with_token(tx: Tx, token: str, operator_token: str) -> str | None:
    """Return a new cookie if the token is good, and otherwise None."""
    caller = _caller(tx, digest(token), operator_token)
    return issue(tx, "cookie", digest(token), caller.name) if caller else None


def with_link(tx: Tx, code: str) -> str | None:
    if not (link := _find(tx, code, "link")):
        return None
    tx.delete(link)
    return issue(tx, "cookie", link.token_hash, link.person)


def identify(tx: Tx, cookie: str, operator_token: str) -> Visitor | None:
    if not (found := _find(tx, cookie, "cookie")) or not (caller := _caller(tx, found.token_hash, operator_token)):
        return None
    return Visitor(caller, found.person, hmac.new(cookie.encode(), b"csrf", "sha256").hexdigest())


def end(tx: Tx, cookie: str) -> None:
    tx.execute(delete(SignIn).where(SignIn.secret_hash == digest(cookie)))


def _find(tx: Tx, secret: str, kind: str) -> SignIn | None:
    found = tx.get(SignIn, digest(secret))
    return found if found and found.kind == kind and found.expires_at > tx.now and not found.suspended else None


def _caller(tx: Tx, token_hash: str, operator_token: str) -> Caller | None:
    return Caller() if secrets.compare_digest(token_hash, digest(operator_token)) else people.identify(tx, token_hash)
