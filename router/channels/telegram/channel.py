"""The Telegram channel, which hears by long polling or by webhook."""

import asyncio
import hmac
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from telegram import InlineKeyboardButton, InlineKeyboardMarkup, LinkPreviewOptions, ReplyParameters
from telegram.constants import FileSizeLimit, ParseMode, ReactionEmoji

from nightdesk.router.channels.base import (
    Address,
    Asker,
    Channel,
    ChannelError,
    Hook,
    Outgoing,
    Someone,
    UnverifiedError,
)
from nightdesk.router.channels.hub import Hub
from nightdesk.router.channels.telegram import formatting, places
from nightdesk.router.channels.telegram.api import UPDATES, Api, MovedError
from nightdesk.router.channels.telegram.inbox import Inbox
from nightdesk.router.channels.telegram.parsing import Reader, load, ref
from nightdesk.router.channels.telegram.updates import Chat
from nightdesk.router.intake.incoming import Attachment, Incoming
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.domain.team.places import Place
from nightdesk.shared.settings.main import Settings

_HOOK_PATH = "/hooks/telegram"
_CHAT_ID = re.compile(r"-?[1-9][0-9]{0,18}")
_PART_SECONDS = 1  # between the parts of an answer: Telegram's rate for one chat
_UPLOAD_SECONDS = 120
_RETRY_SECONDS = 180  # Telegram tries a failing webhook again sooner, so an older error is past


def open_channel(hub: Hub) -> Channel | None:
    settings = hub.settings.telegram
    if settings.token is None:
        if settings.webhook_secret:
            raise UserError("telegram.webhook_secret is set, but telegram.token is not")
        return None
    _check_settings(hub.settings, settings.token.get_secret_value())
    return Telegram(hub, Api(settings.api_url, settings.token.get_secret_value()))


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    return [Reader().update(load(payload))]


class Telegram(Channel):
    can_mention = True

    def __init__(self, hub: Hub, api: Api) -> None:
        self._hub, self._api, self._bot, self._inbox = hub, api, api.bot, Inbox(hub, api)
        self._settings = hub.settings.telegram
        self._secret = secret.get_secret_value() if (secret := self._settings.webhook_secret) else None
        self.takes_hooks = self._secret is not None
        self._hook_url = str(url).rstrip("/") + _HOOK_PATH if (url := hub.settings.public_url) else None

    def screen(self, headers: Mapping[str, str]) -> None:
        given = headers.get("x-telegram-bot-api-secret-token", "")
        if not self._secret or not hmac.compare_digest(given.encode(), self._secret.encode()):
            raise UnverifiedError("X-Telegram-Bot-Api-Secret-Token is missing or wrong")

    async def receive(self, hook: Hook) -> None:
        self.screen(hook.headers)
        await self._inbox.take(load(hook.body))

    async def listen(self) -> None:
        await self._api.me()
        await (self._watch_hook() if self._secret else self._poll())

    async def _poll(self) -> None:
        """Poll for updates. An offset confirms all updates before it, so it is sent only once those are stored.

        The offset is sent once and then forgotten, because after a quiet week ids start again at random, perhaps below
        it.
        """
        if await self._has_own_webhook():  # left from when `webhook_secret` was set
            await self._api.call(self._bot.delete_webhook())
        offset, wait = None, 0
        while True:
            asked_at = time.time()
            updates = await self._api.updates(offset, wait, 2 * self._settings.poll_seconds + 3)
            await self._hub.report(None)
            for update in updates:
                await self._inbox.take(update)
            offset = updates[-1]["update_id"] + 1 if updates else None
            wait = 1 if await self._inbox.close_albums(asked_at) else self._settings.poll_seconds

    async def _has_own_webhook(self) -> bool:
        """Return whether our own webhook is in polling's way. Raise if another program's is: we must not remove it."""
        url = (await self._api.call(self._bot.get_webhook_info())).url
        if url and not url.endswith(_HOOK_PATH):
            raise ChannelError(
                f"This Telegram bot sends its updates to {urlsplit(url).hostname}. "
                "Give Nightdesk a bot of its own, or remove that webhook with deleteWebhook"
            )
        return bool(url)

    async def _watch_hook(self) -> None:
        """Set the webhook, then report its faults and close albums. Telegram itself resends failures for a day."""
        if self._hook_url:
            await self._api.call(
                self._bot.set_webhook(self._hook_url, allowed_updates=UPDATES, secret_token=self._secret)
            )
        while True:
            hook = await self._api.call(self._bot.get_webhook_info())
            if self._hook_url and hook.url != self._hook_url:
                raise ChannelError("Another program changed this Telegram bot's webhook")
            problem, failed_at = None, hook.last_error_date.timestamp() if hook.last_error_date else 0
            if not hook.url:
                problem = "Telegram has no webhook for this bot. Set public_url, or unset telegram.webhook_secret"
            elif hook.pending_update_count and time.time() - failed_at < _RETRY_SECONDS:
                problem = f"Telegram can't deliver to the webhook: {hook.last_error_message}"
            await self._hub.report(problem)
            for _ in range(self._settings.poll_seconds):
                await self._inbox.close_albums(time.time())
                await asyncio.sleep(1)

    async def acknowledge(self, incoming: Incoming) -> None:
        if address := incoming.address:
            try:
                await self._api.call(
                    self._bot.set_message_reaction(address["chat"], address["message"], ReactionEmoji.EYES)
                )
            except ChannelError as error:
                if not error.permanent:
                    raise
                # A group can forbid reactions.
                await self._api.call(self._bot.send_chat_action(address["chat"], "typing", address["topic"]))

    def address_of(self, place: str) -> Address:
        chat, _, topic = place.partition("/")
        if not _CHAT_ID.fullmatch(chat) or not re.fullmatch("[0-9]{0,10}", topic):
            raise UserError(f"{place} is not a Telegram chat's id, as in telegram:-1001234567890")
        if (room := self._settings.rooms.get(chat)) and room.public:
            raise UserError(f"the Telegram group {chat} is public, and what is said at home is for the team")
        return {"chat": int(chat), "topic": int(topic) if topic else None, "message": None, "public": False}

    async def deliver(self, message: Outgoing) -> None:
        texts = await asyncio.to_thread(formatting.parts, message.text, message.mentions)
        parts = [*texts, *map(_sendable, message.files)]
        address = await self._current(message.address)
        for number, part in list(enumerate(parts))[message.parts_sent :]:
            if number > message.parts_sent:
                await asyncio.sleep(_PART_SECONDS)
            buttons = message.buttons if number == len(texts) - 1 else {}
            sent = await self._send(address if number == 0 else {**address, "message": None}, part, buttons)
            await message.posted(ref(address["chat"], sent))

    async def rooms(self, name: str, asker: Asker) -> list[Place]:
        return await places.groups(self._hub, self._api, await self._inbox.reader(), name, asker)

    async def people(self, name: str, address: Address) -> list[Someone]:
        return await places.people(self._hub, self._api, name)

    async def direct(self, account: str) -> Place:
        return await places.direct(self._hub, self._api, account)

    async def has_reader(self, address: Address, account: str) -> bool:
        chat = int(address["chat"])
        return await places.has(self._api, (await self._inbox.reader()).moved.get(chat, chat), account)

    async def _current(self, address: Address) -> Address:
        """Return the address with its group's present id. Refuse a private conversation in a group now public."""
        if address["chat"] > 0:  # a person
            return address
        reader = await self._inbox.reader()
        for new, old in reader.former.items():
            if old == address["chat"]:
                address = {**address, "chat": new, "message": None}  # its messages are numbered anew
        if not address["public"]:
            with suppress(MovedError):  # sending says the same, and remembers it
                found = await self._api.call(self._bot.get_chat(address["chat"]))
                if reader.is_public(Chat(id=found.id, type=found.type, username=found.username)):
                    cause = f"The Telegram chat {found.id} is public, and this conversation is not"
                    raise ChannelError(cause, permanent=True)
        return address

    async def _send(self, address: Address, part: str | Attachment, buttons: Mapping[str, str]) -> int:
        chat, topic = address["chat"], address["topic"]
        reply = ReplyParameters(address["message"], allow_sending_without_reply=True) if address["message"] else None
        if isinstance(part, Attachment):
            request = self._bot.send_document(
                chat, part.content, filename=part.name, message_thread_id=topic, reply_parameters=reply
            )
        else:
            request = self._bot.send_message(
                chat,
                part,
                ParseMode.HTML,
                message_thread_id=topic,
                reply_parameters=reply,
                reply_markup=_keyboard(buttons) if buttons else None,
                link_preview_options=LinkPreviewOptions(is_disabled=True),  # or Telegram would fetch a model's links
            )
        try:
            return (await self._api.call(request, _UPLOAD_SECONDS if isinstance(part, Attachment) else 30)).message_id
        except MovedError as moved:
            await self._inbox.moved(chat, moved.chat)  # for the next try
            raise

    async def check(self) -> str:
        me = await self._api.call(self._bot.get_me())
        if not self._secret:
            await self._has_own_webhook()
        if me.can_read_all_group_messages:
            return me.name
        return f"{me.name} (privacy mode is on: it hears no mentions in groups where it is not an administrator)"

    async def close(self) -> None:
        await self._api.close()


