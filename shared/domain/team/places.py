"""Places where a member can have something posted, and what is asked in order to find one."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from nightdesk.shared.base import spaces
from nightdesk.shared.model.tools import ToolError


class PlaceError(ToolError):
    """A room or person that is unknown, ambiguous or out of reach. The message is fit for the asker to read."""

    @property
    def result(self) -> str:
        return f"Error: {self} Nothing was sent or arranged. Ask them, and don't guess."


class UnknownError(PlaceError):
    """A word with no # or @ that is no room or member. A `share` takes it for the name of a new thread."""


class Mention(BaseModel):
    model_config = ConfigDict(frozen=True)

    person: str  # as a trigger's `sender`
    account: str  # in the place's channel
    name: str


class Place(BaseModel):
    """A room, a person's direct messages or a thread. It is stored as JSON, so a new field needs a default."""

    model_config = ConfigDict(frozen=True)

    source: str
    space: str
    label: str  # completes "Posted in"
    address: dict[str, Any] = {}
    names: tuple[str, ...] = ()  # what people may call it
    room: str | None = None
    room_name: str | None = None
    thread: str | None = None  # its thread's name. With neither this nor `thread_id`, each post begins a thread
    thread_id: int | None = None
    person: str | None = None  # whose direct messages it is
    account: str | None = None  # theirs, in this channel
    mentions: tuple[Mention, ...] = ()
    own_readers: bool = False  # more may read it than its space's conversations, as on a forge
    doubt: str | None = None  # why the asker has to confirm that they meant it

    def but(self, **changes: object) -> "Place":
        return self.model_copy(update=changes)

    def is_same(self, other: "Place") -> bool:
        fields = {"source", "room", "thread", "thread_id", "person"}
        return self.model_dump(include=fields) == other.model_dump(include=fields)

    def is_called(self, name: str) -> bool:
        return plain(name) in map(plain, (self.label, *self.names))

    @property
    def described(self) -> str:
        return self.label + (f", mentioning {', '.join(each.name for each in self.mentions)}" if self.mentions else "")

    def new_readers(self, origin: str, asker: str) -> str | None:
        """Return who would read here what was said in the space `origin`, or None if it reaches nobody new."""
        if (self.space == origin and not self.own_readers) or self.person == asker:
            return None
        if spaces.is_public(self.space):
            return "outsiders can read"
        if origin == spaces.TEAM:
            return None
        return "the whole team can read" if self.space == spaces.TEAM else "is outside this private conversation"


@dataclass(frozen=True)
class Wish:
    """Where a request wants something posted, in a model's words."""

    request: int  # the id of a member's message, or of their schedule's reminder
    to: str
    mention: tuple[str, ...] = ()


# Asks the channels, so it is never called inside a transaction. It raises `PlaceError`.
FindPlace = Callable[[Wish], Awaitable[Place]]


def plain(name: str) -> str:
    """Return a room's or person's name in the form in which names are compared."""
    return name.strip().lstrip("#@").casefold()


def is_said(name: str, words: str) -> bool:
    """Return whether the name occurs in the words, with spaces or hyphens between its parts.

    A part of a longer name, such as `releases` in `releases-eu`, does not count.
    """
    parts = "[-_ ]+".join(map(re.escape, re.split("[-_ ]+", plain(name))))
    alone = rf"(?<![a-z0-9])(?<![a-z0-9][-_.]){parts}(?![-_.]?[a-z0-9])"
    return bool(plain(name)) and re.search(alone, words.casefold()) is not None
