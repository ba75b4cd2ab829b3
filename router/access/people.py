"""People, and the tokens by which the API knows them."""

import secrets
from dataclasses import dataclass

from nightdesk.router.access.tokens import digest
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Person
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import approvals

OPERATOR = "operator"


@dataclass(frozen=True)
class Caller:
    name: str = OPERATOR
    audience: Audience | None = None  # None for the operator, who sees every space

    @property
    def is_operator(self) -> bool:
        return self.audience is None


def issue(tx: Tx, name: str, spaces: list[str] | None) -> str:
    """Return a new token, which replaces any that the person had. With no `spaces`, they keep the ones they have."""
    person, token = tx.get(Person, name) or Person(name=name), f"nd_{secrets.token_urlsafe(32)}"
    person.token_hash, person.suspended, person.revoked = digest(token), False, False
    if spaces is not None:
        person.spaces = spaces
    audit.record(tx, "token-issued", name, spaces=person.spaces)
    tx.add(person)
    return token


def revoke(tx: Tx, person: Person) -> None:
    audit.record(tx, "person-revoked", person.name)
    person.token_hash, person.revoked = None, True
    approvals.cancel(tx, approver=person.name)


def identify(tx: Tx, token_hash: str) -> Caller | None:
    person = tx.first(Person, token_hash=token_hash, suspended=False)
    return Caller(person.name, Audience.of_person(person.name, person.spaces)) if person else None
