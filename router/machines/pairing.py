"""Pairs personal machines: a one-time code admits one, and its own token serves after. Only hashes are stored."""

import secrets

from nightdesk.router.access.tokens import digest
from nightdesk.router.machines.registry import REVOKED, RefusalError
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Machine, Session
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import jobs, sessions

NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
CODE_SECONDS = 15 * 60
_SHORTEST_TOKEN = 32
_SUSPENDED = "the service was restored from a backup, and this machine is off until `nightdesk reinstate` is run there"


def invite(tx: Tx, name: str, owner: str) -> str:
    """Return a new pairing code. The name may be one that was never paired, or a revoked one of the same owner."""
    machine = tx.get(Machine, name) or Machine(id=name, owner=owner)
    if machine.token_hash and not machine.revoked:
        raise UserError(f"{name} is paired already. Choose another name, or revoke it first")
    if machine.owner != owner and (machine.journal or (machine.code_hash and machine.code_until > tx.now)):
        raise UserError(f"The name {name} belongs to another machine. Choose a new one")
    code = "-".join(secrets.token_hex(2) for _ in range(6))
    machine.owner, machine.code_hash, machine.code_until = owner, digest(code), tx.now + CODE_SECONDS
    machine.suspended = False
    audit.record(tx, "machine-invited", name, owner=owner)
    tx.add(machine)
    return code


def identify(tx: Tx, token: str, code: str | None) -> str:
    """Return the name of the personal machine that has this token, or that this code now gives it to."""
    known = tx.first(Machine, token_hash=digest(token))
    invited = tx.first(Machine, code_hash=digest(code)) if code else None
    if (machine := known if known and not known.revoked else invited) and machine.suspended:
        raise RefusalError(_SUSPENDED, retry=True)
    if known and not known.revoked:
        if invited:
            raise RefusalError(f"this daemon is paired as {known.id} already; give a second one its own --data")
        return known.id
    if invited and invited.code_until > tx.now and len(token) >= _SHORTEST_TOKEN:
        if known:
            known.token_hash = None
            tx.flush()
        invited.token_hash, invited.code_hash, invited.revoked = digest(token), None, False
        audit.record(tx, "machine-paired", invited.id, by=invited.owner)
        return invited.id
    if known:
        raise RefusalError(REVOKED, revoked=True)
    if code:
        raise RefusalError("the code is wrong, used, revoked or expired; get a new one from `nightdesk machine add`")
    raise RefusalError("the token is wrong; pair with --code, or set NIGHTDESK_DAEMON__POOL_TOKEN alike on both sides")


def revoke(tx: Tx, machine: Machine) -> None:
    """Revoke the machine and fail its sessions. Its token's hash is kept, so that it can be told why it is refused."""
    audit.record(tx, "machine-revoked", machine.id, owner=machine.owner)
    machine.revoked, machine.code_hash, machine.online_until = True, None, min(machine.online_until, tx.now)
    for session in tx.rows(Session, machine_id=machine.id, state=LIVE):
        sessions.fail(tx, session, f"its machine, {machine.id}, was revoked", resumable=False)
    jobs.end_as_unknown(tx, machine.id, "The machine was revoked")
    tx.topics.add(jobs.machine_topic(machine.id))
