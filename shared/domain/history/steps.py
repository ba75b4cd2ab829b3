"""Trajectories: adding steps, and loading the ones that a context is projected from."""

import json
from dataclasses import asdict, replace
from typing import cast

from sqlalchemy import or_

from nightdesk.shared.base.text import clean
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.driver import direct
from nightdesk.shared.db.schema import Owner, Step, StepType
from nightdesk.shared.model.context import History, Window
from nightdesk.shared.model.replies import Call, Reply, calls_of
from nightdesk.shared.turns import owners

SERVICE = "nightdesk"  # the source of what code, and no model, has to say
_SHOWN = ("events", "reply", "result")
_IS_SHOWN = or_(*(Step.type == kind for kind in _SHOWN))


def append(tx: Tx, owner: Owner, kind: StepType, source: str, content: str, **data: object) -> Step:
    step = Step(owner_id=owner.id, space=owner.space, type=kind, source=source, content=content, data=data)
    step.created_at = tx.now
    if kind in _SHOWN:
        step.position, owner.shown_steps = owner.shown_steps, owner.shown_steps + 1
    tx.insert(step)
    if kind == "rebuild":
        tx.notes.pop((History, owner), None)
    elif kind in _SHOWN and (held := tx.notes.get((History, owner))):
        stored = direct.copy_of(step, content=clean(content), data=json.loads(json.dumps(data)))
        tx.notes[History, owner] = replace(held, steps=[*held.steps, stored])
    return step


def carry_over(tx: Tx, owner: Owner, earlier: History | None) -> None:
    """Keep the owner's history in memory for this transaction, starting from the turn's `earlier` copy if that holds.

    Steps are rewritten only by a withdrawal, which rebuilds the context, and by a purge, which ends the turn. So a copy
    must not outlast its turn.
    """
    shown = earlier and earlier.steps and (earlier.steps[-1].position, earlier.rebuilt_at)
    holds = shown == (owner.shown_steps - 1, owner.rebuild_id or 0)
    tx.notes[History, owner] = earlier if holds else history(tx, owner)


def note(tx: Tx, owner: Owner, text: str) -> None:
    """Record something for people who read the trajectory. Models are not shown it."""
    append(tx, owner, "note", SERVICE, text)


def record_reply(tx: Tx, owner: Owner, events: str, reply: Reply, rebuilt: Window | None) -> Step:
    if events:
        append(tx, owner, "events", "inbox", events)
    if rebuilt:
        text = f"The context was rebuilt from {Step.ref_of(rebuilt.start)} on."
        owner.rebuild_id = append(tx, owner, "rebuild", SERVICE, text, **asdict(rebuilt)).id
    data = asdict(reply)
    owners.reset_failures(owner)
    return append(tx, owner, "reply", owner.queue, data.pop("text"), **data)


def record_result(tx: Tx, owner: Owner, call: Call, content: str, **data: object) -> None:
    """Record a call's result. Results must be recorded in the order of their calls, which is what pairs them."""
    append(tx, owner, "result", call.name, content, **data)


def text_of(step: Step) -> str:
    """Return the step's content, and a line for each of its tool calls."""
    calls = calls_of(step.data) if step.type == "reply" else []
    return "\n".join(filter(None, (step.content, *(f"{call.name}({call.arguments})" for call in calls))))


def last_calls(tx: Tx, owner: Owner) -> tuple[list[Call], list[Step]]:
    """Return the latest reply's calls, and the results that they have so far."""
    held: list[Step] = list(getattr(tx.notes.get((History, owner)), "steps", ()))
    for place in (place for place in reversed(range(len(held))) if held[place].type == "reply"):
        return calls_of(held[place].data), [step for step in held[place:] if step.type == "result"]
    if not owner.shown_steps:
        return [], []
    for reply in tx.copies(Step, owner_id=owner.id, type="reply", newest=True, limit=1):
        return calls_of(reply.data), tx.copies(Step, owner_id=owner.id, type="result", after=reply.id)
    return [], []


def history(tx: Tx, owner: Owner) -> History:
    if held := tx.notes.get((History, owner)):
        return cast(History, held)
    rebuild = tx.get_one(Step, owner.rebuild_id) if owner.rebuild_id else None
    window = Window(**rebuild.data) if rebuild else Window()
    steps = tx.copies(Step, _IS_SHOWN, owner_id=owner.id, after=window.start - 1) if owner.shown_steps else []
    has_brief = owners.KINDS[owner.queue].has_brief
    if has_brief and rebuild:
        (brief,) = tx.copies(Step, _IS_SHOWN, owner_id=owner.id, limit=1)
        steps = [brief, *(step for step in steps if step.id != brief.id)]
    return History(steps, has_brief, window, owner.rebuild_id or 0)
