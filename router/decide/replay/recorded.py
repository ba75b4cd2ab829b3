"""The Router's past calls, read back from its trajectories."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import select

from nightdesk.router.decide.replay.acts import RECALL
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Step, Trigger
from nightdesk.shared.model.context import History, Window
from nightdesk.shared.model.replies import Call, calls_of
from nightdesk.shared.turns import owners


@dataclass(frozen=True)
class Request:
    history: History
    events: str
    triggers: list[Trigger]
    calls: list[Call]  # what the model answered then


def latest(tx: Tx, triggers: Collection[str], spaces: Collection[str], most: int) -> list[tuple[str, int]]:
    """Return the space and `events` step of the last calls that were about these triggers, oldest first."""
    routers = [owners.ROUTER.name(space) for space in spaces]
    query = select(Step).where(Step.owner_id.in_(routers), Step.type == "events").order_by(Step.id.desc())
    found: list[tuple[str, int]] = []
    with tx.scalars(query.limit(2 * len(triggers)).execution_options(yield_per=100)) as steps:
        for step in steps:
            if len(found) == most:
                break
            if any(_ref(line) in triggers for line in step.content.split("\n")):
                found.append((step.space, step.id))
    return found[::-1]


def request(tx: Tx, number: int, dropped: Collection[str]) -> Request:
    """Rebuild a past request, without the triggers that the changed rules drop, or the old model's reasoning."""
    events = tx.get_one(Step, number)
    own = select(Step).where(Step.owner_id == events.owner_id)
    reply = tx.scalars(own.where(Step.id > number, Step.type == "reply").order_by(Step.id).limit(1)).one()
    rebuilds = own.where(Step.id < reply.id, Step.type == "rebuild").order_by(Step.id.desc())
    rebuild = tx.scalars(rebuilds.limit(1)).first()
    window = Window(**rebuild.data) if rebuild else Window()
    shown = own.where(Step.position.is_not(None), Step.id >= window.start, Step.id < number).order_by(Step.id)
    lines = without(events.content, dropped)
    triggers = [trigger for line in lines.split("\n") if (trigger := tx.find(Trigger, _ref(line)))]
    history, calls = History(list(tx.scalars(shown)), False, window, number), calls_of(reply.data)
    if any(call.name == RECALL for call in calls):  # it put some off, and the call that follows decides those
        triggers = [trigger for trigger in triggers if trigger.decided_in == reply.id]
    return Request(history, lines, triggers, calls)


def without(events: str, triggers: Collection[str]) -> str:
    return "\n".join(line for line in events.split("\n") if _ref(line) not in triggers)


def sifted(tx: Tx, triggers: Collection[str], most: int) -> dict[str, list[int]]:
    """Return the last of these triggers that the sift was given, by space."""
    numbers = sorted(filter(None, map(Trigger.number_of, triggers)))
    query = select(Trigger.id, Trigger.space).where(Trigger.id >= min(numbers, default=0), Trigger.withheld.is_(None))
    rows = tx.execute(query.where(Trigger.sifted.in_(("passed", "flagged"))).order_by(Trigger.id.desc()))
    found: dict[str, list[int]] = {}
    for number, space in [row for row in rows if Trigger.ref_of(row.id) in triggers][:most]:
        found.setdefault(space, []).append(number)
    return found


def _ref(line: str) -> str:
    return str(json.loads(line)["trigger"]) if line.startswith('{"trigger"') else ""
