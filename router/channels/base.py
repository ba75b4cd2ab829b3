"""What every channel is: it verifies what arrives, parses it to triggers, and delivers what the agent says.

A channel's module has two public names. `open_channel(hub)` returns its `Channel`, or None if it is not set up, and
raises `UserError` if it is set up wrongly. `parse(payload, event)` returns a payload's triggers with no settings and
no network, every sender a member or a bot; `event` is a forge's event header.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nightdesk.router.incoming import Attachment, Incoming
from nightdesk.shared.errors import UserError

Address = Mapping[str, Any]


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
    """Outsiders would read a message that was not written for them. The text says who, and a member is asked."""


class CredentialsError(ChannelError):
    """The service refuses our token or login. Answers wait, however long it takes to replace that."""


@dataclass(frozen=True)
class Hook:
    """One request to `/hooks/SOURCE`."""

    headers: Mapping[str, str]  # by lower-case name
    body: bytes = field(repr=False)


@dataclass(frozen=True)
class Outgoing:
    id: str  # unique in this store, and the same at each try
    address: Address
    text: str  # Markdown
    files: Sequence[Attachment]
    approval: str | None  # what it asks for
    parts_sent: int  # by earlier tries, which this one skips
    posted: Callable[[str | None], Awaitable[None]]  # to call after each part, with its `ref` if it can be replied to
    approved: bool = False  # a member has let outsiders read it
    standing: bool = False  # what it asks for can be approved from then on, by `/approve ID always`

    @property
    def buttons(self) -> dict[str, str]:
        """The label of each answer to its request, and the message that this stands for."""
        if not self.approval:
            return {}
        always = {"Always": f"/approve {self.approval} always"} if self.standing else {}
        return {"Approve": f"/approve {self.approval}", **always, "Deny": f"/deny {self.approval}"}


class Channel:
    """Override what the service can do."""

    max_hook_bytes: ClassVar[int] = 2**20

    @property
    def takes_hooks(self) -> bool:
        return False

    def screen(self, headers: Mapping[str, str]) -> None:
        """Raise `UnverifiedError` if the headers alone show that, so that the body is never read."""

    async def receive(self, hook: Hook) -> Mapping[str, Any] | None:
        """Verify, parse and store. Returns the JSON to answer with, if any. `ChannelError` becomes a 503."""
        raise UnverifiedError("this channel takes no webhooks")

    async def listen(self) -> None:
        """Connect or poll, and catch up on what was missed. It runs in one router at a time.

        Return if there is nothing to do. After a `ChannelError`, which is shown as the channel's problem until
        `Hub.report` clears it, this is called again.
        """

    async def acknowledge(self, incoming: Incoming) -> None:
        """Show lightly that a request was taken. A `ChannelError` is only logged."""

    def address_of(self, place: str) -> Address:
        """The address of the home thread, from what follows the colon in the setting `home`."""
        raise UserError("this channel can't be the home thread")

    async def deliver(self, message: Outgoing) -> None:
        """Return once the service has all of it, or raise `ChannelError`. The outbox waits and tries again."""
        raise ChannelError("this channel carries no answers", permanent=True)

    async def check(self) -> str | None:
        """Try the credentials without saying anything. Returns whom the service takes us for."""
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


@dataclass(frozen=True)
class Opened:
    number: int
    url: str
    thread: str  # the name and address that its triggers will have
    address: Address


@dataclass(frozen=True)
class Followed:
    """A pull request that a session owns."""

    repository: str
    number: int
    branch: str
    head: str


class Forge(Channel, ABC):
    """Repositories are named as in the settings. Each method may raise `ChannelError`."""

    @abstractmethod
    async def remote(self, repository: str) -> Remote: ...

    @abstractmethod
    def space_of(self, repository: str) -> str:
        """The one that it is granted to."""

    @abstractmethod
    async def guests(self, repository: str) -> str | None:
        """Which outsiders can read a private repository, if any can."""

    @abstractmethod
    async def open_pull_request(self, repository: str, branch: str, base: str, title: str, body: str) -> Opened:
        """If the branch has one open already, return that one: this is repeated after a crash."""

    @abstractmethod
    async def ci_log(self, repository: str, run: str, job: str | None = None, line: int | None = None) -> str:
        """The failed steps of a run, named as a CI trigger's text gives it. Or one job's log, from a line on."""


def public_space(source: str, place: str) -> str:
    return f"public:{source}/{place}"


def private_space(source: str, place: str) -> str:
    """Of a room. A person's own space is `private:` and their sender name."""
    return f"private:{source}/{place}"
