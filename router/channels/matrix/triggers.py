"""Turns a Matrix event into a trigger, once its sender and its room are known."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.matrix import events
from nightdesk.router.channels.matrix.accounts import SOURCE, Accounts, local_part, server_of
from nightdesk.router.channels.matrix.events import Content, Event, Relation
from nightdesk.router.channels.matrix.rooms import Room, State
from nightdesk.router.channels.payloads import json_object
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.settings.channels import Matrix
from nightdesk.shared.settings.main import Settings

_NAMED = 20  # mentions in one message


def ref(room: str, event: str) -> str:
    return f"{room}/{event}"


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    """Parse one event, as a client's "View source" shows it. It is taken to be in a private room, with `@nightdesk`."""
    body = json_object(payload)
    try:
        found, place = Event.model_validate(body), str(body["room_id"])
    except (ValidationError, KeyError):
        raise UnreadableError("This is not a Matrix event, which has `type`, `sender` and `room_id`") from None
    server = server_of(found.sender)
    accounts = Accounts(Settings.model_construct(matrix=Matrix.model_construct(servers=[server]), people={}))
    reader = Reader(f"@nightdesk:{server}", accounts, Room(State(place, []), spaces.private_space(SOURCE, place)))
    if found.type != events.MESSAGE:
        return [reader.other(found)]
    try:
        if (relation := Relation.of(found)).rel_type == "m.replace" and relation.event_id:
            original = Event(type=found.type, sender=found.sender, event_id=relation.event_id)
            return [reader.edit(found, original, Content.model_validate(found.content.get("m.new_content")))]
        return [reader.message(found, Content.model_validate(found.content))]
    except ValidationError:
        return [reader.unreadable(found)]


@dataclass(frozen=True)
class Reader:
    """Makes the triggers of one room."""

    me: str
    accounts: Accounts
    room: Room

    def message(self, event: Event, content: Content) -> Incoming:
        relation, state, bare = Relation.of(event), self.room.state, self._bare(event)
        accounts = content.mentioned(is_reply=relation.replies_to is not None)
        mentioned = self.me in accounts
        words, called = events.without_our_name(content.words, self.me, state.name_of(self.me), mentioned=mentioned)
        addressed = (called or self.room.partner is not None) and not content.is_automatic
        if addressed or words.startswith("!"):
            words = events.as_command(words)
        named = [account for account in accounts[:_NAMED] if account != self.me]
        return replace(
            bare,
            role="bot" if content.is_automatic and bare.role == "member" else bare.role,
            text="\n".join(filter(None, [words, *(f"[File: {file.name}]" for file in content.files)])),
            addressed=addressed,
            mentions={self.accounts.sender(each): state.name_of(each) or local_part(each) for each in named},
            # Another server may give any time that it likes.
            written_at=event.time if server_of(event.sender) == server_of(self.me) else None,
            address=self._address(event),
            ref=bare.key,
            parents=self._refs(relation.replies_to, relation.root),
        )

    def edit(self, event: Event, original: Event, content: Content) -> Incoming:
        key = ref(self.room.id, event.event_id)
        return replace(self.message(original, content), kind="edit", key=key, written_at=None)

    def answer(self, reaction: Event, asked: Event, command: str) -> Incoming:
        """Return the command that a reaction to our request for approval stands for."""
        root = Relation.of(asked).root
        where = replace(self._bare(reaction), thread=ref(self.room.id, root or asked.event_id))
        parents = self._refs(asked.event_id, root)
        return replace(where, text=command, addressed=True, address=self._address(asked), parents=parents)

    def other(self, event: Event) -> Incoming:
        """Return the trigger of an event that no model is to read."""
        bare = replace(self._bare(event), thread=self.room.id, kind="other")
        if event.type == events.REDACTION and event.redacted_id:
            return replace(bare, drop="deleted", ref=ref(self.room.id, event.redacted_id))
        if event.type == events.REACTION:
            return replace(bare, kind="reaction", text=Relation.of(event).key)
        if event.type == events.MEMBER:
            return replace(bare, kind="join", text=f"{event.state_key}: {event.content.get('membership')}")
        if event.type == events.ENCRYPTED:
            return replace(bare, drop="encrypted")
        return replace(bare, drop="unknown_event") if event.state_key is None else replace(bare, drop="room_notice")

    def unreadable(self, event: Event) -> Incoming:
        return replace(self.other(event), text="A message that is not in Matrix's form", drop="unreadable")

    def _bare(self, event: Event) -> Incoming:
        return Incoming(
            source=SOURCE,
            space=self.room.space,
            thread=ref(self.room.id, Relation.of(event).root or event.event_id),
            sender=self.accounts.sender(event.sender),
            name=self.room.state.name_of(event.sender),
            role=self.accounts.role(event.sender),
            text=event.type,
            addressed=False,
            key=ref(self.room.id, event.event_id),
            room=self.room.id,
            room_name=self.room.state.label,
            policy=self.room.settings,
            unheard="tell",
        )

    def _refs(self, *ids: str | None) -> list[str]:
        return [ref(self.room.id, each) for each in dict.fromkeys(ids) if each]

    def _address(self, event: Event) -> dict[str, Any]:
        """Return where to answer: in a thread, except that a DM is answered in line, as a conversation."""
        relation = Relation.of(event)
        in_line = self.room.partner or relation.rel_type  # no thread can begin at an event that has a relation
        root = relation.root or (None if in_line else event.event_id)
        return self.room.address | {"root": root, "message": event.event_id}
