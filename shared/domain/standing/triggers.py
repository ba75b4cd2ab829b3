"""How a trigger stands: what has become of it by now, which its stored state and reason say only in part."""

import re
from collections.abc import Sequence

from sqlalchemy import Text, cast, exists, select
from sqlalchemy.orm import aliased

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Message, Owner, Pause, Session, Step, Trigger
from nightdesk.shared.domain.standing import base, drops, messages, sessions
from nightdesk.shared.domain.standing.base import Standing, sentence
from nightdesk.shared.turns import owners

_RELEASE = aliased(Trigger)
IS_RELEASED = exists().where(_RELEASE.release_of == Trigger.id)
IS_HELD = (Trigger.reason == "outsider") & Trigger.withheld.is_(None) & ~Trigger.dismissed & ~IS_RELEASED

_LATEST = 50  # of a thread's messages of one sort, that are looked at
_UNSENT = ("pending", "failed")
_WAITS = re.compile(r"waits for (a[0-9]+)")
# Reasons that are stored as a keyword, or that were worded for a model. The others are plain already.
_REASONS = {
    "command": "It is a command, which needs no model.",
    "overheard": "It was not addressed to the agent, and the Router saw nothing to do.",
    "the Router chose to": "The Router saw nothing to do. If it should have, ask again and say what you need.",
    "deleted": "Its author deleted it before it was dealt with.",
    "refused": "The model's provider refused to read it. Ask again in other words.",
    "green again": "CI passed before this failure was looked at.",
    "its session has finished with it": "",
    "purged": "It has been purged.",
}
_OBSERVED = re.compile(r"observed: would (\w+)")


def of(tx: Tx, trigger: Trigger) -> Standing:
    if trigger.state == "dropped":
        return _dropped(tx, trigger)
    if trigger.state == "pending":
        return _pending(tx, trigger)
    if trigger.state == "ignored":
        return Standing("ignored", "ignored", "stopped", why(trigger))
    if trigger.state == "failed":
        return Standing("failed", "failed", "failed", f"{why(trigger)} Ask again if it still matters.".lstrip())
    if undelivered := _undelivered(tx, trigger):
        return undelivered
    return _answered(tx, trigger) if trigger.state == "answered" else _with_session(tx, trigger)


def read_ahead(tx: Tx, triggers: Sequence[Trigger]) -> None:
    """Read what bears on many triggers at once, in a transaction that goes on to change nothing."""
    sessions.read_ahead(tx, tx.rows(Session, id=[*{each.session_id for each in triggers if each.session_id}]))
    threads = {trigger.thread_id for trigger in triggers}
    unsent = select(Message.thread_id).where(Message.thread_id.in_(threads), Message.state.in_(_UNSENT))
    tx.notes[_all_sent] = threads - set(tx.scalars(unsent.distinct()))


def _all_sent(tx: Tx, trigger: Trigger) -> bool:
    return trigger.thread_id in tx.notes.get(_all_sent, ())


def said_about(tx: Tx, trigger: Trigger) -> list[Message]:
    """Return its answers, and the notices in its thread while it was open, such as that a budget is spent."""
    since = select(Message).where(Message.thread_id == trigger.thread_id, Message.created_at >= trigger.created_at)
    listed = cast(Message.triggers, Text)
    named = listed.contains(str(trigger.id))  # and perhaps a longer number
    own = named | (Message.session_id == trigger.session_id) if trigger.session_id else named
    found = tx.scalars(since.where(own).order_by(Message.id.desc()).limit(_LATEST))
    answers = [message for message in found if is_answer(message, trigger)]
    session = None if trigger.is_report else trigger.session
    notices = since.where(listed == "[]", Message.session_id.is_(None), Message.post_id.is_(None))
    if not (trigger.state == "pending" or (session and session.live)):
        decided = tx.get(Step, trigger.decided_in) if trigger.decided_in else None
        ends = [row.created_at for row in (trigger, decided, *answers) if row]
        notices = notices.where(Message.created_at <= max(*ends, (session and session.ended_at) or 0))
    return sorted([*answers, *tx.scalars(notices.order_by(Message.id).limit(_LATEST))], key=lambda each: each.id)


