"""A session's inbox: the events that its model has yet to read."""

import re
from typing import Literal, cast

from sqlalchemy import inspect
from sqlalchemy.orm import object_session
from sqlalchemy.orm.attributes import set_committed_value

from nightdesk.shared.base.broker import Lane
from nightdesk.shared.base.text import Event, json_line, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import TO_POST, File, InboxItem, Link, Session, Thread, Trigger
from nightdesk.shared.turns import owners

Kind = Literal["task", "trigger", "steer", "job", "note"]

DUE_TOPIC = "due"  # published whenever a trigger gets a `due_at`
PAGE_SECONDS = 10  # that the Router has for a page
GATHERED = (Trigger.state == "forwarded") & Trigger.due_at.is_not(None)  # an alert that its session is yet to be given
NEWS = "news"  # the `outcome` of a feed's event that neither fires nor resolves, such as a new ticket
_HELD_ALERT = (Trigger.kind == "alert") & (Trigger.state != "pending")
_IMAGE = re.compile(r"\.(png|jpe?g|jfif|gif|webp|heic|heif|avif|bmp|tiff?)$", re.IGNORECASE)


def trigger_event(trigger: Trigger) -> dict[str, object]:
    event: dict[str, object] = {"trigger": trigger.ref, "kind": trigger.kind, "thread": trigger.thread.name}
    if trigger.is_report:
        event |= {"session": trigger.sender} | optional(agent=trigger.agent)
        return event | {"outcome": trigger.outcome, "text": trigger.wording}
    # The Router tells the team of an alert that no Worker can deal with, which is not wanted of each new ticket.
    event |= who(trigger) | ({"kind": NEWS} if trigger.outcome == NEWS else optional(status=trigger.outcome))
    return event | {"addressed": trigger.addressed, "text": trigger.wording}


def who(trigger: Trigger) -> dict[str, object]:
    name, role = trigger.name != trigger.sender and trigger.name, trigger.role != "member" and trigger.role
    return {"sender": trigger.sender, **optional(name=name, role=role)}


def attachments(tx: Tx, trigger: Trigger) -> dict[str, int]:
    """Return the ids of the files that a person sent, by the path at which a Worker finds each."""
    paths: dict[str, int] = {}
    for number in [] if trigger.is_report or trigger.withheld else trigger.files:
        path = f"~/attachments/{trigger.ref}/{tx.get_one(File, number).name}"
        paths[path if path not in paths else f"{path}.{number}"] = number
    return paths


def files_of(tx: Tx, trigger: Trigger, *, images: bool = True) -> dict[str, object]:
    """Return the fields of an event that name the trigger's files."""
    paths = attachments(tx, trigger)
    seen = {path: File.ref_of(file) for path, file in paths.items() if _IMAGE.search(tx.get_one(File, file).name)}
    return optional(files=list(paths), images=images and seen)


def for_worker(tx: Tx, trigger: Trigger) -> Event:
    return trigger_event(trigger) | files_of(tx, trigger)


def put(tx: Tx, session: Session, kind: Kind, event: Event, trigger: Trigger | None = None, delay: float = 0) -> None:
    """Add an event to the inbox and wake the session. An ended session reads it only if it is reopened."""
    item = InboxItem(session_id=session.id, kind=kind, line=json_line(event), due_at=tx.now + delay)
    item.space, item.trigger = session.space, trigger
    tx.insert(item)
    if session.live:
        owners.wake(tx, owners.SESSION.of(tx, session), delay)
    if session.state == "waiting":
        session.state = "queued"


def unread(tx: Tx, session: Session) -> list[InboxItem]:
    return tx.rows(InboxItem, session_id=session.id, unread=True)


def accepts(session: Session, trigger: Trigger) -> bool:
    if session.agent:  # it is sent only what the Router writes for it
        return False
    if session.live and (trigger.kind, trigger.outcome) == ("reminder", TO_POST):
        return False  # or the outcome of another task would be posted for it
    if session.machine and session.machine.owner:  # work on someone's own computer listens to them alone
        if trigger.is_report:
            return trigger.session is session
        return (trigger.sender, trigger.role) == (session.requester, "member") and trigger.kind != "reminder"
    # A speculative session may end in silence, so it takes only a request that ends its speculation.
    return not (session.speculative and trigger.addressed and trigger.role != "member")


def forward(tx: Tx, session: Session, trigger: Trigger, *, delay: float = 0) -> None:
    trigger.state, trigger.reason, trigger.session = "forwarded", None, session
    if trigger.addressed:
        if session.speculative:
            session.speculative, session.requester = False, trigger.sender
        link(session, trigger.thread, asked=True).attached |= session.investigating
        owners.promote(tx, owners.SESSION.of(tx, session), Lane.FOLLOW_UP)
    put(tx, session, "trigger", for_worker(tx, trigger), trigger, 0 if trigger.urgent else delay)


def link(session: Session, thread: Thread, *, asked: bool) -> Link:
    tie = next((tie for tie in session.links if tie.thread_id == thread.id), None)
    if tie is None:
        tx = cast(Tx, object_session(session))
        if "links" in inspect(session).committed_state:  # a tie has been removed
            tx.flush()
        tie = tx.insert(Link(session_id=session.id, thread=thread, asked=asked))
        set_committed_value(session, "links", [*session.links, tie])  # the ORM's own way takes a round trip
    tie.asked |= asked
    return tie


def attach_place(session: Session, thread: Thread) -> None:
    """Have the thread's place hear the outcome. All alerts are answered at home, so one tie serves for them all."""
    if not any(tie.attached and tie.thread.place == thread.place for tie in session.links):
        link(session, thread, asked=False).attached = True


def first_sign(tx: Tx, session: Session) -> Trigger | None:
    """Return the trigger that an investigation was started for."""
    return tx.first(Trigger, session_id=session.id, state="dispatched", addressed=False)


def set_due(tx: Tx, trigger: Trigger, seconds: float) -> None:
    trigger.due_at = tx.now + seconds
    tx.topics.add(DUE_TOPIC)


def return_to_router(tx: Tx, trigger: Trigger, reason: str) -> None:
    if trigger.page:
        set_due(tx, trigger, PAGE_SECONDS)
    if trigger.withheld:
        trigger.state, trigger.reason = "ignored", trigger.withheld
        return
    trigger.state, trigger.reason = "pending", reason
    trigger.corrected = trigger.router_unaware = False
    owners.wake(tx, owners.ROUTER.of(tx, trigger.space))


def hand_back(tx: Tx, session: Session, trigger: Trigger) -> None:
    """Return a trigger to the Router, and undo what forwarding it did to the session."""
    trigger.handed_back = True
    return_to_router(tx, trigger, f"{session.ref} handed this back")
    session.owed = [owed for owed in session.owed if owed != trigger.id]
    for item in unread(tx, session):
        item.unread = item.trigger_id != trigger.id
    kept = tx.rows(Trigger, session_id=session.id, thread_id=trigger.thread_id, state=("forwarded", "dispatched"))
    for tie in [tie for tie in session.links if tie.thread_id == trigger.thread_id and not tie.pull]:
        if not kept and sum(not other.pull for other in session.links) > 1:
            session.links.remove(tie)
            if tie.thread.session is session:
                tie.thread.session = None
            if tie.attached and (alert := tx.first(Trigger, _HELD_ALERT, session_id=session.id, newest=True)):
                attach_place(session, alert.thread)  # it may have had no tie but that one
        elif session.began_speculative:
            tie.asked = any(other.addressed for other in kept)
    unasked = not (session.investigating or any(tie.asked for tie in session.links))
    session.speculative = session.began_speculative and unasked
