"""The page of the service's health, and of what it has been given."""

from collections import defaultdict
from dataclasses import dataclass, field

from sqlalchemy import select

from nightdesk.daemon.protocol.frames import ZIPAPP_PATH
from nightdesk.router.machines import pairing
from nightdesk.router.web import channel_faults
from nightdesk.router.web.api.grants import machines, network
from nightdesk.router.web.api.grants.people import person_view
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.router.web.deps import Service
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Host, Person, Schedule, Secret
from nightdesk.shared.domain.calls import model_health
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.model import outcomes
from nightdesk.shared.turns import halt_state

_MOST = 500  # in each list


@dataclass
class ModelHealth:
    roles: list[str] = field(default_factory=list)
    fallback_for: list[str] = field(default_factory=list)
    last_call: float | None = None
    fault: str | None = None


def load(tx: Tx, visit: Visit) -> Values:
    service, is_operator = visit.service, visit.service.caller.is_operator
    planned = select(Schedule).where(Schedule.next_at.is_not(None)).order_by(Schedule.next_at)
    people, secrets = select(Person).order_by(Person.name), select(Secret).where(~Secret.retired).order_by(Secret.name)
    return {
        "halted": halt_state.current(tx),
        "models": _models(tx, service),
        "machines": machines.unrevoked(tx, service.caller),
        "pairing": {"path": ZIPAPP_PATH, "minutes": pairing.CODE_SECONDS // 60},
        "channels": {name: channel_faults.shown(tx, name, service.settings) for name in service.channels},
        "schedules": {each: schedules.when(each.next_at or 0, each.zone) for each in tx.scalars(planned.limit(_MOST))},
        "people": [(row, person_view(tx, row)) for row in tx.scalars(people.limit(_MOST))] if is_operator else [],
        "shut_out": set(tx.scalars(select(Person.name).where(Person.is_shut_out))),
        "signs_on": bool(service.settings.sso.issuer),
        "secrets": tx.scalars(secrets.limit(_MOST)).all() if is_operator else [],
        "hosts": tx.scalars(select(Host).where(network.CURRENT).order_by(Host.pattern).limit(_MOST)).all(),
        "network": network.describe(tx, service.settings),
        "host_spaces": [space for space in visit.own_spaces if spaces.person_of(space)],
        "most": _MOST,
    }


def _models(tx: Tx, service: Service) -> dict[str, ModelHealth]:
    found, loaded = defaultdict[str, ModelHealth](ModelHealth), service.models()
    for role, (first, *fallbacks) in loaded.names().items() if loaded else ():
        use = role.replace("choice:", "work that asks for ")
        found[first].roles.append(use)
        for name in fallbacks:
            found[name].fallback_for.append(use)
    if service.finder:
        found[service.finder.model_name].roles.append("embedding")
    for name, (outcome, at) in model_health.last_calls(tx).items():
        if name in found:
            found[name].last_call, found[name].fault = at, outcomes.fault(outcome)
    return found