def release_of(tx: Tx, trigger: Trigger) -> Trigger | None:
    """Return the request by which a member passed on this held message, if the reader may see that."""
    return tx.first(Trigger, release_of=trigger.id) if trigger.role == "outsider" else None


def why(trigger: Trigger) -> str:
    """Return in a sentence the stored reason of a trigger that was not dropped, or "" if it has none."""
    reason = (trigger.reason or "").partition(", so `post` again")[0]
    if _WAITS.fullmatch(reason):  # whether it still does is the approval's to say
        return ""
    if trigger.sifted == "passed" and trigger.state == "ignored" and reason not in _REASONS:
        return f"It was not addressed to the agent, and was {reason}."
    if observed := _OBSERVED.match(reason):
        return f"The agent only observes this room. Otherwise it would have chosen to {observed[1]}."
    return _REASONS.get(reason, sentence(reason))


def _dropped(tx: Tx, trigger: Trigger) -> Standing:
    cause, remedy = drops.explain(trigger.reason or "purged")
    if release := release_of(tx, trigger):
        return Standing(
            "released", "released", "done", f"{release.sender} passed it on to the agent, as {release.ref}."
        )
    if trigger.reason != "outsider":
        return Standing("dropped", "dropped", "stopped", f"{cause} {remedy}")
    if trigger.withheld:
        return Standing("dropped", "dropped", "stopped", f"It was held, and has been {trigger.withheld} since.")
    if trigger.dismissed:
        return Standing(
            "dismissed", "dismissed", "stopped", f"{cause} A member dismissed it. It can still be released."
        )
    return Standing("held", "held", "waiting", f"{cause} {remedy}")


def _pending(tx: Tx, trigger: Trigger) -> Standing:
    if stopped := base.of_service(tx):
        return stopped
    router = tx.get(Owner, owners.ROUTER.name(trigger.space))
    if router and router.held_by:
        return base.at_cap(router.held_by, trigger.sender)
    if trigger.failures or (router and router.failures):
        return base.after_failed_call(tx.get(Pause, owners.ROUTER.queue))
    next_step = "The Router has yet to decide." if trigger.urgent else "Overheard talk is read in batches."
    return Standing("received", "received", "running", f"{why(trigger)} {next_step}".lstrip())


def is_answer(message: Message, trigger: Trigger) -> bool:
    """Return whether a message of the trigger's thread answers it, or comes from the session that has it."""
    from_session = message.session_id == trigger.session_id is not None and not trigger.is_report
    return trigger.id in message.triggers or (from_session and message.created_at >= trigger.created_at)


def _undelivered(tx: Tx, trigger: Trigger) -> Standing | None:
    """Return how an answer stands that has not reached its reader. A session that is live has more to say."""
    if _all_sent(tx, trigger) or (trigger.state != "answered" and trigger.session and trigger.session.at_work):
        return None
    unsent = tx.rows(Message, thread_id=trigger.thread_id, state=_UNSENT, newest=True, limit=_LATEST)
    for standing in (messages.of(message) for message in unsent if is_answer(message, trigger)):
        if standing.code != "sending":
            return Standing(standing.code, f"answer {standing.label}", standing.tone, standing.detail)
    return None


def _answered(tx: Tx, trigger: Trigger) -> Standing:
    if waits := _WAITS.fullmatch(trigger.reason or ""):
        approval = tx.find(Approval, waits[1])
        if approval and approval.state == "pending":
            detail = f"It is posted once {approval.approver} approves {approval.ref}."
            return Standing("approval", "waiting for an approval", "waiting", detail)
        if approval and approval.state != "approved":
            detail = f"Nothing was posted, because {approval.ref} is {approval.state}."
            return Standing("not_approved", "not posted", "stopped", detail)
    return Standing("answered", "passed on" if trigger.is_report else "answered", "done", why(trigger))


def _with_session(tx: Tx, trigger: Trigger) -> Standing:
    ref = Session.ref_of(trigger.session_id) if trigger.session_id else "a session"
    went = f"It started {ref}" if trigger.state == "dispatched" else f"It went to {ref}"
    if not trigger.session:
        return Standing("passed_on", "passed on", "done", f"{went}.")
    own = sessions.of(tx, trigger.session)
    which = "which failed" if own.code == "failed" else f"which is {own.label}"
    return Standing(own.code, own.label, own.tone, f"{went}, {which}. {own.detail}".rstrip())
