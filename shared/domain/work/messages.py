"""Putting what the agent says into the outbox."""

import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy import select

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Message, Post, Session, Thread, Trigger
from nightdesk.shared.domain.team.places import Place
from nightdesk.shared.domain.work.files import store
from nightdesk.shared.turns import owners

API = "api"  # the source of threads that are made through the HTTP API
HOME = "home"


def home(tx: Tx, space: str = spaces.TEAM) -> Thread:
    """Return the home thread, where the team or a private space is told what belongs to no conversation."""
    key: dict[str, Any] = {"space": space, "source": HOME, "name": HOME}
    with tx.everywhere():
        return tx.first(Thread, **key) or tx.insert(Thread(**key))


def name_of(tx: Tx, sender: str) -> str:
    """Return a person's name for a notice. An account is shown beside the name that it gives itself."""
    latest = select(Trigger.name).where(Trigger.sender == sender).order_by(Trigger.created_at.desc()).limit(1)
    with tx.everywhere():
        name = tx.scalar(latest) if ":" in sender else None
    return f"{name} ({sender})" if name and name != sender.partition(":")[2] else sender


def common_address(triggers: Sequence[Trigger]) -> dict[str, Any]:
    """Return the address for an answer to all of these triggers, or {} if they don't share one."""
    return triggers[0].address if triggers and all(t.address == triggers[0].address for t in triggers) else {}


def say(tx: Tx, thread: Thread, text: str, about: Sequence[Trigger] = (), session: Session | None = None) -> Message:
    """Put a message into the outbox. One about a report carries that report's files, and names its session."""
    sessions = [trigger.session_id for trigger in about if trigger.session_id]
    message = Message(
        space=thread.space,
        thread=thread,
        text=text,
        address=common_address(about),
        triggers=[trigger.id for trigger in about],
        files=[file for trigger in about if trigger.is_report for file in trigger.files],
        session_id=session.id if session else sessions[-1] if sessions else None,
        quotes_withheld=any(trigger.withheld for trigger in about),
        in_chat=thread.via in (None, API),
        state="pending",
        created_at=tx.now,
    )
    tx.insert(message)
    owners.wake(tx, owners.OUTBOX.of(tx, thread))
    return message


def say_once(tx: Tx, thread: Thread, text: str, *, key: str, session: Session | None = None) -> None:
    if not tx.count(Message, Message.key == key):
        say(tx, thread, text, session=session).key = key


def post(tx: Tx, asked: Post, text: str, files: Sequence[int] = (), *, approved: bool = False) -> None:
    """Put a post into its place's outbox, with copies of the files that its readers may open."""
    place = Place(**asked.place)
    for mention in place.mentions:  # which its channel puts first
        text = re.sub(rf"(?i)\A@{re.escape(mention.name)}[,:]?\s+(?=\S)", "", text)
    if place.source == API:
        text = "".join(f"@{mention.person} " for mention in place.mentions) + text
    with tx.everywhere():
        message = say(tx, thread := _thread_for(tx, asked, place), text)
        message.post_id, message.address = asked.id, dict(place.address)
        originals = (tx.get_one(File, number) for number in files)
        message.files = [store(tx, thread.space, each.name, each.content, each.session_id).id for each in originals]
        if approved and spaces.is_public(thread.space):  # what was approved for the team was not for its guests
            message.draft = "approved"
        tx.flush()


def tell_asker(tx: Tx, post_id: int | None, news: str, *, once: str | None = None) -> None:
    """Tell whoever asked for a post what became of it. `{place}` in the news stands for where it was to go."""
    with tx.everywhere():
        asked = tx.get(Post, post_id) if post_id else None
        key = once and f"post:{post_id}:{once}"
        if asked is None or asked.place["thread_id"] == asked.trigger.thread_id:
            return
        if not (key and tx.count(Message, Message.key == key)):
            text = news.replace("{place}", asked.place["label"], 1)
            say(tx, asked.trigger.thread, text, [asked.trigger]).key = key
            tx.flush()


def _thread_for(tx: Tx, asked: Post, place: Place) -> Thread:
    if place.thread_id:
        return tx.get_one(Thread, place.thread_id)
    name = place.thread or "/".join(filter(None, [place.room, asked.ref]))
    key: dict[str, Any] = {"space": place.space, "source": place.source, "name": name}
    thread = tx.first(Thread, **key) or tx.insert(
        Thread(**key, room=place.room, room_name=place.room_name, mode="mention")
    )
    if not thread.via and place.source != HOME:
        thread.via, thread.address = place.source, dict(place.address)
    return thread
