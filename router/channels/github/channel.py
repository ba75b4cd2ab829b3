"""The channel for GitHub and GitHub Enterprise Server."""

import base64
import re
from collections.abc import AsyncIterator, Mapping
from urllib.parse import parse_qs, quote

from gidgethub import ValidationFailure, sansio

from nightdesk.router.channels.base import Address, ChannelError, Hook, Remote, UnreadableError, UnverifiedError
from nightdesk.router.channels.forge import ci_logs
from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Account, Event, Json, Place, assignment, load, offline, reading
from nightdesk.router.channels.forge.polling import Window
from nightdesk.router.channels.github import parsing
from nightdesk.router.channels.github.api import Api
from nightdesk.router.channels.github.tracker import GitHubTracker
from nightdesk.router.channels.hub import Hub
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clip

_SIGNATURE = "x-hub-signature-256"
_FOLDERS = {"issue": "/issues", "comment": "/issues/comments", "inline": "/pulls/comments"}
_STAMP = "%Y-%m-%dT%H:%M:%SZ"


def open_channel(hub: Hub) -> "GitHub | None":
    settings = hub.settings.github
    if settings.token and settings.app_id:
        raise UserError("set github.token or github.app_id, not both")
    wanted = settings.token or settings.app_id or settings.webhook_secret or settings.repositories
    return GitHub(hub) if wanted else None


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    return offline("github", [_event(payload, event)])


def _event(body: bytes, name: str | None) -> Event:
    if not name:
        raise UnreadableError("a GitHub payload needs its type: the header X-GitHub-Event, or --event")
    with reading("GitHub"):
        payload = load(parse_qs(body.decode())["payload"][0] if body.startswith(b"payload=") else body)
        return parsing.webhook(name, payload)


