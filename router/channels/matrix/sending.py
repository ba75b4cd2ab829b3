"""Sends answers, each once, and only to the readers that they were written for."""

import asyncio
from contextlib import suppress

from nightdesk.router.channels.base import Address, ChannelError, Outgoing
from nightdesk.router.channels.matrix import events, formatting
from nightdesk.router.channels.matrix.api import Api, Json, RefusedError
from nightdesk.router.channels.matrix.files import Files
from nightdesk.router.channels.matrix.rooms import Room, Rooms
from nightdesk.router.channels.matrix.triggers import ref
from nightdesk.router.channels.payloads import digest
from nightdesk.router.intake.incoming import Attachment

READERS_CHANGED = (
    "Who can read this room has changed since that was asked, so I'm not posting the answer here. "
    "Ask again if it is for everyone who is here now."
)


class Sending:
    def __init__(self, api: Api, rooms: Rooms) -> None:
        self._api, self._rooms, self._files = api, rooms, Files(api)

    async def deliver(self, message: Outgoing) -> None:
        """Send the parts that are left. Each has the same transaction id at every try, so none appears twice."""
        address, room = message.address, message.address["room"]
        answers = {events.REACTIONS[label]: command for label, command in message.buttons.items()}
        footer = ", ".join(f"{events.REACTIONS[label]} {label.lower()}" for label in message.buttons)
        texts = await asyncio.to_thread(
            formatting.parts, message.text, message.mentions, footer and f"Or react: {footer}"
        )
        parts: list[Json | Attachment] = [*texts, *message.files]
        for number, part in list(enumerate(parts, 1))[message.parts_sent :]:
            content = await self._files.upload(part) if isinstance(part, Attachment) else part
            await self._check_readers(address)
            offered = answers if number == len(texts) else {}
            notified = [each.account for each in message.mentions] if number == 1 else []
            # With the text in it, a new store's first message is not taken for a repeat of an old store's.
            transaction = digest(message.id, number, message.text, address.get("message"))
            sent = await self._api.send(room, _whole(content, address, notified, offered), transaction)
            await message.posted(ref(room, sent))
            with suppress(ChannelError):  # they only save people from looking for the emoji
                for key in offered:
                    await self.react(room, sent, key)

    async def react(self, room: str, event: str, key: str) -> None:
        relation = {"rel_type": "m.annotation", "event_id": event, "key": key}
        await self._api.send(room, {"m.relates_to": relation}, digest(event, key), events.REACTION)

    async def _check_readers(self, address: Address) -> None:
        room = await self._rooms.now(address["room"])
        if fault := refusal(room, address):
            if room and not room.state.is_encrypted and address.get("message"):
                notice = _whole({"msgtype": "m.text", "body": READERS_CHANGED}, address, [], {})
                with suppress(RefusedError):
                    await self._api.send(room.id, notice, digest("changed", address["message"]))
            raise ChannelError(fault, permanent=True)


def refusal(room: Room | None, address: Address) -> str | None:
    """Return why what is written for this address can't be posted in its room as that is now, or None."""
    if room is None:
        return f"I am not in {address['room']}"
    if room.state.is_encrypted:
        return f"{room.id} is encrypted"
    if room.may_hear(address):
        return None
    return f"Outsiders can read {room.id}: {room.outside}" if room.outside else f"{room.id} has gained readers"


def _whole(content: Json, address: Address, notified: list[str], answers: dict[str, str]) -> Json:
    """Add a message's place in its thread. With `m.mentions` there, no name in the text notifies anyone."""
    whole = content | {"m.mentions": {"user_ids": notified}, events.OURS: answers}
    if root := address.get("root"):
        reply = {"is_falling_back": True, "m.in_reply_to": {"event_id": address["message"]}}
        whole["m.relates_to"] = {"rel_type": "m.thread", "event_id": root, **reply}
    return whole
