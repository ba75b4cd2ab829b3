"""Applies an edit or a deletion to the message that it is about, in any channel."""

import json

from sqlalchemy import select

from nightdesk.router.intake.earlier import NOT_FOR_US, TEXT_CHARS
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.search import index
from nightdesk.shared.base.text import clip, json_line
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Alias, InboxItem, Session, StreamStep, Trigger
from nightdesk.shared.domain.calls import withholding
from nightdesk.shared.domain.history.quotes import Quotes
from nightdesk.shared.turns import owners

DELETED = "deleted"
_MARK = "[edited]"
_RESTARTS = 3  # edits that may restart the Router's turn. More could keep it from ever finishing


def same_message(tx: Tx, incoming: Incoming) -> list[Trigger]:
    """Return the triggers with the same `ref`, from any space, since a room's readers may have changed."""
    if not incoming.ref:
        return []
    with tx.everywhere():
        known = tx.rows(Alias, source=incoming.source, ref=incoming.ref)
        return [tx.get_one(Trigger, alias.trigger_id) for alias in known if alias.trigger_id]


def is_deleted(known: list[Trigger]) -> bool:
    """Return whether the message has been deleted. News of a deletion can arrive before the message does."""
    return any(DELETED in (each.withheld, each.reason) for each in known)


def apply(tx: Tx, trigger: Trigger, incoming: Incoming, known: list[Trigger]) -> None:
    """Apply the newly stored trigger if it edits or deletes. `known` is what `same_message` found before it."""
    if incoming.drop == DELETED:
        for each in known:
            withholding.withhold(tx, each, "deleted")
    elif before := next((each for each in known if each.space == trigger.space), None):
        if trigger.kind == "edit" and trigger.reason != "unchanged":
            trigger.edit_of = before.edit_of or before.id
            if _takes_effect(trigger, before):
                _replace(tx, trigger)
        elif trigger.kind != "edit" and before.kind == "edit" and _takes_effect(before, trigger):  # the edit came first
            trigger.edit_of, trigger.replaced_by = before.edit_of or before.id, before.current.id


def _takes_effect(edit: Trigger, original: Trigger) -> bool:
    """Return whether the edit takes effect. It does only if a model would have read a message from that editor."""
    own = (edit.sender, edit.role) == (original.sender, original.role)
    heard = (
        edit.state != "dropped" or edit.reason in ("edit", *NOT_FOR_US) or edit.reason == original.reason == "outsider"
    )
    return heard and (own or edit.role == "member")


def _replace(tx: Tx, edit: Trigger) -> None:
    older = [each for each in withholding.versions(tx, edit) if each is not edit]
    texts, refs = [each.text for each in older], {each.ref for each in older if not each.withheld}
    # An edit is the only way to take back a password where deletions are not reported. Other history stays true.
    secrets = Quotes(_MARK, texts if edit.reason != "outsider" else [], [edit.text], secrets=True)
    if secrets:
        secrets = Quotes(_MARK, texts, [edit.text, *withholding.said_by_others(tx, [*older, edit])], secrets=True)
    scrub = withholding.Scrub(tx, older[0], secrets)
    for each in older:
        # Nothing reads a dropped edit once it is replaced, and some bots make hundreds.
        if each is older[0] or (each.kind, each.state) != ("edit", "dropped") or not each.replaced_by:
            scrub.rewrite(each, replaced_by=edit.id)
            index.refresh(tx, each)
    if edit.reason == "outsider":  # what a member released stays as they read it
        return
    _refresh_unread(tx, older, edit)
    for step in scrub.since(StreamStep, StreamStep.created_at, StreamStep.thread_id == older[0].thread_id):
        if str(step.fields.get("trigger")) in refs:
            scrub.rewrite(step, content=edit.text)
    if secrets:
        with tx.everywhere():
            scrub.run()
    router = owners.ROUTER.of(tx, edit.space)
    if router.lease_until is not None and len(older) <= _RESTARTS and any(each.state == "pending" for each in older):
        owners.park(tx, router, tx.now)


def _refresh_unread(tx: Tx, older: list[Trigger], edit: Trigger) -> None:
    """Put the edited text into the inbox lines that sessions have yet to read, and into briefs that quote it."""
    refs, texts = {each.ref for each in older if not each.withheld}, [each.text for each in older]
    live = select(Session.id).where(Session.space == edit.space, Session.ended_at.is_(None))
    unread = tx.scalars(select(InboxItem).where(InboxItem.session_id.in_(live), InboxItem.unread)).all()
    given = set[int]()
    for item in unread:
        event = json.loads(item.line)
        if event.get("trigger") in refs or event.get("id") in refs:
            text = edit.text if "trigger" in event else clip(edit.text, TEXT_CHARS)
            item.line = json_line(event | {"text": text})
            given.add(item.session_id)
    if not given:
        return
    gone = Quotes(_MARK, texts, [edit.text, *withholding.said_by_others(tx, [*older, edit])])
    for item in unread:
        event = json.loads(item.line)
        if item.session_id in given and event.get("kind") in ("brief", "steer"):
            text = event["text"]
            whole = next((old for old in reversed(texts) if len(old) > 10 and old in text), None)
            text = text.replace(whole, edit.text) if whole else gone.remove(text)
            item.line = json_line(event | {"text": text})
            if event["kind"] == "brief":
                withholding.Scrub(tx, older[0], gone).rewrite(tx.get_one(Session, item.session_id), brief=text)
