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
    if thread.space == spaces.TEAM and _is_repeat(tx, message, home):
        return STORED
    if thread.via:
        return Destination(thread.via, message.address or thread.address)
    if thread.space == spaces.TEAM:
        return home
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


def _is_repeat(tx: Tx, message: Message, home: Destination) -> bool:
    """Return whether the home thread's room hears the same news by another message. Once is enough.

    Of an investigation's, the one to a thread that asked goes first, then the one to home, then one to a thread there.
    """
    session = tx.get(Session, message.session_id) if message.session_id else None
    if session is None or (message.thread.via and not (session.investigating and _is_in_room(message.thread, home))):
        return False
    began = min(session.began_at, message.created_at)  # once it is reopened, the same words are news again
    same = select(Message).filter_by(space=spaces.TEAM, session_id=session.id, text=message.text)
    near = same.where(Message.id.between(message.id - _NEAR, message.id + _NEAR))
    twins = tx.scalars(near.where(Message.created_at >= max(began, message.created_at - _SAME_NEWS_SECONDS))).all()
    if message.thread.via:
        return not _asked(session, message.thread) and any(not twin.thread.via for twin in twins)
    answered = (_asked(session, twin.thread) and _is_in_room(twin.thread, home) for twin in twins)
    return any(not twin.thread.via and twin.id < message.id for twin in twins) or (
        session.investigating and any(answered)
    )


def _asked(session: Session, thread: Thread) -> bool:
    return any(link.asked and link.thread_id == thread.id for link in session.links)


def _is_in_room(thread: Thread, home: Destination) -> bool:
    room = {key: value for key, value in home.address.items() if key not in _WITHIN_A_ROOM}
    return thread.via == home.source != API and room.items() <= thread.address.items()
