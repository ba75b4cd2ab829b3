"""Chooses where a message goes: to its own thread, or to the home channel if that thread can't be answered."""

from sqlalchemy import exists, select

from nightdesk.router.channels.base import STORED, Destination
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Session, Thread, Trigger
from nightdesk.shared.domain.work.messages import API, HOME
from nightdesk.shared.settings.channel_registry import channel_names

_SAME_NEWS_SECONDS = 600
_NEAR = 100  # messages
_WITHIN_A_ROOM = ("thread_ts", "message")  # the parts of an address that differ between a room's threads


def of(tx: Tx, message: Message, home: Destination) -> Destination:
    thread = message.thread
    if thread.via:
        if _is_in_room_of(home, thread) and _only_told_of_it(tx, message) and _told_at_home(tx, message):
            return STORED
        return Destination(thread.via, message.address or thread.address)
    if thread.space == spaces.TEAM:
        return STORED if _told_at_home(tx, message) else home
    if spaces.is_public(thread.space):
        return STORED
    # Home is too wide for it, so it goes where its own audience last spoke. A forged mail must not choose the place.
    spoken = select(Thread).where(Thread.space == thread.space, Thread.via.in_(channel_names("chat")))
    by_member = exists().where(Trigger.thread_id == Thread.id, Trigger.role == "member")
    newest = spoken.order_by(Thread.id.desc()).limit(1)
    latest = tx.scalars(newest.where(by_member)).first() or tx.scalars(newest).first()
    return Destination(latest.via, latest.address) if latest and latest.via else STORED


def text_of(message: Message) -> str:
    """Return the text to send. A message that goes somewhere other than its thread begins with the thread's name."""
    thread = message.thread
    return message.text if thread.via or thread.source in (HOME, API) else f"{thread.name}:\n\n{message.text}"


def _is_in_room_of(home: Destination, thread: Thread) -> bool:
    room = {key: value for key, value in home.address.items() if key not in _WITHIN_A_ROOM}
    return thread.via == home.source != API and room.items() <= thread.address.items()


def _only_told_of_it(tx: Tx, message: Message) -> bool:
    """Return whether the message is an investigation's, to a thread that asked it nothing."""
    session = tx.get(Session, message.session_id) if message.session_id else None
    if session is None or not session.investigating:
        return False
    return not any(link.asked and link.thread_id == message.thread_id for link in session.links)


def _told_at_home(tx: Tx, message: Message) -> bool:
    """Return whether the same text went home lately. Each alert of one incident gets its outcome; one is enough."""
    same = select(Message).join(Thread).where(Thread.via.is_(None), Thread.space == spaces.TEAM)
    same = same.where(Message.session_id == message.session_id, Message.text == message.text)
    last = message.id + _NEAR if message.thread.via else message.id - 1  # home goes before a thread in its room
    same = same.where(Message.id.between(message.id - _NEAR, last))
    recent = Message.created_at > message.created_at - _SAME_NEWS_SECONDS
    return message.session_id is not None and tx.scalars(same.where(recent).limit(1)).first() is not None
