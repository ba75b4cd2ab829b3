"""Finds the thread that a trigger belongs to, and adjusts the trigger and the thread to each other."""

from collections.abc import Iterator
from dataclasses import replace

from sqlalchemy import bindparam, func, or_, select
from sqlalchemy.orm import aliased

from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Lookup, Need, Rows
from nightdesk.shared.db.schema import Alias, Link, Message, Owner, Pull, Session, Thread, Trigger
from nightdesk.shared.domain.work import pulls, sessions
from nightdesk.shared.domain.work.messages import API

_SPOKEN = ("message", "review")
_SOON_SECONDS = 300
_LONGEST_TASK_SECONDS = 24 * 3600

_theirs = aliased(Trigger)
# When the sender last wrote. It bounds a search of their latest triggers before the database's time is known.
LAST_HEARD = select(func.max(_theirs.created_at)).where(_theirs.sender == bindparam("sender")).scalar_subquery()
_ANSWERED_AT = select(func.max(Message.created_at)).where(Message.thread_id == Trigger.thread_id).scalar_subquery()
_LAST_SPOKEN = (
    select(Trigger.sender, Trigger.addressed, Trigger.created_at, _ANSWERED_AT)
    .where(Trigger.thread_id == bindparam("thread"), or_(*(Trigger.kind == kind for kind in _SPOKEN)))
    .where(Trigger.role != "bot")
    .order_by(Trigger.id.desc())
    .limit(1)
)
_LAST_IN_ROOM = (
    select(Trigger.id, Trigger.addressed, Trigger.state, Trigger.created_at, Trigger.written_at, _ANSWERED_AT)
    .join(Thread)
    .where(Thread.space == bindparam("space"), Thread.source == bindparam("source"), Thread.room == bindparam("room"))
    .where(Trigger.sender == bindparam("sender"), Trigger.kind == "message", Trigger.reason.is_distinct_from("history"))
    .where(Trigger.created_at > LAST_HEARD - _LONGEST_TASK_SECONDS)
    .order_by(Trigger.created_at.desc(), Trigger.id.desc())
    .limit(1)
)


def needs(incoming: Incoming) -> list[Need]:
    """Return what `find` begins with, for a transaction's plan."""
    refs = list(filter(None, [incoming.ref, *incoming.parents]))
    named = Rows(Thread, space=incoming.space, source=incoming.source, name=incoming.thread)
    return [named, Rows(Alias, source=incoming.source, ref=refs), *filter(None, [_last_in_room(incoming)])]


def find(tx: Tx, incoming: Incoming) -> tuple[Thread | None, Incoming]:
    """Return the trigger's thread, if it exists yet, and the trigger as it reads there. Nothing is changed."""
    if (pull := followed(tx, incoming)) and pull.thread:
        incoming = _on_pull(incoming, pull)
        if incoming.kind == "edit" and (own := alias(tx, incoming, incoming.ref)) and own.trigger_id:
            incoming = _edited(incoming, tx.get_one(Trigger, own.trigger_id))
        return pull.thread, incoming
    if incoming.kind == "ci" and incoming.room == incoming.thread:
        return _episode(tx, incoming)
    named = tx.peek(Thread, space=incoming.space, source=incoming.source, name=incoming.thread)
    tx.expect(*(need for thread in named for need in _about(thread, incoming)))
    own = alias(tx, incoming, incoming.ref)
    parent = next(filter(None, (alias(tx, incoming, ref) for ref in incoming.parents)), None)
    known = own or parent
    thread = known.thread if known else tx.get(Thread, named[0].id) if named else None
    if incoming.kind == "edit" and own and own.trigger_id:
        return thread, _edited(incoming, tx.get_one(Trigger, own.trigger_id))
    if thread and incoming.address and incoming.kind == "message" and not incoming.addressed:
        to_us = parent is not None and parent.trigger_id is None and parent.ref == incoming.parents[0]
        return thread, replace(incoming, addressed=to_us or _continues_conversation(tx, thread, incoming.sender))
    return thread, incoming if thread else replace(incoming, follows=_request_before(tx, incoming))


def _about(thread: Thread, incoming: Incoming) -> Iterator[Need]:
    if number := thread.session_id:
        yield from (Rows(Session, id=number), Rows(Link, session_id=number), Rows(Owner, id=Session.ref_of(number)))
    if incoming.address and not incoming.addressed:
        yield Lookup(_LAST_SPOKEN, thread=thread.id)


def create(tx: Tx, incoming: Incoming) -> Thread:
    thread = Thread(space=incoming.space, source=incoming.source, name=incoming.thread, room=incoming.room)
    thread.via = API if incoming.source == API else None
    return tx.insert(thread)


