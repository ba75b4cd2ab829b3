"""The sending half of a forge's channel: checks of who would read a text, posting, and token checks."""

import asyncio
import re
from abc import abstractmethod
from typing import ClassVar

from nightdesk.router.channels.base import Address, ChannelError, NeedsApprovalError, Outgoing, Remote
from nightdesk.router.channels.forge import closing_keywords, markdown, scratch
from nightdesk.router.channels.forge.client import RefusedError, tolerating
from nightdesk.router.channels.forge.events import Place
from nightdesk.router.channels.forge.listening import ListeningForge
from nightdesk.shared.base.errors import ServiceJobError, UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.domain.work.pulls import Opened


class HostedForge(ListeningForge):
    max_comment_bytes: ClassVar[int]
    quick_actions: ClassVar[bool] = False

    @abstractmethod
    async def _outside_readers(self, repository: str) -> list[str]:
        """Return the accounts outside a private repository's organisation that can read it but not write to it."""

    async def _is_mailed(self, place: Place) -> bool:
        """Return whether comments on this issue are mailed to people who have no account."""
        return False

    @abstractmethod
    async def _comment(self, address: Address, text: str) -> str:
        """Post a comment, and return its `Event.ref`."""

    @abstractmethod
    async def _open(self, repository: str, branch: str, base: str, title: str, body: str) -> tuple[int, str]:
        """Return the number and link of the branch's open pull request, opening one if it has none."""

    def address_of(self, place: str) -> Address:
        found = re.fullmatch(r"(.+)([#!])([1-9][0-9]{0,9})", place)
        if not found or found[1].lower() not in self._names:
            source = self._hub.source
            raise UserError(f"write home as {source}:owner/repository#12, with one of {source}.repositories")
        name = self._names[found[1].lower()]
        return Place(repository=name, public=False, number=int(found[3]), pull=found[2] == "!").address

    async def deliver(self, message: Outgoing) -> None:
        repository = message.address["repository"]
        if not message.address["public"] and (await self.remote(repository)).public:
            raise ChannelError(f"outsiders can read {repository}, and this was not written for them", permanent=True)
        if not message.approved and (readers := await self._unapproved_readers(message.address)):
            raise NeedsApprovalError(readers)
        if self.quick_actions:
            await self._learn_own_account()
        text = await asyncio.to_thread(self._safe_text, message)
        for part in (await self._parts(text))[message.parts_sent :]:
            with self._answers():
                ref = await self._comment(message.address, part)
            await message.posted(f"{repository.lower()}/{ref}")

    async def _unapproved_readers(self, address: Address) -> str | None:
        """Return which outsiders would now read a comment at this address without having been allowed, or None."""
        name = address["repository"]
        if address.get("mailed") and (policy := self._settings.repositories.get(name)) and policy.auto_reply:
            return None
        place = Place.at(address)
        with self._answers():
            if not address.get("internal") and await self._is_mailed(place):
                return "it is mailed to people outside the team"
        return None if place.public else await self.guests(name)

    async def guests(self, repository: str) -> str | None:
        with tolerating(403, 404):
            return await self._guests(repository)
        return f"the readers of {repository} can't be listed, and may include outsiders"

    async def _guests(self, repository: str) -> str | None:
        with self._answers():
            logins = [login for login in await self._outside_readers(repository) if not self._hub.person(login)]
        return f"outsiders can read {repository} ({headline(', '.join(logins), 100)})" if logins else None

    def _safe_text(self, message: Outgoing) -> str:
        name, text = message.address["repository"], message.text
        own = () if message.address["pull"] else (f"{name}#{message.address['number']}".lower(),)
        text = markdown.outside_code(text, lambda prose: closing_keywords.inert(prose, name, own))
        if self.quick_actions and self._me:
            text = markdown.respelled(text, self._me.login)
        return markdown.with_files(text, message.files)

    async def _parts(self, text: str) -> list[str]:
        return await asyncio.to_thread(markdown.parts, text, self.max_comment_bytes, quick_actions=self.quick_actions)

    async def open_pull_request(self, repository: str, branch: str, base: str, title: str, body: str) -> Opened:
        public = (await self.remote(repository)).public
        first, *rest = await self._parts(body) or [""]
        if rest:
            raise ChannelError(f"the description is over {self.max_comment_bytes:,} bytes; shorten it", permanent=True)
        with self._answers():
            number, url = await self._open(repository, branch, base, markdown.inert_title(title), first)
        place = Place(repository=repository, public=public, number=number, pull=True)
        return Opened(number, url, place.thread(self._hub.source), place.address)

    async def check(self) -> str:
        with self._answers():
            me = await self._identify()
        for repository in self._settings.repositories:
            remote = await self.remote(repository)
            await self._check_push(repository, remote)
            if not remote.public:
                await self._check_readers(repository)
        return me.login

    async def _check_push(self, repository: str, remote: Remote) -> None:
        """Check that the token can push, by asking git's server: the API tells only of the account's rights."""
        try:
            async with scratch.scratch(remote) as copy:
                await copy.try_push()
        except (ChannelError, ServiceJobError) as error:
            cause = f"the token can read {repository}, but not push to it, so no pull request can be opened: {error}"
            raise ChannelError(cause, permanent=True) from None

    async def _check_readers(self, repository: str) -> None:
        try:
            guests = await self._guests(repository)
        except RefusedError as error:
            cause = f"the token can't list who reads {repository}, so all that is posted there needs approval: {error}"
            raise ChannelError(cause, permanent=True) from None
        home = re.escape(f"{self._hub.source}:{repository}")
        if guests and re.match(f"(?i){home}[#!]", self._hub.settings.home or ""):
            raise ChannelError(f"{guests}, so the home thread can't be there", permanent=True)
