"""What every channel is: it verifies what arrives, parses it to triggers, and delivers what the agent says.

The module `channel` in a channel's folder has two public names. `open_channel(hub)` returns its `Channel`, or None if
it is not set up, and raises `UserError` if it is set up wrongly. `parse(payload, event)` returns a payload's triggers
with no settings and no network, so it takes each person for a member, which `receive` then corrects; `event` is a
forge's event header. A channel whose payload spans many days has `parse_between(payload, start, end)` instead,
and `webhook` has none, since its settings say how to parse.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from nightdesk.router.intake.incoming import Attachment, Incoming
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.domain.team.places import Mention, Place
from nightdesk.shared.domain.work.messages import API

if TYPE_CHECKING:
    from nightdesk.router.channels.hub import Hub

Address = Mapping[str, Any]


def channel_module(name: str) -> ModuleType:
    """Import a channel's module. Its libraries are large, so do this only once the channel is needed."""
    return importlib.import_module(f"{__package__}.{name}.channel")


class UnverifiedError(Exception):
    """A wrong or missing signature, or a stale timestamp. The sender gets 401, and nothing is stored."""


class UnreadableError(UserError):
    """A payload that is not in its service's format. The sender gets 400."""


class ChannelError(Exception):
    """The service failed or refused. The message is shown to people and models, so it holds no credential."""

    def __init__(self, cause: str, *, permanent: bool = False, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.permanent, self.retry_after = permanent, retry_after


class NeedsApprovalError(ChannelError):
    """Outsiders would read a message not written for them, so a member is asked. The error's text names the readers."""


class CredentialsError(ChannelError):
    """The service refuses our token or login. Outgoing messages wait, however long it takes to replace it."""


@dataclass(frozen=True)
class Hook:
    """One request to `/hooks/SOURCE`."""

    headers: Mapping[str, str]  # by lower-case name
    body: bytes = field(repr=False)


@dataclass(frozen=True)
class Outgoing:
    """A message to deliver. A channel that sends it in one part, with no replies by id, can ignore `posted`."""

    id: str  # unique in this store, and the same at each try
    address: Address
    text: str  # Markdown
    files: Sequence[Attachment]
    approval: str | None  # the id of the approval that it asks for
    parts_sent: int  # by earlier tries, which this one skips
    posted: Callable[[str | None], Awaitable[None]]  # call after each part, with its `ref` if it can be replied to
    approved: bool = False  # a member has let outsiders read it
    standing: bool = False  # the approval can also be granted for good, by `/approve ID always`
    mentions: Sequence[Mention] = ()  # to notify, before the text. Nothing in the text itself may notify anyone

    @property
    def buttons(self) -> dict[str, str]:
        """Return the approval's buttons: each label, and the command that pressing it sends."""
        if not self.approval:
            return {}
        always = {"Always": f"/approve {self.approval} always"} if self.standing else {}
        return {"Approve": f"/approve {self.approval}", **always, "Deny": f"/deny {self.approval}"}


@dataclass(frozen=True)
class Asker:
    """A member who looks for a room."""

    space: str  # where they ask
    accounts: Sequence[str]  # theirs, in the channel that is asked


@dataclass(frozen=True)
class Someone:
    sender: str
    name: str  # what they call themself
    profile: str | None = None  # a web address at which to see who they are

    @property
    def label(self) -> str:
        """Their name, with what tells them from someone who has taken the same."""
        proof = [each for each in (self.sender, self.profile) if each not in (None, self.name)]
        return f"{headline(self.name, 80)} ({', '.join(map(str, proof))})" if proof else self.name


class Channel:
    """The base class of every channel. A channel overrides only the methods that its service supports."""

    takes_hooks = False  # whether `/hooks/NAME` is served, by `screen` and `receive`
    listens_to_the_end = False  # whether `listen` goes on in a router that is shutting down, beside its successor's
    max_hook_bytes: ClassVar[int] = 2**20
    can_mention: ClassVar[bool] = False  # whether `deliver` heeds `Outgoing.mentions`

    def __init__(self, hub: "Hub") -> None:
        self._hub = hub

    def named(self, name: str) -> "Channel | None":
        """Return the part of this channel that takes webhooks at `/hooks/SOURCE/NAME`."""
        return None

    def screen(self, headers: Mapping[str, str]) -> None:
        """Raise `UnverifiedError` if the headers alone show a webhook to be unverified, so its body is never read."""

    async def receive(self, hook: Hook) -> Mapping[str, Any] | None:
        """Verify, parse and store a webhook. Return the JSON to answer with, if any. `ChannelError` becomes a 503."""
        raise UnverifiedError("this channel takes no webhooks")

    async def listen(self) -> None:
        """Connect or poll, and catch up on what was missed. It runs in one router at a time.

        Return if there is nothing to do. After a `ChannelError`, which is shown as the channel's problem until
        `Hub.report` clears it, this is called again.
        """

    async def acknowledge(self, incoming: Incoming) -> None:
        """Show the sender that a request was taken, such as with a reaction. A `ChannelError` is only logged."""

    def address_of(self, place: str) -> Address:
        """Return the home thread's address. `place` is what follows the colon in the setting `home`."""
        raise UserError("this channel can't be the home thread")

    async def deliver(self, message: Outgoing) -> None:
        """Send the whole message, or raise `ChannelError`, after which the outbox waits and tries again."""
        raise ChannelError("this channel carries no answers", permanent=True)

    async def rooms(self, name: str, asker: Asker) -> list[Place]:
        """Return the rooms of this name that we can post in, without private ones that the asker is not in."""
        return []

    async def people(self, name: str, address: Address) -> list[Someone]:
        """Return the members who go by this name, which is in lower case. `address` is where they are spoken of."""
        return []

    async def author(self, address: Address) -> Someone | None:
        """Return who wrote the issue or pull request at this address."""
        return None

    async def direct(self, account: str) -> Place:
        """Return a member's direct messages, or raise a permanent `ChannelError` that says why there are none."""
        raise ChannelError("this channel has no direct messages", permanent=True)

    async def has_reader(self, address: Address, account: str) -> bool:
        """Return whether the account is in the room at this address, as far as the channel can tell."""
        return True

    async def check(self) -> str | None:
        """Try the credentials without posting anything. Return the account that the service knows us as."""
        return None

    async def close(self) -> None:
        """Release connections."""


@dataclass(frozen=True)
class Remote:
    url: str  # for git, without credentials
    authorization: str = field(repr=False)  # the header's value for git's requests
    default_branch: str
    public: bool  # people outside the team can read it
    world: bool = False  # anyone can, and not only those with an account there
    id: int = 0  # the forge's, which tells it from an earlier repository at the same address


@dataclass(frozen=True)
class Followed:
    """A pull request that a session owns."""

    repository: str
    number: int
    idle: float  # the seconds since that session last acted


class Forge(Channel, ABC):
    """A channel that also hosts repositories, named as in the settings. Each method may raise `ChannelError`."""

    @abstractmethod
    async def remote(self, repository: str) -> Remote: ...

    @abstractmethod
    def space_of(self, repository: str) -> str:
        """Return the space that the repository is granted to."""

    @abstractmethod
    async def guests(self, repository: str) -> str | None:
        """Return a sentence naming the outsiders who can read a private repository, or None if there are none."""

    @abstractmethod
    async def ci_log(self, repository: str, run: str, job: str | None = None, line: int | None = None) -> str:
        """Return the log of a run's failed steps, or one job's log from `line` on. `run` is as in a CI trigger."""


@dataclass(frozen=True)
class Destination:
    source: str
    address: Address


STORED = Destination(API, {})
