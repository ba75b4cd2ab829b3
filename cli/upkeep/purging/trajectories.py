"""Purging steps. One that stays in a trajectory keeps its id, position and calls, so its context still projects."""

import json
from collections import defaultdict
from collections.abc import Collection
from math import inf
from typing import Any

from sqlalchemy import ColumnElement, bindparam, false, or_, select, tuple_, update
from sqlalchemy.orm import load_only
from sqlalchemy.orm.attributes import set_committed_value

from nightdesk.cli.upkeep.purging.marks import chunks
from nightdesk.cli.upkeep.purging.notes import Trail
from nightdesk.cli.upkeep.purging.scope import Scope
from nightdesk.shared.base.text import Event, json_line
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session, Step, Summary
from nightdesk.shared.db.schema.policy import PURGED
from nightdesk.shared.domain.history.quotes import objects
from nightdesk.shared.model.tiers import FAN
from nightdesk.shared.turns import owners

# How the results begin that a purge gives to calls that it has changed: to one that is running, and to the rest.
CLOSINGS = "Its arguments were purged", "Not run: an operator's purge removed its arguments."
_LINE = json_line({"kind": "purged"})
_SIZES = [FAN**power for power in range(1, 9)]  # of summaries
_REWRITE = update(Step).where(Step.id == bindparam("number"))


def find(scope: Scope) -> None:
    """List the trajectories that go whole, and then the steps of the others that change, each owner's together."""
    _find_whole(scope)
    listed, positions = defaultdict[str, list[tuple[str, int]]](list), defaultdict[str, list[int]](list)
    for step in scope.each(Step, *([] if scope.names else [Step.owner_id.contains(":")])):  # by age, no session's
        if _goes_whole(scope, step):
            continue
        exposed = step.owner_id in scope.notes.touched
        if changed := _changes(scope, step):
            scope.notes.edited.update(() if step.ref in scope.gone else [step.ref])
            scope.notes.counts["steps"] += step.ref in scope.gone
        if changed and step.position is not None:
            scope.notes.touched.add(step.owner_id)
            positions[step.owner_id].append(step.position)
        if changed or (exposed and without_hidden(step, step.data) != step.data):
            listed[step.owner_id].append(("exposed" if exposed else "steps", step.id))
    for changes in listed.values():
        for change, number in changes:
            scope.plan(change, number)
    for name, changed_at in positions.items():
        made = set[Any]()
        for some in chunks(changed_at):
            made.update(scope.look().execute(select(Summary.size, Summary.start).where(covering(name, some))))
        scope.notes.counts["summaries"] += len(made)
    if scope.quotes and not scope.since:  # a later one is made from steps, and goes when they change
        _find_quoting_summaries(scope)


def cleaned(scope: Scope, step: Step) -> tuple[str, dict[str, Any]]:
    return _blank(scope, step) if step.ref in scope.gone else _unquoted(scope, step)


def without_hidden(step: Step, data: dict[str, Any]) -> dict[str, Any]:
    """Return the step's data without what may hold anything that its model had read, and can't be searched."""
    if step.type == "reply" and any(each.get("reasoning") for each in (data, *data["calls"])):
        return data | {"reasoning": {}, "calls": [call | {"reasoning": {}} for call in data["calls"]]}
    return data | {"summaries": ""} if step.type == "rebuild" else data


def rewrite(tx: Tx, step: Step, content: str, data: dict[str, Any]) -> None:
    """Change a step past the ORM, which takes steps never to change."""
    tx.connection().execute(_REWRITE, {"number": step.id, "content": content, "data": data})
    set_committed_value(step, "content", content)
    set_committed_value(step, "data", data)


def covering(owner: str, positions: Collection[int]) -> ColumnElement[bool]:
    """Return a condition for the summaries that cover these positions. The next rebuild makes them again."""
    blocks = (
        (Summary.owner_id == owner) & (Summary.size == size) & Summary.start.in_({at - at % size for at in positions})
        for size in _SIZES
    )
    return or_(*blocks) if positions else false()


