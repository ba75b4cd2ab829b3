"""Schedules idle thinking: soon after news, and ever more rarely while there is none."""

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Trigger
from nightdesk.shared.settings.main import Idle
from nightdesk.shared.turns import owners


def start(tx: Tx, settings: Idle) -> None:
    if settings.enabled:
        owner = owners.IDLE.of(tx, spaces.TEAM)
        if owner.due_at is None and owner.lease_until is None:
            owners.wake(tx, owner, settings.first_seconds)
    elif parked := tx.get(Owner, owners.IDLE.name(spaces.TEAM)):
        owners.park(tx, parked)


def reset(tx: Tx, trigger: Trigger, settings: Idle) -> None:
    """Schedule the next thought soon, and drop one that is under way, since it would act on outdated events."""
    if settings.enabled and trigger.space == spaces.TEAM:
        owner = owners.IDLE.of(tx, spaces.TEAM)
        owner.rests = 0
        owners.park(tx, owner, tx.now + settings.first_seconds)


def rest(tx: Tx, owner: Owner, settings: Idle) -> None:
    """Park for twice as long as last time. The agent's own thoughts are not news, or it would never slow down."""
    owner.rests += 1
    owners.reset_failures(owner)
    owners.park(tx, owner, tx.now + min(settings.first_seconds * 2 ** min(owner.rests, 40), settings.longest_seconds))
