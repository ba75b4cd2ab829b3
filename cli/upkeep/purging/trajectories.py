"""Purging steps. One that stays in a trajectory keeps its id, position and calls, so its context still projects."""

import json
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import delete, select, update
from sqlalchemy.orm.attributes import set_committed_value

from nightdesk.cli.upkeep.purging.scope import Scope
from nightdesk.shared.base.text import Event, json_line
from nightdesk.shared.db.schema import Change, Owner, Session, Step, Summary
from nightdesk.shared.db.schema.policy import PURGED
from nightdesk.shared.domain.history.quotes import objects
from nightdesk.shared.domain.work import sessions
from nightdesk.shared.turns import owners

_LINE = json_line({"kind": "purged"})
_NOT_RUN = "Not run: an operator's purge removed its arguments."


@dataclass
class _Trail:
    """What has been met so far in one trajectory."""

    answering: bool = False  # its next reply, with that reply's results, answers their words
    replied: bool = False
    last_reply_changed: bool = False
    positions: list[int] = field(default_factory=list)  # of the steps that were changed


def erase(scope: Scope) -> None:
    tx = scope.tx
    for owner in tx.scalars(select(Owner).where(Owner.id.in_(select(Step.owner_id)))).all():
        if (owner.queue == owners.SESSION.queue and owner.id in scope.gone) or scope.owns(owner.space):
            _delete_all(scope, owner)
    trails: dict[str, _Trail] = {}
    spared = [] if scope.names else [Step.owner_id.in_(select(Owner.id).where(Owner.queue != owners.SESSION.queue))]
    for step in scope.each(Step, *spared):
        _clean(scope, step, trails.setdefault(step.owner_id, _Trail()))
    for name, trail in trails.items():
        if trail.positions:
            scope.touched.add(name)
            _drop_summaries(scope, name, trail.positions)
        if trail.last_reply_changed and (session := tx.find(Session, name)) and session.live:
            sessions.close_calls(tx, session, "Its arguments were purged", _NOT_RUN)
            owners.wake(tx, owners.SESSION.of(tx, session))
    for summary in tx.scalars(select(Summary).execution_options(yield_per=200)) if scope.quotes else ():
        summary.text = scope.quotes.remove(summary.text, tx.now)


def forget_deleted(scope: Scope) -> None:
    """Delete the change feed's entries for deleted steps, since it must name no missing row."""
    missing = ~select(Step.id).where(Step.id == Change.row_id).exists()
    scope.tx.execute(delete(Change).where(Change.kind == "step", missing).execution_options(synchronize_session=False))


def _delete_all(scope: Scope, owner: Owner) -> None:
    numbers = scope.tx.scalars(delete(Step).where(Step.owner_id == owner.id).returning(Step.id)).all()
    scope.gone.update(map(Step.ref_of, numbers))
    scope.counts["steps"] += len(numbers)
    made = delete(Summary).where(Summary.owner_id == owner.id).returning(Summary.size)
    scope.counts["summaries"] += len(scope.tx.scalars(made).all())
    owner.shown_steps, owner.rebuild_id = 0, None


def _clean(scope: Scope, step: Step, trail: _Trail) -> None:
    if step.type == "events" or (step.type == "reply" and trail.replied):
        trail.answering = trail.replied = False
    trail.replied |= step.type == "reply"
    judged = step.owner_id == owners.WATCHDOG.name(step.space) and step.type == "events" and _judges_them(scope, step)
    if judged or step.created_at < scope.before or (trail.answering and step.type in ("reply", "result")):
        trail.answering |= judged
        content, data = _blank(scope, step)
        scope.gone.add(step.ref)
    else:
        content, data = _unquoted(scope, step)
        trail.answering |= step.type == "events" and content != step.content and _hears_them(scope, step)
    changed = (content, data) != (step.content, step.data)
    if step.type == "reply":
        trail.last_reply_changed = changed
        if trail.positions or changed:  # reasoning may hold anything that the model had read, and can't be searched
            data = data | {"reasoning": {}, "calls": [call | {"reasoning": {}} for call in data["calls"]]}
    elif step.type == "rebuild" and trail.positions:
        data = data | {"summaries": ""}
    if changed:
        scope.edited.update(() if step.ref in scope.gone else [step.ref])
        scope.counts["steps"] += step.ref in scope.gone
        trail.positions += [] if step.position is None else [step.position]
    if (content, data) != (step.content, step.data):
        # Past the ORM, which takes steps never to change.
        scope.tx.connection().execute(update(Step).where(Step.id == step.id).values(content=content, data=data))
        set_committed_value(step, "content", content)
        set_committed_value(step, "data", data)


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


def _drop_summaries(scope: Scope, owner: str, positions: list[int]) -> None:
    """Delete the summaries that cover these positions. The next rebuild makes them again from what is left."""
    summaries = scope.tx.scalars(select(Summary).where(Summary.owner_id == owner)).all()
    covering = {(size, at - at % size) for size in {summary.size for summary in summaries} for at in positions}
    for summary in summaries:
        if (summary.size, summary.start) in covering:
            scope.tx.delete(summary)
            scope.counts["summaries"] += 1
