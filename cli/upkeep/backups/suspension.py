"""What a restore leaves off. A backup can't know what was revoked, removed or denied after it was made."""

from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import or_, select

from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import (
    LIVE,
    Approval,
    Grant,
    Host,
    Login,
    Machine,
    Peer,
    Person,
    Secret,
    Session,
    SignIn,
)


@dataclass(frozen=True)
class Entry:
    id: str  # as `reinstate --except` takes it
    about: str
    row: Grant


def suspend(tx: Tx) -> None:
    for entry in list(_in_force(tx)):
        entry.row.suspended = True


def listed(tx: Tx) -> list[Entry]:
    """Return the suspended grants. One that was revoked or ran out since the restore is left out, and so stays off."""
    return [entry for entry in _in_force(tx) if entry.row.suspended]


def lines(entries: list[Entry]) -> list[str]:
    width = max(len(entry.id) for entry in entries)
    return list(dict.fromkeys(f"  {entry.id:<{width}}  {entry.about}" for entry in entries))


def _in_force(tx: Tx) -> Iterator[Entry]:
    """Yield each grant that is in force. A pool machine has none: it is let in by the token in the settings."""
    for person in tx.scalars(select(Person).where(~Person.revoked).order_by(Person.name)):
        spaces = f", also for {', '.join(person.spaces)}" if person.spaces else ""
        yield Entry(f"token:{person.name}", f"their {'token' if person.token_hash else 'sign-on'}{spaces}", person)
    for peer in tx.rows(Peer):
        yield Entry(f"peer:{peer.name}", "its token", peer)
    for sign_in in tx.scalars(select(SignIn).where(SignIn.expires_at > tx.now).order_by(SignIn.person)):
        yield Entry(f"sign-in:{sign_in.person}", "their browsers and links to the dashboard", sign_in)
    for machine in tx.rows(Machine):
        if machine.token_hash and not machine.revoked:
            yield Entry(f"machine:{machine.id}", f"a machine of {machine.owner}", machine)
        elif machine.code_hash and machine.code_until > tx.now:
            yield Entry(f"machine:{machine.id}", f"a code that pairs a machine of {machine.owner}", machine)
    for secret in tx.rows(Secret, retired=False):
        yield Entry(f"secret:{secret.name}", f"a secret for {', '.join(secret.spaces)}", secret)
    for login in tx.rows(Login):
        yield Entry(f"login:{login.name}", f"the OAuth login for {login.target}", login)
    for host in tx.rows(Host):
        work = Session.ref_of(host.session_id) if host.session_id else host.project or "all work"
        yield Entry(host.ref, f"the host {host.pattern}, for {work} in {host.space}", host)
    yield from _approvals(tx)


def _approvals(tx: Tx) -> Iterator[Entry]:
    """Yield the approvals that may yet be granted, and those for a tool that may yet be used."""
    open_to_grant = (Approval.state == "pending") & (Approval.expires_at > tx.now)
    usable = Approval.always | Approval.session_id.in_(select(Session.id).where(Session.state.in_(LIVE)))
    granted = (Approval.state == "approved") & (Approval.kind == "tool") & usable
    for approval in tx.scalars(select(Approval).where(or_(open_to_grant, granted)).order_by(Approval.id)):
        kind = "a request" if approval.state == "pending" else "a standing approval" if approval.always else "leave"
        yield Entry(approval.ref, f"{kind} in {approval.space} to {headline(approval.summary, 200)}", approval)
