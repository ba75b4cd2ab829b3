"""The pages that list triggers, and show one trigger's whole path from arrival to delivery."""

import json
from typing import get_args

from sqlalchemy import select

from nightdesk.router.web.dashboard.pages.steps import Piece, pieces
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.router.web.deps import found
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Step, Trigger, TriggerState

SEARCHED = 10_000  # triggers that one page of a search reads
_MESSAGES = 50


def load_all(tx: Tx, visit: Visit) -> Values:
    filters, words = ["all", *get_args(TriggerState), "held"], visit.asked.get("q", "").strip()[:200]
    chosen = show if (show := visit.asked.get("show")) in filters else "all"
    query = select(Trigger)
    if chosen != "all":
        query = query.where(Trigger.reason == "outsider" if chosen == "held" else Trigger.state == chosen)
    if words:
        query = query.where(Trigger.text.icontains(words, autoescape=True) | (Trigger.sender == words))
    oldest = _search_ends_at(tx, visit) if words else None
    rows, older = visit.newest(tx, Trigger, query.where(Trigger.id >= oldest) if oldest else query)
    further = visit.link_before(Trigger.ref_of(oldest)) if oldest and not older else None
    found = {"triggers": rows, "older": older, "further": further, "searched": SEARCHED}
    return found | {"filters": filters, "chosen": chosen, "words": words}


def _search_ends_at(tx: Tx, visit: Visit) -> int | None:
    """Return the oldest trigger that this page searches, if there are older ones. No index finds a part of a word."""
    query = select(Trigger.id).order_by(Trigger.id.desc()).offset(SEARCHED - 1).limit(2)
    before = Trigger.number_of(visit.asked.get("before", ""))
    with tx.everywhere():  # or it would read any number of other spaces' rows
        ends = tx.scalars(query.where(Trigger.id < before) if before else query).all()
    return ends[0] if len(ends) == 2 else None


def load(tx: Tx, visit: Visit) -> Values:
    trigger = found(tx, Trigger, visit.asked["id"])
    later = select(Message).where(Message.thread_id == trigger.thread_id, Message.created_at >= trigger.created_at)
    messages = [
        message
        for message in tx.scalars(later.order_by(Message.id).limit(_MESSAGES))
        if trigger.id in message.triggers
        or (message.session_id == trigger.session_id is not None and not trigger.is_report)
    ]
    return {"trigger": trigger, "decision": _decision(tx, trigger), "messages": messages}


def _decision(tx: Tx, trigger: Trigger) -> list[Piece] | None:
    """Return the Router's calls about the trigger or its thread, with results, or None if it never saw the trigger."""
    if not (reply := tx.get(Step, trigger.decided_in) if trigger.decided_in else None):
        return None
    calls = reply.data["calls"]
    after = select(Step).where(Step.owner_id == reply.owner_id, Step.id > reply.id, Step.type == "result")
    results = tx.scalars(after.order_by(Step.id).limit(len(calls))).all()
    shown = pieces(reply)
    thought, made = shown[: len(shown) - len(calls)], shown[len(shown) - len(calls) :]
    for call, piece, result in zip(calls, made, results, strict=False):
        arguments = json.loads(call["arguments"])
        if f'"{trigger.ref}"' in call["arguments"] or (
            not arguments.get("triggers") and arguments.get("thread") in (None, trigger.thread.name)
        ):
            thought += [piece, *pieces(result)]
    return thought
