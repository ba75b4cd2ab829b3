"""Which machines a session may use, and which it gets."""

from collections import Counter

from sqlalchemy import func, select

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Machine, Session


def pool(tx: Tx) -> list[Machine]:
    return tx.rows(Machine, owner=None, revoked=False)


def personal(tx: Tx, space: str) -> list[Machine]:
    """Return the machines of the person whose own space this is."""
    if (person := spaces.person_of(space)) is None:
        return []
    return [machine for machine in tx.rows(Machine, owner=person, revoked=False) if machine.journal is not None]


def may_use(machine: Machine, space: str, requester: str) -> bool:
    """Return whether the machine may take this work. A personal one serves only its owner, in their own space."""
    theirs = machine.owner == requester == spaces.person_of(space) and machine.journal is not None
    return not machine.revoked and (machine.owner is None or theirs)


def least_loaded(tx: Tx) -> Machine | None:
    """Return the online pool machine with the fewest sessions, preferring one with a sandbox.

    If none is online, return None; the next to connect takes the work.
    """
    machines = [machine for machine in pool(tx) if machine.online(tx.now)]
    if len(machines) > 1:
        load = tx.once(_live_sessions)
        machines.sort(key=lambda machine: (machine.sandbox is None, load[machine.id]))
        load[machines[0].id] += 1  # for the next that this transaction places
    return machines[0] if machines else None


def _live_sessions(tx: Tx) -> Counter[str | None]:
    query = select(Session.machine_id, func.count()).where(Session.state.in_(LIVE)).group_by(Session.machine_id)
    with tx.everywhere():
        return Counter(dict(tx.execute(query).all()))
