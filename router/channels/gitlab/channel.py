"""The GitLab channel, hosted or self-managed. Merge requests are called pull requests, and projects repositories."""

import base64
import hmac
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping

from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook, WebhookVerificationError

from nightdesk.router.channels.base import Address, ChannelError, Hook, Remote, UnverifiedError
from nightdesk.router.channels.forge import ci_logs, events
from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Account, Event, Json, Place
from nightdesk.router.channels.forge.polling import Window
from nightdesk.router.channels.gitlab import parsing
from nightdesk.router.channels.gitlab.api import Api, path_of
from nightdesk.router.channels.gitlab.tracker import GitLabTracker
from nightdesk.router.channels.hub import Hub
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.errors import UserError

Notes = list[tuple[Json, Event]]

_DEVELOPER = 30  # the lowest access level that can push


def open_channel(hub: Hub) -> "GitLab | None":
    settings = hub.settings.gitlab
    if settings.token:
        return GitLab(hub, settings.token.get_secret_value())
    if settings.webhook_secret or settings.repositories:
        raise UserError("GitLab needs gitlab.token")
    return None


def parse(payload: bytes, event: str | None = None) -> list[Incoming]:
    return events.offline("gitlab", _events(payload))


def _events(body: bytes) -> list[Event]:
    with events.reading("GitLab"):
        return parsing.webhook(events.load(body))


def _mailed_now(opening: Event, notes: Notes) -> bool:
    return bool((notes[-1][1] if notes else opening).place.mailed)


