"""People, and the tokens by which the API knows them."""

import secrets
from dataclasses import dataclass

from sqlalchemy import delete

from nightdesk.router.access.tokens import digest
from nightdesk.shared.base import spaces as space_names
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Account, Machine, Person, Schedule, SignIn
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import approvals, jobs, messages

OPERATOR = "operator"


@dataclass(frozen=True)
class Caller:
    name: str = OPERATOR
    audience: Audience | None = None  # None for an operator, who sees every space

    @property
    def is_operator(self) -> bool:
        return self.audience is None


def issue(tx: Tx, name: str, spaces: list[str] | None) -> str:
    """Return a new token, which replaces any that the person had. With no `spaces`, they keep the ones they have."""
    person, token = tx.get(Person, name) or Person(name=name), f"nd_{secrets.token_urlsafe(32)}"
    if person.account and not role_of(tx, person):
        raise UserError(
            f"{name} signs on, and has no access now, so a token would not work. "
            f"Have them sign on again, or first run `nightdesk person admit {name}`"
        )
    person.token_hash, person.suspended, person.revoked, person.turned_away = digest(token), False, False, False
    if spaces is not None:
        person.spaces = spaces
    audit.record(tx, "token-issued", name, spaces=person.spaces)
    tx.add(person)
    return token


def revoke(tx: Tx, person: Person) -> None:
    audit.record(tx, "person-revoked", person.name)
    _shut_out(tx, person)
    person.token_hash, person.revoked = None, True
    approvals.cancel(tx, approver=person.name)
    if person.account:
        end_sign_on(tx, tx.get_one(Account, person.account))


def turn_away(tx: Tx, person: Person) -> None:
    """End the access of one whom the provider refuses. That may be only an expired token, so nothing is destroyed."""
    _shut_out(tx, person)
    person.turned_away = True


def _shut_out(tx: Tx, person: Person) -> None:
    """Tell their machines' connections, and whoever else counts on their schedules."""
    if person.is_shut_out:
        return
    tx.topics.update(jobs.machine_topic(machine.id) for machine in tx.rows(Machine, owner=person.name))
    with tx.everywhere():
        for schedule in tx.rows(Schedule, person=person.name):
            is_shared = space_names.person_of(schedule.space) != person.name
            if schedule.next_at and is_shared and not space_names.is_public(schedule.space):
                text = (
                    f"The schedule {schedule.ref} is paused, as {person.name}'s access has ended. "
                    f"To take it over, ask me for the same, and /cancel {schedule.ref}."
                )
                messages.say(tx, schedule.thread, text)


def is_shut_out(tx: Tx, name: str) -> bool:
    return bool((person := tx.get(Person, name)) and person.is_shut_out)


def admit(tx: Tx, person: Person) -> None:
    """Give back their access, and forget which account signed on as the person, so that a new one can.

    A token that held only while that account had access goes too, or it would now hold for good.
    """
    audit.record(tx, "person-admitted", person.name)
    if person.account:
        end_sign_on(tx, account := tx.get_one(Account, person.account))
        tx.delete(account)
        person.token_hash = None
    person.revoked, person.turned_away, person.account = False, False, None


def end_sign_on(tx: Tx, account: Account) -> None:
    """Sign the account's browsers out, and stop asking the provider about it."""
    account.role = account.sealed = account.check_at = None
    tx.execute(delete(SignIn).where(SignIn.account == account.id))


def role_of(tx: Tx, person: Person) -> str | None:
    """Return the role that the provider of single sign-on has confirmed lately enough, or None."""
    account = tx.get(Account, person.account) if person.account else None
    return account.role if account and account.person == person.name and account.good_until > tx.now else None


def identify(tx: Tx, token_hash: str) -> Caller | None:
    """Return whose token this is. It is always a member's, and if they sign on, it holds only while that does."""
    person = tx.first(Person, token_hash=token_hash, suspended=False)
    return _member(person) if person and (not person.account or role_of(tx, person)) else None


def identify_signed_on(tx: Tx, name: str, account: int) -> Caller | None:
    person = tx.first(Person, name=name, account=account, suspended=False)
    if not person or not (role := role_of(tx, person)):
        return None
    return Caller(name) if role == "operator" else _member(person)


def _member(person: Person) -> Caller:
    return Caller(person.name, Audience.of_person(person.name, person.spaces))
