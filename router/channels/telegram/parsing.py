"""Turns Telegram's updates into triggers."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.payloads import json_digest
from nightdesk.router.channels.telegram.updates import Chat, File, Message, Press, Update, User, content, mentions
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.spaces import private_space, public_space
from nightdesk.shared.settings.channels import OPEN, Policy, TelegramRoom

SOURCE = "telegram"

_COMMAND = re.compile(r"(/\w+)@(\w+)")
_LEADING_MENTION = re.compile(r"@(\w+)[\s,:]+(?=\S)")
_BUTTON = re.compile(r"/(approve|deny) \w+( always)?")


def load(payload: bytes) -> dict[str, Any]:
    try:
        update = json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"A Telegram update is JSON, and this is not: {error}") from None
    if not isinstance(update, dict) or not isinstance(update.get("update_id"), int):
        raise UnreadableError("This is not a Telegram update: it has no update_id")
    return update


def typed(raw: Mapping[str, Any]) -> Update | None:
    """Parse an update, or return None. An unreadable one must still be stored, or Telegram holds back the rest."""
    try:
        return Update.model_validate(raw)
    except ValidationError:
        return None


def ref(chat: int, message: int | str) -> str:
    return f"{chat}/{message}"


@dataclass(frozen=True)
class Reader:
    """Turns updates into triggers. By default everyone is a member, and any bot's name is taken for ours."""

    me: User | None = None
    person: Callable[[str], str | None] | None = None
    rooms: Mapping[str, TelegramRoom] = field(default_factory=dict)
    former: Mapping[int, int] = field(default_factory=dict)  # by a supergroup's id, the one that it had as a group

    @property
    def moved(self) -> dict[int, int]:
        """By a group's former id, the one that it has now."""
        return {old: new for new, old in self.former.items()}

    def update(self, raw: Mapping[str, Any]) -> Incoming:
        if (update := typed(raw)) is None:
            return self._noise(raw, None, drop="unreadable")
        if update.message:
            return self.message(update.message)
        if update.edited_message:
            return self._edit(update.edited_message)
        if (press := update.callback_query) and press.message and _BUTTON.fullmatch(press.data):
            return self._press(press, press.message)
        if update.message_reaction:
            return self._noise(raw, update.message_reaction.chat, kind="reaction")
        if update.my_chat_member:
            return self._noise(raw, update.my_chat_member.chat, kind="join")
        if post := update.channel_post or update.edited_channel_post:  # it has no author whom Telegram vouches for
            return self._noise(raw, post.chat, drop="channel_post")
        return self._noise(raw, None, drop="unknown_event")

    def message(self, message: Message) -> Incoming:
        own, text = ref(message.chat.id, message.message_id), content(message)
        if (mention := _LEADING_MENTION.match(text)) and self._is_us(mention[1]):
            text = text[mention.end() :]
        kind, drop = "message", None
        if command := _COMMAND.match(text):
            if self._is_us(command[2]):
                text = command[1] + text[command.end() :]
            else:
                drop = "other_bot"
        if message.quote and not text.startswith("/") and self._quotable(message):
            text = "".join(f"> {line}\n" for line in message.quote.text.splitlines()) + f"\n{text}"
        if self._is_ours(message):
            kind = "echo"
        elif message.new_chat_members or message.left_chat_member:
            kind = "join"
        elif message.is_automatic_forward:
            drop = "channel_post"
        elif message.migrate_to_chat_id or message.migrate_from_chat_id:
            drop = "migration"
        elif not text:
            drop = "unknown_event"
        called = message.chat.type == "private" or mentions(message, self._is_us) or self._is_ours(message.parent)
        return replace(
            self._by(message.sender_chat or message.user, message),
            kind=kind,
            drop=drop,
            text=text,
            addressed=called and kind == "message" and not drop,
            key=f"{own}/{message.date}",  # another bot counts its messages from 1 again
            ref=own,
            written_at=message.edit_date or message.date,
            relayed=message.via_bot is not None,
        )

    def album(self, items: Sequence[Message]) -> list[Incoming]:
        """Return one trigger for the album, then a dropped one per other item, so a reply to any finds the thread."""
        captions = [self.message(item) for item in items if item.caption]
        first = next((each for each in captions if each.addressed), (captions or [self.message(items[0])])[0])
        whole = replace(first, text="\n".join(each.text for each in captions) or first.text)
        others = [each for each in map(self.message, items) if each.key != first.key]
        return [whole, *(replace(each, drop="album_item", addressed=False) for each in others)]

    def history(self, message: Message, trigger: Incoming) -> list[Incoming]:
        """Return the message that this one answers, as history. That is all that a bot can read of a chat's past."""
        if not message.parent or self._is_ours(message.parent) or not (quoted := self.message(message.parent)).text:
            return []
        place: dict[str, Any] = {"thread": trigger.thread, "room": trigger.room, "parents": trigger.parents[1:]}
        return [replace(quoted, **place, key=f"history/{quoted.key}", drop="history", addressed=False, unheard=None)]

    def files(self, items: Sequence[Message]) -> list[File]:
        """Return the messages' files and that of the message answered, as "look at this" often means that one."""
        quoted = items[0].parent if self._quotable(items[0]) and not self._is_ours(items[0].parent) else None
        return [file for message in (*items, quoted) if message and (file := message.file)]

    def room(self, chat: int) -> TelegramRoom:
        return self.rooms.get(str(chat)) or self.rooms.get(str(self.former.get(chat))) or TelegramRoom()

    def is_public(self, chat: Chat) -> bool:
        return chat.type != "private" and (bool(chat.username) or self.room(chat.id).public)

    def _edit(self, message: Message) -> Incoming:
        edit = self.message(message)
        return replace(
            edit,
            kind="edit" if edit.kind == "message" else edit.kind,
            key=f"{edit.ref}/edit/{message.edit_date}/{json_digest(edit.text, 16)}",
            drop="live_location" if message.location else edit.drop,
        )

    def _press(self, press: Press, message: Message) -> Incoming:
        pressed = self._by(press.user, message)
        parents = [ref(message.chat.id, message.message_id), *pressed.parents]
        return replace(pressed, text=press.data, addressed=True, key=f"press/{press.id}", parents=parents)

    def _by(self, author: User | Chat | None, message: Message) -> Incoming:
        """Return a trigger with no text from this author, in the message's chat and thread."""
        chat, parent = message.chat, message.parent
        # Outside a forum's topics, `message_thread_id` is the start of a chain of replies.
        root = message.message_thread_id if parent and not message.is_topic_message else None
        start = parent or message
        parents = dict.fromkeys(ref(chat.id, each) for each in (parent and parent.message_id, root) if each)
        account = str((author or chat).id)
        if isinstance(author, User):
            member = not author.is_bot and (self.person is None or self.person(account) is not None)
            bot = author.is_bot
        else:  # an anonymous administrator, or anyone who writes in a channel's name
            member, bot = False, self.person is None
        return Incoming(
            source=SOURCE,
            space=self.space(chat),
            thread=ref(chat.id, root or start.media_group_id or start.message_id),
            room=f"{chat.id}/{message.topic}" if message.topic else str(chat.id),
            room_name=None if chat.type == "private" else chat.name,
            sender=self._sender(account) if member else f"{SOURCE}:{account}",
            role="member" if member else "bot" if bot else "outsider",
            name=(author or chat).name,
            text="",
            addressed=False,
            policy=self._policy(chat),
            address={
                "chat": chat.id,
                "topic": message.topic,
                "message": message.message_id,
                "public": self.is_public(chat),
            },
            parents=list(parents),
            unheard="tell" if isinstance(author, User) else None,
        )

    def _noise(
        self, raw: Mapping[str, Any], chat: Chat | None, *, kind: str = "message", drop: str | None = None
    ) -> Incoming:
        return Incoming(
            source=SOURCE,
            space=self.space(chat) if chat else private_space(SOURCE, "updates"),
            thread=str(chat.id) if chat else "updates",
            sender=SOURCE,
            role="bot",
            text=", ".join(name for name in raw if name != "update_id"),
            addressed=False,
            kind=kind,
            drop=drop,
            key=f"update/{json_digest(raw, 16)}",  # ids alone may repeat, since they restart at random
        )

    def space(self, chat: Chat) -> str:
        if chat.type == "private":
            return f"private:{self._sender(str(chat.id))}"
        place = str(self.former.get(chat.id, chat.id))
        if self.is_public(chat):
            return public_space(SOURCE, place)
        return self.room(chat.id).space or private_space(SOURCE, place)

    def _policy(self, chat: Chat) -> Policy:
        if self.person is None:
            return OPEN
        return Policy() if chat.type == "private" else self.room(chat.id)

    def _quotable(self, message: Message) -> bool:
        """Return whether the message answered may be quoted. An outsider's may be only where outsiders are heard."""
        if (parent := message.parent) is None:
            return False
        quoted = self._by(parent.sender_chat or parent.user, parent)
        return quoted.role != "outsider" or quoted.policy.public

    def _sender(self, account: str) -> str:
        return (self.person and self.person(account)) or f"{SOURCE}:{account}"

    def _is_us(self, username: str) -> bool:
        return username.lower() == str(self.me.username).lower() if self.me else username.lower().endswith("bot")

    def _is_ours(self, message: Message | None) -> bool:
        return bool(self.me and message and message.user and message.user.id == self.me.id)
