"""The sending half of a forge's channel: checks of who would read a text, posting, and token checks."""

import asyncio
import logging
import re
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import ClassVar

from nightdesk.router.channels.base import Address, Asker, ChannelError, NeedsApprovalError, Outgoing, Remote, Someone
from nightdesk.router.channels.forge import closing_keywords, markdown, scratch
from nightdesk.router.channels.forge.client import RefusedError, tolerating
from nightdesk.router.channels.forge.events import Account, Event, Place, conflict
from nightdesk.router.channels.forge.polling import PollingForge, Window
from nightdesk.router.channels.forge.scratch import Scratch
from nightdesk.router.channels.forge.tracker import Item, Tracker
from nightdesk.router.intake.incoming import Attachment
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError, UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.schema import SenderRole
from nightdesk.shared.domain.team import places
from nightdesk.shared.domain.work.pulls import Opened
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.main import Settings

log = logging.getLogger(__name__)

_LOGIN = re.compile(r"[a-z0-9_][a-z0-9_.-]*")
_NUMBERED = re.compile(r"(.+)([#!])([1-9][0-9]{0,9})")


class HostedForge(PollingForge):
    max_comment_bytes: ClassVar[int]
    quick_actions: ClassVar[bool] = False
    can_mention = True
    tracker: Tracker

    @abstractmethod
    async def _outside_readers(self, repository: str) -> list[str]:
        """Return the accounts outside a private repository's organisation that can read it but not write to it."""

    async def _is_mailed(self, place: Place) -> bool:
        """Return whether comments on this issue are mailed to people who have no account."""
        return False

    @abstractmethod
    async def _comment(self, address: Address, text: str) -> str:
        """Post a comment, and return its `Event.ref`."""

    async def _account(self, login: str) -> Account | None:
        """Return the account with this login, with as much as `_can_write` needs to know of it."""
        return Account(login=login)

    async def _conflicts(self, item: Item) -> bool:
        return item.conflicts

    @property
    def settings(self) -> Settings:
        return self._hub.settings

    def sender(self, account: Account) -> str:
        return self._hub.sender(account.login)

    async def me(self) -> Account:
        await self._learn_own_account()
        assert self._me
        return self._me

    async def where(self, repository: str) -> Place:
        """Return the repository as it is now, under its name in the settings."""
        with self.answers():
            return (await self._locate(repository)).but(repository=repository)

    @asynccontextmanager
    async def scratch(self, remote: Remote, *pulls: int | None) -> AsyncIterator[Scratch]:
        """Yield a scratch repository that has the forge's branches as they are now, and these pull requests."""
        assert self._hub.mirrors
        async with self._hub.mirrors.of(remote) as mirror, scratch.scratch(remote) as repository:
            repository.mirror = mirror
            await mirror.update()
            for number in pulls:
                await mirror.add(CHANNELS[self._hub.source].pull_ref.format(number))
            await mirror.lend_to(repository)
            yield repository

    async def _conflict(self, repository: str, number: int) -> AsyncIterator[Event]:
        item = await self.tracker.item(await self.where(repository), number, pull=True)
        try:
            if item.state == "open" and await self._conflicts(item):
                yield conflict(item.place, item.head, item.base)
        except ServiceJobError as error:
            raise ChannelError(str(error)) from None

    async def talk(self, item: Item) -> list[tuple[Event, SenderRole]]:
        """Return the description and then the comments, each under whoever answers for its words, with their role."""
        await self._learn_own_account()
        return [await self._credited(event) for event in await self._conversation(item.place)]

    async def role(self, item: Item) -> SenderRole:
        await self._learn_own_account()
        return await self._role(item.place.repository, item.author)

    async def condition(self, item: Item) -> tuple[list[Event], bool]:
        """Return the latest result of each of an open pull request's workflows, and whether it has a conflict."""
        assert item.place.number
        always = datetime.fromtimestamp(0, UTC)
        events = self._reconcile(item.place.repository, item.place.number, Window(always, always))
        latest = {event.run.workflow: event async for event in events if event.run and event.drop != "duplicate"}
        return list(latest.values()), await self._conflicts(item)

    def address_of(self, place: str) -> Address:
        found = _NUMBERED.fullmatch(place)
        if not found or found[1].lower() not in self._names:
            source = self._hub.source
            raise UserError(f"write home as {source}:owner/repository#12, with one of {source}.repositories")
        name = self._names[found[1].lower()]
        return Place(repository=name, public=False, number=int(found[3]), pull=found[2] == "!").address

    async def rooms(self, name: str, asker: Asker) -> list[places.Place]:
        """Return the issue or pull request that is named as in acme/shop#12, if the asker's space may use it."""
        found, source = _NUMBERED.fullmatch(name), self._hub.source
        repository = self._names.get((found[1] if found else name).lower())
        if not repository or self.space_of(repository) not in (spaces.TEAM, asker.space):
            return []
        if not found:
            raise places.PlaceError(f"In {repository} I need an issue or pull request, as in {repository}#12.")
        with tolerating(404), self.answers():
            place = (await self.tracker.item(await self.where(repository), int(found[3]), pull=found[2] == "!")).place
            space = spaces.public_space(source, repository) if place.public else self.space_of(repository)
            there = places.Place(source=source, space=space, label=place.thread(source), address=dict(place.address))
            there = there.but(thread=there.label, room=repository, room_name=repository, names=(found[3],))
            return [there.but(own_readers=True)]
        return []

    async def people(self, name: str, address: Address) -> list[Someone]:
        """Return those who wrote there, or else the member with this login. No group is among them."""
        with self.answers():
            talk = await self._conversation(Place.at(address))
            wrote = {each.author.login: each.author for each in talk if not each.author.bot}.values()
            found = [each for each in wrote if name == each.login.lower()]
            found = found or [each for each in wrote if name == (each.name or "").casefold()]
            with tolerating(404):
                if not found and _LOGIN.fullmatch(name) and (account := await self._account(name)):
                    found = [account] if await self._role(address["repository"], account) == "member" else []
        return [Someone(self.sender(each), each.name or each.login) for each in found]

    async def author(self, address: Address) -> Someone | None:
        place = Place.at(address)
        assert place.number
        with self.answers():
            author = (await self.tracker.item(await self.where(place.repository), place.number, pull=place.pull)).author
        if author.bot or author.same(await self.me()):
            raise places.PlaceError(f"{place.thread(self._hub.source)} was opened by a program, and not by a person.")
        return Someone(self.sender(author), author.name or author.login)

    async def deliver(self, message: Outgoing) -> None:
        repository = message.address["repository"]
        if not message.address["public"] and (await self.remote(repository)).public:
            raise ChannelError(f"outsiders can read {repository}, and this was not written for them", permanent=True)
        if not message.approved and (readers := await self.unapproved_readers(message.address)):
            raise NeedsApprovalError(readers)
        if self.quick_actions:
            await self._learn_own_account()
        shown, files = await self._uploaded(Place.at(message.address), message.files)
        text = await asyncio.to_thread(self._safe_text, message.address, message.text, files)
        called = " ".join(f"@{each.account}" for each in message.mentions)
        parts = await self._parts(text, room=len(f"{called}{shown}".encode()) + 2 * bool(called)) or [""]
        parts[0] = f"{called}\n\n{parts[0]}" if called else parts[0]
        parts[-1] += f"\n\n{shown}" if shown else ""
        for part in parts[message.parts_sent :]:
            with self.answers():
                ref = await self._comment(message.address, part)
            await message.posted(f"{repository.lower()}/{ref}")

    async def unapproved_readers(self, address: Address) -> str | None:
        """Return which outsiders would now read a comment at this address without having been allowed, or None."""
        name = address["repository"]
        if address.get("mailed") and (policy := self._settings.repositories.get(name)) and policy.auto_reply:
            return None
        place = Place.at(address)
        with self.answers():
            if place.number and not address.get("internal") and await self._is_mailed(place):
                return "it is mailed to people outside the team"
        return None if place.public else await self.guests(name)

    async def guests(self, repository: str) -> str | None:
        with tolerating(403, 404):
            return await self._guests(repository)
        return f"the readers of {repository} can't be listed, and may include outsiders"

    async def _guests(self, repository: str) -> str | None:
        with self.answers():
            logins = [login for login in await self._outside_readers(repository) if not self._hub.person(login)]
        return f"outsiders can read {repository} ({headline(', '.join(logins), 100)})" if logins else None

    async def _uploaded(self, place: Place, files: Sequence[Attachment]) -> tuple[str, list[Attachment]]:
        """Return the Markdown that shows the images among these files, and the files that it leaves out."""
        images = [file for file in files if markdown.image_type(file.content)]
        try:
            return await self.show(place, images), [file for file in files if file not in images]
        except ChannelError as error:
            if not error.permanent:
                raise
            log.warning("%s: an image was refused: %s", self._hub.source, error)
            return "", list(files)

    async def show(self, place: Place, images: Sequence[Attachment]) -> str:
        """Upload images, and return the Markdown that shows them. No other image is shown: it would be fetched."""
        with self.answers():
            named = [Attachment(markdown.image_name(image), image.content) for image in images]
            return "\n\n".join([f"![{image.name}]({await self.tracker.upload(place, image)})" for image in named])

    def _safe_text(self, address: Address, text: str, files: Sequence[Attachment] = ()) -> str:
        name = address["repository"]
        own = () if address["pull"] else (f"{name}#{address['number']}".lower(),)
        text = markdown.outside_code(text, lambda prose: closing_keywords.inert(prose, name, own))
        if self.quick_actions and self._me:
            text = markdown.respelled(text, self._me.login)
        return markdown.with_files(text, files)

    async def _parts(self, text: str, room: int = 0) -> list[str]:
        limit = self.max_comment_bytes - (room and room + 2)
        return await asyncio.to_thread(markdown.parts, text, limit, quick_actions=self.quick_actions)

    async def inert(self, text: str) -> str:
        """Return a description as it can be posted, in one piece. Its closing keywords are left as they are."""
        first, *rest = await self._parts(text) or [""]
        if rest:
            raise ChannelError(f"the text is over {self.max_comment_bytes:,} bytes; shorten it", permanent=True)
        return first

    async def inert_comment(self, place: Place, text: str) -> str:
        return await self.inert(await asyncio.to_thread(self._safe_text, place.address, text))

    async def comment(self, place: Place, text: str) -> None:
        await self._comment(place.address, text)

    async def open_pull_request(
        self, repository: str, branch: str, base: str, title: str, body: str, *, draft: bool = False
    ) -> Opened:
        """Open a pull request, or return the branch's open one, since this call is repeated after a crash."""
        where, title, body = await self.where(repository), markdown.inert_title(title), await self.inert(body)
        with self.answers():
            item = await self.tracker.open_pull(where, branch, base, title, body, draft=draft)
        assert item.place.number
        return Opened(item.place.number, item.url, item.place.thread(self._hub.source), item.place.address)

    async def check(self) -> str:
        with self.answers():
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
