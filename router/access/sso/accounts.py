"""Ties an account at the provider to a person, and keeps what the provider last said of it."""

from typing import NamedTuple

from nightdesk.router.access import people, sign_in
from nightdesk.router.access.sso.claims import Someone
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Account, Person
from nightdesk.shared.domain.history import audit
from nightdesk.shared.settings.main import Settings

ASKS = 3  # how many times the provider is asked within `trust_seconds`
NO_ROLE = "no group or address lets them in"


class _Refusal(NamedTuple):
    cause: str  # for the audit log
    told: str


def sign_on(tx: Tx, someone: Someone, sealed: str | None, settings: Settings) -> str | UserError:
    """Return a new cookie, or why not. A refusal is returned, since it may have to end the access that they had."""
    issuer = settings.sso.issuer
    account = tx.first(Account, issuer=issuer, subject=someone.subject)
    name = name_of(someone, account, settings)
    if someone.role is None:
        if account:
            turn_away(tx, account, NO_ROLE)
        sign_in.refused(tx, "sso", name, cause=NO_ROLE)
        return UserError(_not_let_in(someone))
    if refusal := _refusal(tx, name, account, settings):
        sign_in.refused(tx, "sso", name, cause=refusal.cause)
        return UserError(refusal.told)
    account = account or tx.insert(Account(issuer=issuer, subject=someone.subject, person=name, good_until=0))
    if account.person != name:
        end(tx, account, f"they are now {name}")
        former = tx.get(Person, account.person)
        if former and former.account == account.id:
            former.account = former.token_hash = None
    person = tx.get(Person, name) or tx.insert(Person(name=name))
    if person.account not in (None, account.id):  # of an earlier provider
        people.end_sign_on(tx, tx.get_one(Account, person.account))
    person.account, person.turned_away, account.person = account.id, False, name
    account.sealed = sealed or account.sealed  # some providers give a refresh token only the first time
    confirm(tx, account, someone, tx.now, settings)
    return sign_in.with_account(tx, account)


def name_of(someone: Someone, account: Account | None, settings: Settings) -> str:
    """Return the name under `[people]`. Anyone else keeps their first name, even if their address changes."""
    kept = account.person if account and account.person not in settings.people else None
    return someone.listed_as or kept or someone.own_name


def confirm(tx: Tx, account: Account, someone: Someone, asked_at: float, settings: Settings) -> None:
    if account.role not in (None, someone.role):
        audit.record(tx, "role-changed", account.person, role=someone.role)
    account.role, account.good_until = someone.role, asked_at + settings.sso.trust_seconds
    account.check_at = asked_at + settings.sso.trust_seconds / ASKS if account.sealed else None


def end(tx: Tx, account: Account, cause: str) -> None:
    """End a sign-on for a cause that says nothing against the person, who is still heard in their channels."""
    if account.role:
        audit.record(tx, "sign-on-ended", account.person, cause=cause)
    people.end_sign_on(tx, account)


def turn_away(tx: Tx, account: Account, cause: str) -> None:
    """End all the access of the account's person, since the provider has said no."""
    if (person := tx.first(Person, name=account.person, account=account.id)) and not person.turned_away:
        audit.record(tx, "access-ended", person.name, cause=cause)
        people.turn_away(tx, person)
    people.end_sign_on(tx, account)


def _refusal(tx: Tx, name: str, account: Account | None, settings: Settings) -> _Refusal | None:
    if name == people.OPERATOR:
        told = f"[people] gives you the name {name}, which belongs to the operator's token"
        return _Refusal("the name is reserved", told)
    person, former = tx.get(Person, name), tx.get(Person, account.person) if account else None
    for each in filter(None, (person, former)):  # a new name is no way back in
        if each.revoked:
            told = f"Your access has been revoked. An operator can run `nightdesk person admit {each.name}`"
            return _Refusal("they are revoked", told)
        if each.suspended:
            told = (
                "Nightdesk was restored from a backup. Your access is off until an operator runs `nightdesk reinstate`"
            )
            return _Refusal("they are off since a restore", told)
    holder = tx.get(Account, person.account) if person and person.account else None
    if holder and holder is not account and holder.issuer == settings.sso.issuer:
        told = (
            f"Another account has signed on as {name}. If that was you, an operator can run "
            f"`nightdesk person admit {name}`"
        )
        return _Refusal("another account has the name", told)
    return None


def _not_let_in(someone: Someone) -> str:
    address = f"the verified address {someone.address}" if someone.address else "no verified address"
    groups = f"the groups {', '.join(someone.groups[:20])}" if someone.groups else "no group"
    return (
        "Your account has no access to Nightdesk. If it should, tell an operator that the provider gave "
        f"{address}, {groups}, and the subject {someone.subject}"
    )
