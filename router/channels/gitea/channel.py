"""The channel for Gitea and for Forgejo, which has the same API."""

import base64
import hmac
import re
from collections.abc import AsyncIterator, Mapping
from datetime import datetime, timedelta
from urllib.parse import parse_qs, quote

from cachetools import LRUCache

from nightdesk.router.channels.base import Address, ChannelError, Hook, Remote, UnreadableError, UnverifiedError
from nightdesk.router.channels.forge import ci_logs
from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Account, Event, Json, Place, assignment, load, offline, reading
from nightdesk.router.channels.forge.polling import Window
from nightdesk.router.channels.forge.tracker import Item
from nightdesk.router.channels.gitea import parsing, people
from nightdesk.router.channels.gitea.api import PAGE, Api
from nightdesk.router.channels.gitea.tracker import GiteaTracker
from nightdesk.router.channels.hub import Hub
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.errors import UserError

_SIGNATURE = "x-gitea-signature"  # Forgejo sends Gitea's headers too
_STUB_SPAN = timedelta(minutes=2)  # how far from a webhook's time its event is looked for


def open_channel(hub: Hub) -> "Gitea | None":
    settings = hub.settings.gitea
    if settings.token and settings.url:
        return Gitea(hub, settings.url, settings.token.get_secret_value())
    if settings.token or settings.url or settings.webhook_secret or settings.repositories:
        raise UserError("Gitea needs both gitea.url and gitea.token")
    return None


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    return offline("gitea", [_event(payload, event)])


def _event(body: bytes, name: str | None) -> Event:
    if not name:
        raise UnreadableError("a Gitea payload needs its type: the header X-Gitea-Event, or --event")
    with reading("Gitea"):
        return parsing.webhook(name, load(_unwrapped(body)))


def _unwrapped(body: bytes) -> bytes:
    """Return the JSON of a webhook that may be a form. It is the JSON that is signed."""
    return parse_qs(body.decode(errors="replace")).get("payload", [""])[0].encode() if body[:8] == b"payload=" else body


