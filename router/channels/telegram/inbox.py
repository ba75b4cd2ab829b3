"""Stores updates, however they arrived: gathers albums, fetches files, and remembers groups that changed their id."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub, with_unfetched
from nightdesk.router.channels.telegram.api import Api
from nightdesk.router.channels.telegram.parsing import Reader, typed
from nightdesk.router.channels.telegram.updates import File, Message
from nightdesk.router.intake.commands import COMMAND
from nightdesk.router.intake.incoming import MAX_FILES_BYTES, Attachment, Incoming

_ALBUM_SECONDS = 2  # nothing marks an album's last item, so it is whole once no other has come for this long
_FILES_SECONDS = 40  # Telegram gives up on a webhook's answer after 60
_MAX_FILE_BYTES = 20_000_000  # that a bot may download

# Names of cursors.
_FORMER = "former/"  # and a supergroup's id: the id that it had as a group
_ITEM = "item/"  # and a chat's and a message's id: an item of an album that may not be whole yet


class Inbox:
    def __init__(self, hub: Hub, api: Api) -> None:
        self._hub, self._api = hub, api
        self._closing: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def reader(self) -> Reader:
        cursors = await self._hub.cursors()
        former = {int(name.removeprefix(_FORMER)): old for name, old in cursors.items() if name.startswith(_FORMER)}
        return Reader(await self._api.me(), self._hub.person, self._hub.settings.telegram.rooms, former)

    async def take(self, raw: Mapping[str, Any]) -> None:
        """Store an update, or hold it if it is part of an album. A repeat changes nothing."""
        update = typed(raw)
        message = update and (update.message or update.edited_message)
        if update and update.message and update.message.media_group_id:
            name = f"{_ITEM}{update.message.chat.id}/{update.message.message_id}"
            await self._hub.accept(cursors={name: {"at": time.time(), "message": raw["message"]}})
            return
        if message:
            for album in await self._albums():
                if album[0] == message.chat.id:  # this may be a reply to it, or an edit of it
                    await self._close(album)
            if message.migrate_to_chat_id:
                await self.moved(message.chat.id, message.migrate_to_chat_id)
            if message.migrate_from_chat_id:
                await self.moved(message.migrate_from_chat_id, message.chat.id)
        reader = await self.reader()
        trigger = reader.update(raw)
        await self._hub.accept(*await self._completed(reader, trigger, [message]) if message else [trigger])
        if update and update.callback_query:
            with suppress(ChannelError):  # it only stops the button's spinner, and is refused for an old press
                await self._api.call(self._api.bot.answer_callback_query(update.callback_query.id), 5)

    async def moved(self, old: int, new: int) -> None:
        await self._hub.accept(cursors={f"{_FORMER}{new}": old})

    async def close_albums(self, heard_until: float) -> bool:
        """Make a trigger of each album that was whole by `heard_until`. Return whether any other is still held."""
        albums = await self._albums()
        for album, held in list(albums.items()):
            if all(item["at"] + _ALBUM_SECONDS < heard_until for item in held.values()):
                await self._close(album)
                del albums[album]
        return bool(albums)

    async def _close(self, album: tuple[int, str]) -> None:
        async with self._closing[album[0]]:
            if held := (await self._albums()).get(album):
                items = [Message.model_validate(item["message"]) for item in held.values()]
                items.sort(key=lambda item: item.message_id)
                reader = await self.reader()
                whole, *others = reader.album(items)
                triggers = await self._completed(reader, whole, items)
                await self._hub.accept(*triggers, *others, cursors=dict.fromkeys(held))

    async def _albums(self) -> dict[tuple[int, str], dict[str, Any]]:
        albums: dict[tuple[int, str], dict[str, Any]] = defaultdict(dict)
        for name, item in (await self._hub.cursors()).items():
            if name.startswith(_ITEM):
                albums[int(item["message"]["chat"]["id"]), item["message"]["media_group_id"]][name] = item
        return albums

    async def _completed(self, reader: Reader, trigger: Incoming, items: Sequence[Message]) -> list[Incoming]:
        """Return the trigger's history, and then the trigger with its files."""
        history, files = reader.history(items[0], trigger), reader.files(items)
        if COMMAND.fullmatch(trigger.text):  # a note about a file would make it no command
            files = []
        if not await self._hub.wants(trigger):
            return [with_unfetched(trigger, [file for item in items if (file := item.file)])]
        await self._hub.fetch_earlier(trigger, File, self._fetch)
        fetched, notes = await self._fetch(files)
        return [*history, replace(trigger, text="\n".join([trigger.text, *notes]), files=fetched)]

    async def _fetch(self, files: Sequence[File]) -> tuple[list[Attachment], list[str]]:
        """Return one message's files, and a note for each that was left out."""
        fetched, notes = [], []
        room, deadline = MAX_FILES_BYTES, time.monotonic() + _FILES_SECONDS
        for file in files:
            try:
                _check_size(file.file_size, room)
                content = await self._api.download(file.file_id, max(1, deadline - time.monotonic()))
                _check_size(len(content), room)
            except ChannelError as error:
                notes.append(f"[{file.file_name} was left out. {error}]")
            else:
                fetched.append(Attachment(file.file_name, content))
                room -= len(content)
        return fetched, notes


def _check_size(size: int, room: int) -> None:
    if size > _MAX_FILE_BYTES:
        raise ChannelError("Telegram gives bots no file over 20 MB")
    if size > room:
        raise ChannelError(f"One message's files may have {MAX_FILES_BYTES // 2**20} MiB in all")
