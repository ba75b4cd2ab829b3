"""The page of the service's health, and of what it has been given."""

from sqlalchemy import select

from nightdesk.router.web import channel_faults
from nightdesk.router.web.api.grants.machines import unrevoked
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Schedule
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.turns import halt_state


def load(tx: Tx, visit: Visit) -> Values:
    planned = tx.scalars(select(Schedule).where(Schedule.next_at.is_not(None)).order_by(Schedule.next_at).limit(100))
    return {
        "machines": unrevoked(tx, visit.service.caller),
        "channels": {name: channel_faults.shown(tx, name, visit.service.settings) for name in visit.service.channels},
        "schedules": {each: schedules.when(each.next_at or 0, each.zone) for each in planned},
        "halted": halt_state.current(tx),
    }