def _goes_whole(scope: Scope, step: Step) -> bool:
    return (step.owner_id in scope.gone and Session.number_of(step.owner_id) is not None) or scope.owns(step.space)


def _find_whole(scope: Scope) -> None:
    names = dict[str, None]()
    for step in scope.each(Step, options=[load_only(Step.owner_id, Step.space)]):
        if _goes_whole(scope, step):
            scope.notes.counts["steps"] += 1
            scope.gone.add(step.ref)
            names[step.owner_id] = None
    for name in names:
        scope.plan(*(("sessions", number) if (number := Session.number_of(name)) else ("trajectory", name)))
    for some in chunks(names):
        scope.notes.counts["summaries"] += scope.look().count(Summary, Summary.owner_id.in_(some))


def _find_quoting_summaries(scope: Scope) -> None:
    columns = Summary.owner_id, Summary.size, Summary.start
    query, after = select(*columns, Summary.text).order_by(*columns).limit(200), ("", 0, 0)
    while rows := scope.look().execute(query.where(tuple_(*columns) > after)).all():
        for owner, size, start, text in rows:
            after = owner, size, start
            if scope.quotes.remove(text, inf) != text:
                scope.plan("summaries", after)


def _changes(scope: Scope, step: Step) -> bool:
    """Decide whether the step goes whole, and return whether anything that it shows is to change."""
    trail = scope.notes.trails.pop(step.owner_id, None) or Trail()
    if step.type == "events" or (step.type == "reply" and trail.replied):
        trail = Trail()
    judged = step.owner_id == owners.WATCHDOG.name(step.space) and step.type == "events" and _judges_them(scope, step)
    answers = step.type == "reply" or (step.type == "result" and not step.content.startswith(CLOSINGS))
    if judged or step.created_at < scope.before or (trail.answering and answers):
        scope.gone.add(step.ref)
    content, data = cleaned(scope, step)
    trail.replied |= step.type == "reply"
    trail.answering |= judged
    if step.type == "events" and content != step.content and step.ref not in scope.gone:
        trail.answering |= _hears_them(scope, step)
    if trail.answering:
        scope.notes.trails[step.owner_id] = trail
    return (content, data) != (step.content, step.data)


def _blank(scope: Scope, step: Step) -> tuple[str, dict[str, Any]]:
    if step.type == "rebuild":
        return step.content, step.data | {"summaries": ""}
    if step.type != "reply":
        return _LINE if step.type == "events" else PURGED, step.data
    for call in step.data["calls"]:
        if call["name"] == "steer":  # so that the line which this became is known in its session
            scope.note(str(json.loads(call["arguments"]).get("text")))
    calls = [call | {"arguments": "{}", "error": call["error"] and PURGED} for call in step.data["calls"]]
    return step.content and PURGED, step.data | {"calls": calls}


def _unquoted(scope: Scope, step: Step) -> tuple[str, dict[str, Any]]:
    def without(value: str | None) -> Any:
        return scope.quotes.remove(value, step.created_at, scope.is_theirs)

    def arguments(text: str) -> Any:
        """Remove only quotations, since a call may name a purged id without being the person's."""
        return scope.quotes.remove(text, step.created_at)

    data = step.data
    if step.type == "reply":
        calls = [c | {"arguments": arguments(c["arguments"]), "error": without(c["error"])} for c in data["calls"]]
        data = data | {"calls": calls}
    elif step.type == "rebuild" and data.get("summaries"):
        data = data | {"summaries": without(data["summaries"])}
    return without(step.content), data


def _events(step: Step) -> list[Event]:
    return [event for line in step.content.split("\n") for event in objects(line) or []]


def _hears_them(scope: Scope, step: Step) -> bool:
    """Return whether the step gave the model one of the person's triggers to act on, and not as background."""
    return any("trigger" in event and scope.is_theirs(event) for event in _events(step))


def _judges_them(scope: Scope, step: Step) -> bool:
    """Return whether a judge's step is about the person. Its lines are shortened, so it can only go whole."""
    subjects = {str(event.get("session")) for event in _events(step) if event.get("kind") == "brief"}
    return bool(subjects & scope.gone) or any(map(scope.is_theirs, _events(step)))