def _keyboard(buttons: Mapping[str, str]) -> InlineKeyboardMarkup:
    row = [InlineKeyboardButton(label, callback_data=command) for label, command in buttons.items()]
    return InlineKeyboardMarkup([row])


def _sendable(file: Attachment) -> str | Attachment:
    """Return the file, or a note in its place if Telegram would refuse it."""
    if 0 < len(file.content) <= FileSizeLimit.FILESIZE_UPLOAD:
        return file
    why = "over the 50 MB that Telegram takes" if file.content else "empty"
    return formatting.escape(f"{file.name} was not sent: it is {why}.")


def _check_settings(settings: Settings, token: str) -> None:
    if not re.fullmatch(r"[0-9]+:[A-Za-z0-9_-]+", token):
        raise UserError("telegram.token is not a token from @BotFather, which is digits, a colon, and letters")
    secret = settings.telegram.webhook_secret
    if secret and not re.fullmatch(r"[A-Za-z0-9_-]{1,256}", secret.get_secret_value()):
        raise UserError("telegram.webhook_secret may have up to 256 of A-Z, a-z, 0-9, _ and -")
    for name, room in settings.telegram.rooms.items():
        if not (_CHAT_ID.fullmatch(name) and name.startswith("-")):
            raise UserError(f'telegram.rooms."{name}" must be named by a group\'s id, as in "-1001234567890"')
        if room.public and room.space:
            raise UserError(f'telegram.rooms."{name}" is public, so it can\'t be in the space {room.space}')
    for person, identities in settings.people.items():
        for source, _, account in (identity.partition(":") for identity in identities):
            if source == "telegram" and not re.fullmatch("[1-9][0-9]*", account):
                raise UserError(
                    f"people.{person} has telegram:{account}, but usernames can change hands. Use the account's "
                    "number, which the bot tells whoever writes to it"
                )