class GitHub(HostedForge):
    service = "GitHub"
    max_comment_bytes = 65_536
    tells_of_deletions = True

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub, hub.settings.github)
        self._api = Api(hub.http, hub.settings.github)
        self.tracker = GitHubTracker(self._api)

    def screen(self, headers: Mapping[str, str]) -> None:
        if not re.fullmatch("sha256=[0-9a-f]{64}", headers.get(_SIGNATURE, "")):
            raise UnverifiedError("the header X-Hub-Signature-256 is missing or malformed")

    async def receive(self, hook: Hook) -> None:
        self.screen(hook.headers)
        assert self._settings.webhook_secret
        try:
            secret = self._settings.webhook_secret.get_secret_value()
            sansio.validate_event(hook.body, signature=hook.headers[_SIGNATURE], secret=secret)
        except ValidationFailure:
            raise UnverifiedError("the signature is wrong") from None
        await self._receive([_event(hook.body, hook.headers.get("x-github-event"))])

    async def _identify(self) -> Account:
        return await self._api.identity()

    async def _can_write(self, repository: str, account: Account) -> bool:
        found = await self._api.get(repository, f"/collaborators/{quote(account.login, safe='')}/permission")
        return found["permission"] in ("admin", "write")  # the role `maintain` is given as `write`

    async def _locate(self, repository: str) -> Place:
        data = await self._api.get(repository)
        return parsing.repository(data["full_name"], data)

    async def _outside_readers(self, repository: str) -> list[str]:
        outside = self._api.each(repository, "/collaborators", affiliation="outside")
        return [user["login"] async for user in outside if not (user.get("permissions") or {}).get("push")]

    async def _ask_for(self, place: Place, ref: str) -> None:
        kind, _, number = ref.partition("/")
        if folder := _FOLDERS.get(kind):  # a review can't be deleted
            await self._api.get(place.repository, f"{folder}/{number}")

    async def _complete(self, event: Event) -> Event:
        assert event.run
        name = event.place.repository
        if event.run.job:
            data = await self._api.get(name, f"/actions/runs/{event.run.id}")
            whole = parsing.workflow_run(event.place, data)
            event = event.but(place=whole.place, run=whole.run)
        assert event.run
        if event.place.number:
            return event
        # GitHub names no pull request for a fork's run, nor for a status.
        for pull in await self._api.get(name, "/pulls", state="open", sort="updated", direction="desc", per_page=100):
            branch = parsing.branch_of(pull)
            if pull["head"]["sha"] == event.run.commit and event.run.branch in (None, branch):
                return event.but(place=parsing.thread(event.place, pull), run=event.run.but(branch=branch))
        return event

    async def _conversation(self, place: Place) -> list[Event]:
        issue = await self._api.get(place.repository, f"/issues/{place.number}")
        return [parsing.opening(place, issue), *(event for _, _, event in await self._comments(place))]

    async def _comments(self, place: Place) -> list[tuple[str, str, Event]]:
        """Return the time made, the time changed and the event of each comment and review, oldest first."""
        name, found = place.repository, []
        for kind in ("issues", "pulls") if place.pull else ("issues",):
            async for data in self._api.each(name, f"/{kind}/{place.number}/comments"):
                found.append((data["created_at"], data["updated_at"], parsing.comment(place, data)))
        if place.pull:
            async for data in self._api.each(name, f"/pulls/{place.number}/reviews"):
                if made := data.get("submitted_at"):
                    found.append((made, made, parsing.review(place, data)))
        return sorted((each for each in found if not each[2].drop), key=lambda each: each[0])

    async def _poll(self, repository: str, window: Window) -> AsyncIterator[Event]:
        data = await self._api.get(repository)
        where, since = parsing.repository(repository, data), window.since.strftime(_STAMP)
        # In the order of creation, which doesn't shift between pages.
        async for issue in self._api.each(repository, "/issues", state="all", since=since, direction="asc"):
            place = parsing.thread(where, issue)
            for event in window.written(issue["created_at"], issue["updated_at"], parsing.opening(place, issue)):
                yield event
            async for event in self._assignments(place, issue, window):
                yield event
            rest = self._reconcile(repository, issue["number"], window) if place.pull else self._said(place, window)
            async for event in rest:
                yield event
        runs = (await self._ci(repository, "/actions/runs")).get("workflow_runs", ())
        for run in sorted(runs, key=lambda run: run["updated_at"]):
            if window.is_fresh(run["updated_at"]):
                yield parsing.workflow_run(where, run)
        async for event in self._other_ci(where, data["default_branch"], data["default_branch"], window):
            yield event

    async def _assignments(self, place: Place, issue: Json, window: Window) -> AsyncIterator[Event]:
        if not (me := self._me) or not any(me.same(parsing.account(user)) for user in issue["assignees"]):
            return
        async for data in self._api.each(place.repository, f"/issues/{place.number}/events"):
            ours = data["event"] == "assigned" and me.same(parsing.account(data["assignee"]))
            if ours and window.is_fresh(data["created_at"]):
                by = parsing.account(data["assigner"])
                yield assignment(place, by, me, data["created_at"], issue["html_url"])

    async def _said(self, place: Place, window: Window) -> AsyncIterator[Event]:
        for each in await self._comments(place):
            for event in window.written(*each):
                yield event

    async def _reconcile(self, repository: str, number: int, window: Window) -> AsyncIterator[Event]:
        pull = await self._api.get(repository, f"/pulls/{number}")
        place = parsing.thread(parsing.repository(repository, pull["base"]["repo"]), pull)
        async for event in self._said(place, window):
            yield event
        if pull["state"] == "closed":
            if window.has(pull["closed_at"]):
                yield parsing.closed(place, pull)
            return
        head = pull["head"]["sha"]
        for run in reversed((await self._ci(repository, "/actions/runs", head_sha=head)).get("workflow_runs", ())):
            if window.has(run["updated_at"]):
                yield parsing.workflow_run(place.but(number=None, pull=False), run)
        async for event in self._other_ci(place, head, parsing.branch_of(pull), window):
            yield event

    async def _other_ci(self, place: Place, ref: str, branch: str | None, window: Window) -> AsyncIterator[Event]:
        path = f"/commits/{quote(ref)}"
        for check in (await self._ci(place.repository, f"{path}/check-runs")).get("check_runs", ()):
            if window.has(check["completed_at"]):
                yield parsing.check_run(place, check, branch)
        combined = await self._ci(place.repository, f"{path}/status")
        for status in combined.get("statuses", ()):
            if window.has(status["created_at"]):
                yield parsing.status(place, status, combined["sha"], branch)

    async def _ci(self, repository: str, path: str, **query: object) -> Json:
        """Return the newest hundred CI results, or {} if Actions is off, the repository empty or checks barred."""
        with tolerating(404, 409, 422, *([403] if path.endswith("/check-runs") else [])):
            return dict(await self._api.get(repository, path, per_page=100, **query))
        return {}

    async def _comment(self, address: Address, text: str) -> str:
        name, number = address["repository"], address["number"]
        if root := address.get("reply_to"):
            with tolerating(404):  # if its review thread was deleted, the answer goes below the others
                reply = await self._api.create(name, f"/pulls/{number}/comments/{root}/replies", body=text)
                return f"inline/{reply['id']}"
        return f"comment/{(await self._api.create(name, f'/issues/{number}/comments', body=text))['id']}"

    async def remote(self, repository: str) -> Remote:
        with self.answers():
            data = await self._api.get(repository)
            login = base64.b64encode(f"x-access-token:{await self._api.token(repository)}".encode()).decode()
            public = parsing.repository(repository, data).public
            world = not data["private"] and data.get("visibility") != "internal"
            return Remote(data["clone_url"], f"Basic {login}", data["default_branch"], public, world, data["id"])

    async def ci_log(self, repository: str, run: str, job: str | None = None, line: int | None = None) -> str:
        if not (found := re.fullmatch(r"(check-)?([0-9]{1,20})", run)):
            raise ChannelError("a run is named as after `run:` in a CI trigger, such as 123", permanent=True)
        with self.answers():
            if found[1]:  # another CI keeps its log to itself, but may have left a report
                output = (await self._api.get(repository, f"/check-runs/{found[2]}"))["output"]
                report = "\n\n".join(filter(None, map(output.get, ("title", "summary", "text"))))
                return clip(report, ci_logs.MOST_CHARS) or "This check left no report on GitHub."
            jobs = self._api.each(repository, f"/actions/runs/{run}/jobs", "jobs")
            return await ci_logs.Logs(
                [each async for each in jobs if each["conclusion"] in ("failure", "timed_out")],
                lambda each: self._api.download(repository, f"/actions/jobs/{each['id']}/logs"),
                ci_logs.of_actions,
            ).read(job, line)
