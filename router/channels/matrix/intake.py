"""Takes a room's events in: finds who could read each, fetches its files and its thread's past, and stores it."""

import asyncio
import logging
from dataclasses import replace

from mautrix.api import Path
from pydantic import BaseModel, ValidationError

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.hub import Hub, with_unfetched
from nightdesk.router.channels.matrix import events
from nightdesk.router.channels.matrix.accounts import Accounts
from nightdesk.router.channels.matrix.api import Api, RefusedError
from nightdesk.router.channels.matrix.events import Content, Event, File, Relation
from nightdesk.router.channels.matrix.files import Files
from nightdesk.router.channels.matrix.rooms import Room, Rooms, State
from nightdesk.router.channels.matrix.triggers import Reader, ref
from nightdesk.router.intake.commands import COMMAND
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Alias, Trigger

log = logging.getLogger(__name__)

_HISTORY = 50
_HISTORY_SECONDS = 20
_FOR_A_SESSION = ("stop", "resume", "approve", "deny")


class _Related(BaseModel):
    chunk: list[Event]


class Intake:
    def __init__(self, hub: Hub, api: Api, accounts: Accounts, rooms: Rooms) -> None:
        self._hub, self._api, self._accounts, self._rooms = hub, api, accounts, rooms
        self._files = Files(api)
        self._states: dict[str, State] = {}  # as of the last event that was taken in each room

    def forget(self, room: str | None = None) -> None:
        """Forget the state of one room, or of all, because the next event may not follow the last."""
        self._states = {each: state for each, state in self._states.items() if room not in (None, each)}

    async def take(self, room: str, event: Event) -> None:
        """Store an event, or raise `ChannelError`. A repeat changes nothing.

        Its space goes by who could read the room when it was sent, which after downtime may be long ago.
        """
        if event.state_key is not None:
            self.forget(room)
        elif event.sender != await self._api.me() and not event.is_redacted:
            try:
                if room not in self._states:
                    state = (await self._rooms.at(room, event.event_id))[1]
                    self._states[room] = state
                await self._take(await self._reader(self._states[room]), event)
            except RefusedError as error:
                log.warning("matrix: %s was passed over: %s", ref(room, event.event_id), error)

    async def _reader(self, state: State) -> Reader:
        return Reader(await self._api.me(), self._accounts, await self._rooms.judged(state))

    async def _take(self, reader: Reader, event: Event) -> None:
        try:
            if event.type == events.MESSAGE and reader.room.state.is_encrypted:
                await self._hub.accept(replace(reader.other(event), drop="encrypted"))
            elif event.type == events.MESSAGE and Relation.of(event).rel_type == "m.replace":
                await self._edit(reader, event)
            elif event.type == events.MESSAGE:
                content = Content.model_validate(event.content)
                incoming = await self._placed(reader.room, reader.message(event, content))
                await self._store(reader, event, incoming, content.files)
            elif event.type == events.REACTION:
                await self._hub.accept(await self._answer(reader, event) or reader.other(event))
            elif event.type == events.REDACTION:
                await self._redaction(reader, event)
            else:
                await self._hub.accept(reader.other(event))
        except ValidationError:
            await self._hub.accept(reader.unreadable(event))

    async def _store(self, reader: Reader, event: Event, incoming: Incoming, files: list[File]) -> None:
        if not await self._hub.wants(incoming):
            return await self._hub.accept(with_unfetched(incoming, files))
        if history := await self._history(reader, event):
            await self._hub.accept(*history)
        await self._hub.fetch_earlier(incoming, File, self._files.fetch)
        fetched, notes = await self._files.fetch(files)
        return await self._hub.accept(replace(incoming, files=fetched, text="\n".join([incoming.text, *notes])))

    async def _edit(self, reader: Reader, event: Event) -> None:
        """Store an edit in its message's space. Servers let anyone send one, so it counts only from the author."""
        content = Content.model_validate(event.content.get("m.new_content"))
        original, state = await self._rooms.at(reader.room.id, Relation.of(event).event_id or event.event_id)
        if original.sender != event.sender:
            await self._hub.accept(replace(reader.other(event), drop="edited_by_other"))
        elif original.type != events.MESSAGE or Relation.of(original).rel_type == "m.replace":
            await self._hub.accept(reader.unreadable(event))
        elif not original.is_redacted:
            reader = await self._reader(state)
            await self._store(reader, original, reader.edit(event, original, content), content.files)

    async def _redaction(self, reader: Reader, event: Event) -> None:
        """Store a deletion. If only an edit was deleted, its message goes back to what it said before."""
        deletion = reader.other(event)
        if edited := await self._hub.read(_message_edited_by, deletion.ref):
            original, state = await self._rooms.at(reader.room.id, edited)
            if not original.is_redacted:
                edit = (await self._reader(state)).edit(event, original, original.latest_content())
                return await self._hub.accept(replace(edit, addressed=False))
        return await self._hub.accept(deletion)

    async def _answer(self, reader: Reader, event: Event) -> Incoming | None:
        relation = Relation.of(event)
        key = relation.key.removesuffix("\ufe0f")  # which some clients add to an emoji
        if relation.rel_type != "m.annotation" or key not in events.REACTIONS.values() or not relation.event_id:
            return None
        asked = await self._event(reader.room.id, relation.event_id)
        command = asked.sender == reader.me and asked.content.get(events.OURS, {}).get(key)
        return await self._placed(reader.room, reader.answer(event, asked, command)) if command else None

    async def _placed(self, room: Room, incoming: Incoming) -> Incoming:
        command = COMMAND.fullmatch(incoming.text)
        if command and command[1].lower() in _FOR_A_SESSION and incoming.role == "member" and incoming.parents:
            return await self._hub.read(_with_its_session, room, incoming)
        return incoming

    async def _event(self, room: str, event: str) -> Event:
        return await self._api.get(Event, Path.v3.rooms[room].event[event])

    async def _history(self, reader: Reader, event: Event) -> list[Incoming]:
        """Return triggers for the thread's messages, and the one replied to, from before we were invited.

        What we can see of that time, everyone in the room can. Later messages have their spaces already, and some of
        today's readers may be barred from them.
        """
        relation, room, found = Relation.of(event), reader.room.id, list[Event]()
        try:
            async with asyncio.timeout(_HISTORY_SECONDS):
                for each in filter(None, dict.fromkeys([relation.root, relation.replies_to])):
                    found.append(await self._event(room, each))
                if relation.root and _is_before_us(found[0]):
                    thread = Path.v1.rooms[room].relations[relation.root]["m.thread"]
                    found += (await self._api.get(_Related, thread, limit=str(_HISTORY))).chunk
        except (ChannelError, TimeoutError) as error:
            log.warning("matrix: the history of %s is incomplete: %s", ref(room, event.event_id), error)
        earlier = sorted(filter(_is_before_us, found), key=lambda each: each.time)
        return [trigger for each in earlier if (trigger := _as_history(reader, each))]


