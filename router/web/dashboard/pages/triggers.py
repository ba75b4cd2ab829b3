"""The pages that list and search triggers, and show one trigger's whole path from arrival to delivery."""

import json

from sqlalchemy import exists, or_, select, union_all
from sqlalchemy.orm import aliased

from nightdesk.router.search.substrings import contains
from nightdesk.router.web.dashboard.listing import Condition, Listing, Tab, in_id
from nightdesk.router.web.dashboard.pages.steps import Piece, pieces
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.router.web.deps import found, matching
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Session, Step, Thread, Trigger
from nightdesk.shared.domain.standing import triggers
from nightdesk.shared.domain.work.messages import API

_THREAD = aliased(Thread)  # a trigger is read with its thread, under another name
_FAILED_WORK = select(Session.id).where(Session.state == "failed", ~Session.speculative)


def _failed(*, dismissed: bool) -> Condition:
    """Return the condition that a trigger or its session has failed. Held ones that were dismissed count too."""
    ids, work = select(Trigger.id), _FAILED_WORK.where(Session.dismissed.is_(dismissed))
    own = (Trigger.state == "failed") | (Trigger.reason == "outsider") if dismissed else Trigger.state == "failed"
    went = Trigger.state.in_(("dispatched", "forwarded")), Trigger.session_id.in_(work)
    return Trigger.id.in_(union_all(ids.where(own, Trigger.dismissed.is_(dismissed)), ids.where(*went)))


_TABS = {
    "all": Tab("All"),
    "held": Tab("Held", [triggers.IS_HELD]),
    "pending": Tab("Undecided", [Trigger.state == "pending"]),
    "dispatched": Tab("Started work", [Trigger.state == "dispatched"]),
    "forwarded": Tab("Joined work", [Trigger.state == "forwarded"]),
    "answered": Tab("Answered", [Trigger.state == "answered"]),
    "ignored": Tab("Ignored", [Trigger.state == "ignored"]),
    "dropped": Tab("Dropped", [Trigger.state == "dropped"]),
    "failed": Tab("Failed", [_failed(dismissed=False)]),
    "dismissed": Tab("Dismissed", [_failed(dismissed=True)]),
}


def load_all(tx: Tx, visit: Visit) -> Values:
    sender = visit.visitor.person if visit.asked.get("who") == "me" else None
    where = matching(Trigger, sender=sender, **{name: visit.asked.get(name) or None for name in ("source", "reason")})
    sources = dict.fromkeys(filter(None, (API, *visit.service.channels, "worker", visit.asked.get("source"))))
    return Listing(Trigger, _TABS, _has).load(tx, visit, *where) | {"sources": {name: name for name in sources}}


def _has(tx: Tx, word: str) -> Condition:
    session = Session.number_of(word.lower())
    return or_(
        *in_id(Trigger, word),
        *([Trigger.session_id == session] if session else []),
        contains(tx, word, Trigger.text, Trigger.sender, Trigger.name),
        exists().where(_THREAD.id == Trigger.thread_id, contains(tx, word, _THREAD.name, _THREAD.room_name)),
    )


def load(tx: Tx, visit: Visit) -> Values:
    trigger = found(tx, Trigger, visit.asked["id"])
    shown: Values = {"trigger": trigger, "decision": _decision(tx, trigger), "why": triggers.why(trigger)}
    shown["files"] = tx.rows(File, id=trigger.files)
    return shown | {"messages": triggers.said_about(tx, trigger), "release": triggers.release_of(tx, trigger)}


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