class GitLab(HostedForge):
    service = "GitLab"
    max_comment_bytes = 1_000_000
    quick_actions = True

    def __init__(self, hub: Hub, token: str) -> None:
        super().__init__(hub, hub.settings.gitlab)
        self._api, self._token = Api(hub.http, hub.settings.gitlab.url, token), token
        self.tracker = GitLabTracker(self._api)
        self._secret = secret.get_secret_value() if (secret := self._settings.webhook_secret) else ""
        try:
            self._signer = Webhook(self._secret) if self._secret.startswith("whsec_") else None
        except (EmptyWebhookSecretError, ValueError):
            raise UserError("gitlab.webhook_secret starts with whsec_, but is not a signing token") from None

    def screen(self, headers: Mapping[str, str]) -> None:
        if self._signer and "webhook-signature" in headers:
            return
        given = headers.get("x-gitlab-token", "")
        if self._signer or not given or not hmac.compare_digest(given.encode(), self._secret.encode()):
            raise UnverifiedError("the webhook's token or signature is missing or wrong")

    async def receive(self, hook: Hook) -> None:
        self.screen(hook.headers)
        if self._signer:
            try:
                self._signer.verify(hook.body, dict(hook.headers), json_parse=False)
            except (WebhookVerificationError, ValueError):
                raise UnverifiedError("the signature is wrong, or its timestamp is stale") from None
        await self._receive(_events(hook.body))

    async def _identify(self) -> Account:
        return parsing.account(await self._api.user())

    async def _account(self, login: str) -> Account | None:
        return next(map(parsing.account, await self._api.users(login)), None)

    async def _can_write(self, repository: str, account: Account) -> bool:
        if account.id is None:
            return False
        member = await self._api.get(repository, f"/members/all/{account.id}")
        return bool(member["access_level"] >= _DEVELOPER and member.get("membership_state", "active") == "active")

    async def _locate(self, repository: str) -> Place:
        data = await self._api.get(repository)
        return parsing.project(data.get("path_with_namespace", repository), data)

    async def _outside_readers(self, repository: str) -> list[str]:
        """Return the accounts that can only read the project, and are not in its group or a group above it."""
        members = await self._api.all(repository, "/members/all")
        accounts = (parsing.account(member) for member in members if member["access_level"] < _DEVELOPER)
        if not (readers := [account for account in accounts if not account.bot]):
            return []
        about = await self._api.get(repository)
        group = about.get("path_with_namespace", repository).rpartition("/")[0]
        inside = None
        with tolerating(403, 404):
            inside = {member["id"] for member in await self._api.members_of_group(group)}
        if inside is None:
            # A project's own token may not see its group. Whoever the project did not invite comes from there.
            direct = {member["id"] for member in await self._api.all(repository, "/members")}
            inside = set() if about.get("shared_with_groups") else {member["id"] for member in members} - direct
        return [account.login for account in readers if account.id not in inside]

    async def _is_mailed(self, place: Place) -> bool:
        opening, notes = (None, []) if place.pull else await self._fetch(place)
        return bool(opening and _mailed_now(opening, notes))

    async def _inquire(self, event: Event) -> Event:
        """Add what a webhook omits: who gets an issue by mail, and who wrote and changed an edited description."""
        described = event.kind == "edit" and event.title is not None
        if event.place.mailed is not None or not event.place.number or (event.place.pull and not described):
            return event
        opening, notes = await self._fetch(event.place)
        if opening and described:
            event = event.but(author=opening.author, editors=(*opening.editors, *event.editors))
        return event.but(place=event.place.but(mailed=bool(opening and _mailed_now(opening, notes))))

    async def _fetch(self, place: Place) -> tuple[Event | None, Notes]:
        """Return an issue's or merge request's description and notes, or (None, []) if it was deleted."""
        with tolerating(404):
            return await self._read(
                place, await self._api.get(place.repository, path_of(place.number, pull=place.pull))
            )
        return None, []

    async def _ask_for(self, place: Place, ref: str) -> None:
        kind, _, number = ref.partition("/")
        note = f"/notes/{number}" if kind == "note" else ""
        await self._api.get(place.repository, path_of(place.number, pull=place.pull) + note)

    async def _complete(self, event: Event) -> Event:
        assert event.run
        name, run = event.place.repository, event.run
        if run.job:  # its event says neither what started the pipeline, nor whether its branch is a fork's
            data = await self._api.get(name, f"/pipelines/{run.id}") | {"status": "failed"}
            event = parsing.pipeline(event.place, data).but(author=event.author, text=event.text)
        if event.status == "failure":
            # A retry keeps its pipeline's id, but gives a job a new one. So the first job to fail names the failure.
            failed = [job["id"] for job in await self._failed_jobs(name, run.id)]
            if run.job and run.job not in failed:
                return event.but(key=f"job/{run.job}", drop="retried")
            event = event.but(key=f"{event.key}/{failed[0] if failed else 0}")
        if event.place.number:
            return parsing.on_pull(event, await self._api.get(name, path_of(event.place.number, pull=True)))
        for pull in await self._api.all(name, "/merge_requests", state="opened", source_branch=run.branch):
            if parsing.branch_of(pull):
                return parsing.on_pull(event, pull)
        return event

    async def _failed_jobs(self, repository: str, pipeline: str | None) -> list[Json]:
        """Return a pipeline's failed jobs in the order that they failed. GitLab leaves out retried ones."""
        jobs = await self._api.all(repository, f"/pipelines/{pipeline}/jobs", scope="failed")
        failed = [job for job in jobs if not job["allow_failure"]]
        return sorted(failed, key=lambda job: (job["finished_at"] or "", job["id"]))

    async def _read(self, place: Place, data: Json) -> tuple[Event, Notes]:
        """Return an issue's or merge request's description and notes, each placed by who could read it then."""
        discussions = await self._api.all(place.repository, f"{path_of(place.number, pull=place.pull)}/discussions")
        found = sorted(((note, each["id"]) for each in discussions for note in each["notes"]), key=lambda n: n[0]["id"])
        ticket = not place.pull and parsing.is_ticket(data)
        opening = parsing.opening(place.but(mailed=ticket), data, parsing.account(data["author"]))
        notes, participants = Notes(), Counter[str]()
        for note, discussion in found:
            author = parsing.account(note["author"])
            if note["system"] and not place.pull:
                participants = parsing.participants_after(note["body"], participants)
            then = place.but(mailed=ticket or bool(participants))
            notes.append((note, parsing.note(then, note, author, discussion)))
        return opening.but(editors=parsing.editors([note for note, _ in found])), notes

    async def _conversation(self, place: Place) -> list[Event]:
        data = await self._api.get(place.repository, path_of(place.number, pull=place.pull))
        opening, notes = await self._read(place, data)
        return [opening, *(event for note, event in notes if not note["system"])]

    async def _poll(self, repository: str, window: Window) -> AsyncIterator[Event]:
        about = await self._api.get(repository)
        where = parsing.project(repository, about)

        async def changed(path: str, feature: str, **query: str) -> list[Json]:
            if not about.get(f"{feature}_enabled", True):  # its list would be refused
                return []
            return await self._api.all(repository, path, updated_after=window.since.isoformat(), sort="asc", **query)

        for path in ("/issues", "/merge_requests"):
            for data in await changed(path, path[1:]):
                place = parsing.thread(where, data, pull=path == "/merge_requests")
                opening, notes = await self._read(place, data)
                for event in window.written(data["created_at"], data["updated_at"], opening):
                    yield event
                for event in self._said(place, data, notes, window, assignments=True):
                    yield event
        for data in await changed("/pipelines", "jobs", order_by="updated_at"):
            yield self._polled(where, data)

    def _said(self, place: Place, data: Json, notes: Notes, window: Window, *, assignments: bool) -> Iterator[Event]:
        """Yield events for the notes, then a merge request's end. Approvals and assignments are system notes."""
        for note, event in notes:
            if not note["system"]:
                yield from window.written(note["created_at"], note["updated_at"], event)
            elif window.has(note["created_at"]) and event.text == "approved this merge request":
                yield parsing.approval(place, event.author)
            elif window.has(note["created_at"]) and event.text == "requested changes":
                yield event.but(kind="review", status="changes_requested", text="Requested changes.", ref=None)
            elif assignments and self._me and window.is_fresh(note["created_at"]):
                added = event.text.partition("unassigned @")[0]
                if added.startswith("assigned to ") and self._me.login in re.findall(r"@([\w.-]+)", added):
                    when = parsing.moment(note["created_at"])
                    yield events.assignment(event.place, event.author, self._me, when, data["web_url"])
        merged = data["state"] == "merged"
        ended = data.get("merged_at" if merged else "closed_at") or data["updated_at"]
        if place.pull and data["state"] in ("merged", "closed") and window.has(ended):
            by = parsing.account(data.get("merge_user" if merged else "closed_by"))
            yield events.ending(place, by, merged=merged, version=data["sha"] or "")

    async def _reconcile(self, repository: str, number: int, window: Window) -> AsyncIterator[Event]:
        where = parsing.project(repository, await self._api.get(repository))
        pull = await self._api.get(repository, path_of(number, pull=True))
        place = parsing.thread(where, pull, pull=True)
        _, notes = await self._read(place, pull)
        for event in self._said(place, pull, notes, window, assignments=False):
            yield event
        if pull["state"] == "opened" and (head := pull.get("head_pipeline")) and window.has(head["updated_at"]):
            yield parsing.on_pull(self._polled(where, head), pull)

    @staticmethod
    def _polled(where: Place, pipeline: Json) -> Event:
        return parsing.pipeline(where, pipeline).but(version=pipeline["updated_at"])

    async def _comment(self, address: Address, text: str) -> str:
        name, path = address["repository"], path_of(address["number"], pull=address["pull"])
        if (discussion := address.get("reply_to")) and not address.get("internal"):  # a reply can't be marked so
            with tolerating(404):  # if it was deleted, the answer goes below the others
                reply = await self._api.create(name, f"{path}/discussions/{discussion}/notes", body=text)
                return f"note/{reply['id']}"
        made = await self._api.create(name, f"{path}/notes", body=text, internal=address.get("internal", False))
        return f"note/{made['id']}"

    async def remote(self, repository: str) -> Remote:
        with self.answers():
            data = await self._api.get(repository)
            login = base64.b64encode(f"oauth2:{self._token}".encode()).decode()
            public = parsing.project(repository, data).public
            world = data["visibility"] == "public"
            return Remote(data["http_url_to_repo"], f"Basic {login}", data["default_branch"], public, world, data["id"])

    async def ci_log(self, repository: str, run: str, job: str | None = None, line: int | None = None) -> str:
        if not re.fullmatch("[0-9]{1,20}", run):
            raise ChannelError("a run is named as after `run:` in a CI trigger, such as 123", permanent=True)
        with self.answers():
            return await ci_logs.Logs(
                await self._failed_jobs(repository, run),
                lambda each: self._api.download(repository, f"/jobs/{each['id']}/trace"),
                ci_logs.of_runner,
            ).read(job, line)