def record(tx: Tx, trigger: Trigger, incoming: Incoming) -> None:
    """Update the thread from a trigger that has just been stored."""
    thread, heard = trigger.thread, trigger.state != "dropped"
    if incoming.address is not None and (heard or not thread.via) and not followed(tx, incoming):
        thread.via, thread.address = incoming.source, dict(incoming.address)
    elif incoming.address is None and incoming.role == "bot" and thread.via not in (None, incoming.source):
        thread.via, thread.address = None, {}  # a new alert is news for everyone, not for an old discussion
    if incoming.room_name:
        thread.room_name = headline(incoming.room_name, 80)
    if incoming.address is not None or incoming.kind in ("ci", "alert"):
        thread.mode = incoming.policy.mode
    if heard and incoming.role == "outsider":
        thread.drafts = not incoming.policy.auto_reply
    if incoming.kind == "ci" and incoming.status == "success" and not incoming.drop:
        thread.over = bool(tx.count(Trigger, Trigger.thread_id == thread.id, Trigger.outcome == "failure"))
    if incoming.kind == "closed" and not incoming.drop and not followed(tx, incoming):
        # A forge says so only once, and its session may yet be reopened.
        ours = select(Pull).filter_by(source=incoming.source, repository=incoming.repository, state="open")
        for pull in tx.scalars(ours.filter_by(number=incoming.number)).all():
            sessions.end_pull(tx, pull, incoming.status)
    asked = heard and trigger.addressed
    if (own := alias(tx, incoming, incoming.ref)) and own.trigger_id and incoming.kind == "edit" and asked:
        own.trigger_id = trigger.id  # an edit made it a request, so later edits are compared with that one
    elif incoming.ref and incoming.kind != "echo" and not own:
        tx.insert(
            Alias(source=incoming.source, space=incoming.space, ref=incoming.ref, thread=thread, trigger_id=trigger.id)
        )


def alias(tx: Tx, incoming: Incoming, ref: str | None) -> Alias | None:
    """Look up a channel's message id in the trigger's space only, so that quoting an id reaches no other audience."""
    return tx.get(Alias, (incoming.source, incoming.space, ref)) if ref else None


def followed(tx: Tx, incoming: Incoming) -> Pull | None:
    """Return the pull request that the trigger is about, if a live session owns it."""
    if not incoming.repository:
        return None
    about = Pull.number == incoming.number if incoming.number else Pull.branch == (incoming.branch or "")
    where = (Pull.source == incoming.source, Pull.repository == incoming.repository, about)
    return tx.scalars(pulls.followed().where(*where)).first()


def _on_pull(incoming: Incoming, pull: Pull) -> Incoming:
    """Move the trigger to the space of the pull request's session. Whatever is said there is said to the agent."""
    asks = incoming.kind in _SPOKEN and incoming.status != "approved"
    stale = incoming.kind == "ci" and incoming.commit is not None and incoming.commit in pull.earlier_heads
    unheard = "outsider" if incoming.role == "outsider" else None
    return replace(
        incoming,
        space=pull.space,
        addressed=incoming.addressed or asks,
        drop=incoming.drop or unheard or ("stale_ci" if stale else None),
        unheard="show",
    )


def _episode(tx: Tx, incoming: Incoming) -> tuple[Thread | None, Incoming]:
    """Return a CI result's thread. Failures of one workflow on one branch share a thread until it is green again."""
    same = (Thread.space == incoming.space, Thread.source == incoming.source, Thread.room == incoming.room)
    latest = tx.scalars(select(Thread).where(*same).order_by(Thread.id.desc()).limit(1)).first()
    if latest and latest.over and incoming.status == "failure" and not incoming.drop:
        return None, replace(incoming, thread=f"{incoming.thread} ({tx.count(Thread, *same) + 1})")
    return latest, incoming


def _edited(incoming: Incoming, original: Trigger) -> Incoming:
    """Adjust an edit so that it is a request only if it adds a mention. Mending a typo must not start work twice."""
    if original.current.text == incoming.text and (original.addressed or not incoming.addressed):
        return replace(incoming, drop=incoming.drop or "unchanged")
    if original.addressed and original.state != "dropped":
        return replace(incoming, addressed=False)
    return incoming


def _continues_conversation(tx: Tx, thread: Thread, sender: str) -> bool:
    """Return whether the sender asked the agent last and is first to speak after its answer, so needs no mention."""
    for last_sender, addressed, at, answered_at in tx.lookup(Lookup(_LAST_SPOKEN, thread=thread.id)):
        return bool(last_sender == sender and addressed and (answered_at or 0) >= at)
    return False


def _last_in_room(incoming: Incoming) -> Lookup | None:
    """Return the query for the sender's last message in the room, if this one could be adding to it."""
    is_talk = (incoming.kind, incoming.role) == ("message", "member") and not incoming.addressed
    if not (is_talk and incoming.room) or incoming.repository:
        return None
    return Lookup(
        _LAST_IN_ROOM, space=incoming.space, source=incoming.source, room=incoming.room, sender=incoming.sender
    )


def _request_before(tx: Tx, incoming: Incoming) -> int | None:
    """Return the request that a new thread's first message may add to, as people do without a mention.

    That is its sender's last message in the room, if it was a request, and it or our answer has only just been written.
    """
    query = _last_in_room(incoming)
    for number, addressed, state, at, written_at, answered_at in tx.lookup(query) if query else ():
        is_soon = (incoming.written_at or tx.now) - max(written_at or at, answered_at or 0) < _SOON_SECONDS
        if addressed and state != "dropped" and is_soon and at > tx.now - _LONGEST_TASK_SECONDS:
            return int(number)
    return None