class Gitea(HostedForge):
    service = "Gitea"
    max_comment_bytes = 65_535  # what every database under it can hold
    tracker: GiteaTracker

    def __init__(self, hub: Hub, url: str, token: str) -> None:
        super().__init__(hub, hub.settings.gitea)
        self._api, self._token = Api(hub.http, url, token), token
        self.tracker = GiteaTracker(self._api)
        self._merges = LRUCache[tuple[str, str], bool](1000)  # whether a head conflicts with a base

    def screen(self, headers: Mapping[str, str]) -> None:
        if not re.fullmatch("[0-9a-f]{64}", headers.get(_SIGNATURE, "")):
            raise UnverifiedError("the header X-Gitea-Signature is missing or malformed")

    async def receive(self, hook: Hook) -> None:
        self.screen(hook.headers)
        assert self._settings.webhook_secret
        signer = hmac.new(self._settings.webhook_secret.get_secret_value().encode(), _unwrapped(hook.body), "sha256")
        if not hmac.compare_digest(signer.hexdigest(), hook.headers[_SIGNATURE]):
            raise UnverifiedError("the signature is wrong")
        await self._receive([_event(hook.body, hook.headers.get("x-gitea-event"))])

    async def _identify(self) -> Account:
        return parsing.account(await self._api.get(None, "/user"))

    async def _account(self, login: str) -> Account:
        return parsing.account(await self._api.get(None, f"/users/{quote(login, safe='')}"))

    async def _can_write(self, repository: str, account: Account) -> bool:
        return await people.can_write(self._api, repository, account)

    async def _outside_readers(self, repository: str) -> list[str]:
        return await people.outside_readers(self._api, repository)

    async def _locate(self, repository: str) -> Place:
        data = await self._api.get(repository)
        return parsing.repository(data["full_name"], data)

    async def _ask_for(self, place: Place, ref: str) -> None:
        kind, _, number = ref.partition("/")
        folder = {"issue": "/issues", "comment": "/issues/comments", "review": f"/pulls/{place.number}/reviews"}[kind]
        await self._api.get(place.repository, f"{folder}/{number}")

    async def _meant(self, event: Event) -> list[Event]:
        """Look up a review or an assignment, and whether a comment on a pull request is an inline one."""
        place, found = event.place, list[Event]()
        with tolerating(404):
            if event.stub_at and event.kind == "review":
                since = datetime.fromisoformat(event.stub_at) - _STUB_SPAN
                found = [each for made, _, each in await self._reviews(place) if datetime.fromisoformat(made) >= since]
                found = [each for each in found if each.author.same(event.author)]
            elif event.stub_at:
                await self._learn_own_account()
                issue = await self._api.get(place.repository, f"/issues/{place.number}")
                found = await self._assignments(place, issue, datetime.fromisoformat(event.stub_at) - _STUB_SPAN)
            elif place.pull and (event.ref or "").startswith("comment/"):
                for _, _, each in await self._reviews(place):
                    if each.ref == event.ref:
                        where = {field: getattr(each, field) for field in ("line", "reply_to", "parent")}
                        return [event.but(**where) if event.kind == "edit" else each.but(text=event.text)]
                # Only an inline comment is answered with no content here. So this one is in a review's draft.
                if not await self._api.get(place.repository, f"/issues/comments/{(event.ref or '').split('/')[1]}"):
                    return [event.but(drop="empty_review", ref=None, text="")]
        if event.stub_at and not found:
            return [event.but(drop="empty_review" if event.kind == "review" else "assigned_to_other")]
        return found or [event]

    async def _complete(self, event: Event) -> Event:
        """Find the pull request or branch of a status, which names only its commit."""
        assert event.run
        name, run = event.place.repository, event.run
        if event.place.number or run.branch:
            return event
        for pull in await self._api.get(name, "/pulls", state="open", sort="recentupdate", limit=PAGE):
            if pull["head"]["sha"] == run.commit:
                return event.but(place=parsing.thread(event.place, pull), run=run.but(branch=parsing.branch_of(pull)))
        default = (await self._api.get(name))["default_branch"]
        latest = await self._api.get(name, "/commits", sha=default, stat=False, verification=False, files=False)
        if any(commit["sha"] == run.commit for commit in latest):
            return event.but(run=run.but(branch=default))
        heads = (each["name"] for each in await self._api.all(name, "/branches") if each["commit"]["id"] == run.commit)
        return event.but(run=run.but(branch=next(heads, None)))

    async def _conversation(self, place: Place) -> list[Event]:
        issue = await self._api.get(place.repository, f"/issues/{place.number}")
        return [parsing.opening(place, issue), *(event for _, _, event in await self._comments(place))]

    async def _comments(self, place: Place) -> list[tuple[str, str, Event]]:
        """Return the time made, the time changed and the event of each comment and review, oldest first."""
        talk = await self._api.get(place.repository, f"/issues/{place.number}/comments")  # which has no pages
        found = [(data["created_at"], data["updated_at"], parsing.comment(place, data)) for data in talk]
        found += await self._reviews(place) if place.pull else []
        return sorted(found, key=lambda each: datetime.fromisoformat(each[0]))

    async def _reviews(self, place: Place) -> list[tuple[str, str, Event]]:
        name, path, found = place.repository, f"/pulls/{place.number}/reviews", []
        for review in filter(parsing.is_submitted, await self._api.all(name, path)):
            # `submitted_at` is when its draft was begun.
            submitted, roots = review.get("updated_at") or review["submitted_at"], dict[object, Json]()
            found.append((submitted, submitted, parsing.review(place, review)))
            inline = await self._api.get(name, f"{path}/{review['id']}/comments") if review["comments_count"] else []
            for data in sorted(inline, key=lambda data: data["id"]):
                made = max(data["created_at"], submitted, key=datetime.fromisoformat)
                event = parsing.inline(place, data, roots.setdefault(parsing.line_of(data), data))
                found.append((made, max(data["updated_at"], made, key=datetime.fromisoformat), event))
        return [each for each in found if not each[2].drop]

    async def _poll(self, repository: str, window: Window) -> AsyncIterator[Event]:
        data = await self._api.get(repository)
        where = parsing.repository(repository, data)
        has_threads = data["has_issues"] or data["has_pull_requests"]  # or else their list is refused
        since = window.since.isoformat()
        for issue in reversed(
            await self._api.all(repository, "/issues", state="all", since=since) if has_threads else []
        ):
            place = parsing.thread(where, issue)
            for event in window.written(issue["created_at"], issue["updated_at"], parsing.opening(place, issue)):
                yield event
            for event in await self._assignments(place, issue, window.since):
                yield event
            rest = self._reconcile(repository, issue["number"], window) if place.pull else self._said(place, window)
            async for event in rest:
                yield event
        if not data["empty"]:
            for event in await self._statuses(where, data["default_branch"], data["default_branch"], window):
                yield event

    async def _assignments(self, place: Place, issue: Json, since: datetime) -> list[Event]:
        if not (me := self._me) or not any(me.same(parsing.account(user)) for user in issue["assignees"] or ()):
            return []
        timeline = await self._api.all(place.repository, f"/issues/{place.number}/timeline", since=since.isoformat())
        return [
            assignment(place, parsing.account(each["user"]), me, each["created_at"], issue["html_url"])
            for each in timeline
            if each["type"] == "assignees" and not each["removed_assignee"]
            if me.same(parsing.account(each["assignee"]))
        ]

    async def _said(self, place: Place, window: Window) -> AsyncIterator[Event]:
        for each in await self._comments(place):
            for event in window.written(*each):
                yield event

    async def _reconcile(self, repository: str, number: int, window: Window) -> AsyncIterator[Event]:
        pull = await self._api.get(repository, f"/pulls/{number}")
        place = parsing.thread(parsing.repository(repository, pull["base"]["repo"]), pull)
        async for event in self._said(place, window):
            yield event
        if pull["state"] == "open":
            for event in await self._statuses(place, pull["head"]["sha"], parsing.branch_of(pull), window):
                yield event
        elif window.has(pull["closed_at"] or pull["merged_at"]):
            yield parsing.closed(place, pull)

    async def _statuses(self, place: Place, ref: str, branch: str | None, window: Window) -> list[Event]:
        combined = await self._api.get(place.repository, f"/commits/{quote(ref, safe='')}/status", limit=PAGE)
        latest = [each for each in combined["statuses"] or () if window.has(each["created_at"])]
        return [parsing.status(place, each, combined["sha"], branch) for each in latest]

    async def _comment(self, address: Address, text: str) -> str:
        name, number = address["repository"], address["number"]
        root = address.get("reply_to")
        made = root and await self.tracker.reply(name, number, *root.split("/"), text=text)
        # If its review thread was deleted, the answer goes below the others.
        made = made or await self._api.create(name, f"/issues/{number}/comments", body=text)
        return f"comment/{made['id']}"

    async def _conflicts(self, item: Item) -> bool:
        """Ask git, since the server says the same of a draft, and of whatever it has yet to check."""
        key = item.head, item.data["base"]["sha"]
        if item.conflicts and key not in self._merges:
            async with self.scratch(await self.remote(item.place.repository), item.place.number) as repository:
                found = await repository.conflict(*key)
            self._merges[key] = not item.draft if found is None else found
        return item.conflicts and self._merges[key]

    async def remote(self, repository: str) -> Remote:
        with self.answers():
            data = await self._api.get(repository)
            login = base64.b64encode(f"{self._token}:x-oauth-basic".encode()).decode()
            public = not data["private"]
            world = public and data["owner"].get("visibility") == "public"
            return Remote(data["clone_url"], f"Basic {login}", data["default_branch"], public, world, data["id"])

    async def ci_log(self, repository: str, run: str, job: str | None = None, line: int | None = None) -> str:
        with self.answers():
            path = f"/actions/runs/{await self.tracker.run_id(repository, run)}/jobs"
            with tolerating(403, 404):
                found = await self._api.get(repository, path)
                jobs = found if isinstance(found, list) else found["jobs"]  # Forgejo's, or Gitea's
                return await ci_logs.Logs(
                    [each for each in jobs if "failure" in (each.get("conclusion"), each["status"])],
                    lambda each: self._api.download(repository, f"/actions/jobs/{each['id']}/logs"),
                    ci_logs.of_actions,
                ).read(job, line)
        raise ChannelError("this server keeps its logs from our token, so run the check yourself", permanent=True)
