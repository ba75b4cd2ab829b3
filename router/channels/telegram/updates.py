"""The parts of Telegram's updates that we read, and a message's content as text and files.

The library's own types are not used for this: they refuse a whole batch of updates if any part of one is new to them.
"""

import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field

_FILE_KINDS = {
    "animation": ".mp4",  # it repeats itself as a document, so it comes first
    "document": "",
    "audio": ".mp3",
    "video": ".mp4",
    "video_note": ".mp4",
    "voice": ".ogg",
}


class Named(BaseModel):
    id: int
    username: str | None = None
    first_name: str = ""
    last_name: str = ""
    title: str = ""

    @property
    def name(self) -> str:
        return self.title or f"{self.first_name} {self.last_name}".strip()


class User(Named):
    is_bot: bool = False


class Chat(Named):
    type: str


class Entity(BaseModel):
    type: str
    offset: int  # in UTF-16 units, as is the length
    length: int
    url: str = ""
    language: str = ""
    user: User | None = None


class File(BaseModel):
    file_id: str
    file_name: str = ""
    file_size: int = 0
    width: int = 0


class Origin(BaseModel):
    sender_user: User | None = None
    sender_user_name: str = ""
    sender_chat: Chat | None = None
    chat: Chat | None = None


class Text(BaseModel):
    text: str


class Poll(BaseModel):
    question: str
    options: list[Text]


class Location(BaseModel):
    latitude: float
    longitude: float


class Contact(BaseModel):
    first_name: str
    phone_number: str


class Sticker(BaseModel):
    emoji: str = ""


class Message(BaseModel):
    message_id: int
    date: int
    chat: Chat
    user: User | None = Field(None, alias="from")
    sender_chat: Chat | None = None  # then `user` is a dummy
    edit_date: int = 0
    via_bot: User | None = None
    message_thread_id: int | None = None
    is_topic_message: bool = False
    is_automatic_forward: bool = False
    media_group_id: str | None = None
    reply_to_message: "Message | None" = None
    quote: Text | None = None
    forward_origin: Origin | None = None
    text: str = ""
    entities: list[Entity] = []
    caption: str = ""
    caption_entities: list[Entity] = []
    rich_message: dict[str, Any] | None = None
    photo: list[File] = []
    animation: File | None = None
    document: File | None = None
    audio: File | None = None
    video: File | None = None
    video_note: File | None = None
    voice: File | None = None
    sticker: Sticker | None = None
    poll: Poll | None = None
    location: Location | None = None
    contact: Contact | None = None
    new_chat_members: list[User] = []
    left_chat_member: User | None = None
    migrate_to_chat_id: int | None = None
    migrate_from_chat_id: int | None = None

    @property
    def topic(self) -> int | None:
        return self.message_thread_id if self.is_topic_message else None

    @property
    def parent(self) -> "Message | None":
        """Return the message that this one answers. In a forum, a reply to the topic's creation answers nothing."""
        parent = self.reply_to_message
        return parent if parent and parent.message_id != self.topic else None

    @property
    def file(self) -> File | None:
        if self.photo:
            largest = max(self.photo, key=lambda size: size.width)
            return largest.model_copy(update={"file_name": f"photo-{self.message_id}.jpg"})
        for kind, suffix in _FILE_KINDS.items():
            file: File | None = getattr(self, kind)
            if file:
                return file.model_copy(update={"file_name": file.file_name or f"{kind}-{self.message_id}{suffix}"})
        return None


class Press(BaseModel):
    id: str
    user: User = Field(alias="from")
    message: Message | None = None
    data: str = ""


class Change(BaseModel):
    chat: Chat


class Update(BaseModel):
    update_id: int
    message: Message | None = None
    edited_message: Message | None = None
    callback_query: Press | None = None
    channel_post: Change | None = None
    edited_channel_post: Change | None = None
    message_reaction: Change | None = None
    my_chat_member: Change | None = None


def content(message: Message) -> str:
    """Return what a message says, in Markdown, or "" for Telegram's own notices and for unknown kinds."""
    text = _written(message) or _described(message)
    if text and (origin := message.forward_origin):
        author = origin.sender_user or origin.sender_chat or origin.chat
        return f"[Forwarded from {author.name if author else origin.sender_user_name}]\n{text}"
    return text


def mentions(message: Message, is_us: Callable[[str], bool]) -> bool:
    """Return whether Telegram marks a mention of us, so our name in code or in a forward doesn't count."""
    units = _encode(message.text or message.caption)
    return not message.forward_origin and any(
        is_us(_decode(units, entity.offset, entity.offset + entity.length).partition("@")[2])
        for entity in message.entities or message.caption_entities
        if entity.type in ("mention", "bot_command")
    )


def _written(message: Message) -> str:
    text = message.text or message.caption
    if text.startswith("/"):  # a command that was pasted with its formatting is still that command
        return text
    units, pieces, at = _encode(text), [], 0
    for entity in sorted(message.entities or message.caption_entities, key=lambda entity: entity.offset):
        if entity.type in ("text_link", "code", "pre") and entity.offset >= at:
            pieces.append(_decode(units, at, entity.offset))
            at = entity.offset + entity.length
            pieces.append(_marked(entity, _decode(units, entity.offset, at)))
    return ("".join(pieces) + _decode(units, at, len(units))).strip()


def _marked(entity: Entity, text: str) -> str:
    if entity.type == "text_link":
        return f"[{text}]({entity.url})"
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    if entity.type == "pre":
        return f"\n``{ticks}{entity.language}\n{text}\n``{ticks}\n"
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def _described(message: Message) -> str:
    if file := message.file:
        return f"[File: {file.file_name}]"
    if message.sticker:
        return f"[Sticker: {message.sticker.emoji}]"
    if message.poll:
        return f"[Poll: {message.poll.question} {' / '.join(option.text for option in message.poll.options)}]"
    if message.location:
        return f"[Location: {message.location.latitude}, {message.location.longitude}]"
    if message.contact:
        return f"[Contact: {message.contact.first_name}, {message.contact.phone_number}]"
    return _flattened(message.rich_message)


def _flattened(rich: object, gap: str = "") -> str:
    """Return the words of a rich message: a line for each block, item and table row."""
    if isinstance(rich, list):
        return gap.join(_flattened(part, " | " if gap else "") for part in rich)
    if isinstance(rich, dict):
        nested = [_flattened(rich.get(name), "\n") for name in ("blocks", "items", "cells")]
        return "\n".join(filter(None, [_flattened(rich.get("text")), *nested]))
    return rich if isinstance(rich, str) else ""


def _encode(text: str) -> bytes:
    return text.encode("utf-16-le", "replace")


def _decode(units: bytes, start: int, end: int) -> str:
    return units[2 * start : 2 * end].decode("utf-16-le", "replace")