def _is_before_us(event: Event) -> bool:
    return event.unsigned.get("membership") == "leave"


def _as_history(reader: Reader, event: Event) -> Incoming | None:
    try:
        content = event.latest_content()
    except ValidationError:  # as when it was deleted
        return None
    incoming = with_unfetched(reader.message(event, content), content.files)
    return replace(incoming, drop="history", key=f"history/{incoming.key}", addressed=False)


def _with_its_session(tx: Tx, source: str, room: Room, incoming: Incoming) -> Incoming:
    """Move a command to the space of its thread's session, which is not the room's if the readers have changed since.

    The answer keeps that thread's address, and so reaches no new reader. A newcomer's command stays where it is.
    """
    with tx.everywhere():
        threads = [each.thread for each in tx.rows(Alias, source=source, ref=list(incoming.parents))]
        live = [(thread, session) for thread in threads if thread.room == room.id and (session := thread.live_session)]
        if any(thread.space == room.space for thread, _ in live):
            return incoming
        for thread, session in live:
            if thread.via == source and (session.requester == incoming.sender or room.may_hear(thread.address)):
                return replace(incoming, space=thread.space, thread=thread.name, address=thread.address)
    return incoming


def _message_edited_by(tx: Tx, source: str, key: str | None) -> str | None:
    with tx.everywhere():
        edit = tx.first(Trigger, source=source, key=key, kind="edit") if key else None
        return edit.address.get("message") if edit else None
