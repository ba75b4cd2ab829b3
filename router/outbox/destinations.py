"""Chooses where a message goes: to its own thread, or to the home channel if that thread can't be answered."""

from sqlalchemy import exists, select

from nightdesk.router.channels.base import STORED, Destination
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Thread, Trigger
from nightdesk.shared.domain.work.messages import API, HOME
from nightdesk.shared.settings.channel_registry import channel_names

_SAME_NEWS_SECONDS = 600


def of(tx: Tx, message: Message, home: Destination) -> Destination:
    thread = message.thread
    if thread.via:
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


def _told_at_home(tx: Tx, message: Message) -> bool:
    """Return whether the same text went home lately. Each alert of one incident gets its outcome; one is enough."""
    same = select(Message).join(Thread).where(Thread.via.is_(None), Thread.space == spaces.TEAM)
    same = same.where(Message.session_id == message.session_id, Message.text == message.text)
    same = same.where(Message.id.between(message.id - 100, message.id - 1))
    recent = Message.created_at > message.created_at - _SAME_NEWS_SECONDS
    return message.session_id is not None and tx.scalars(same.where(recent).limit(1)).first() is not None
