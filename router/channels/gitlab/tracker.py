"""GitLab's issues and merge requests."""

import re
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote, urlsplit

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Account, Json, Place
from nightdesk.router.channels.forge.tracker import LISTED, Item, Patch, Remark, Search, Tracker, titled
from nightdesk.router.channels.gitlab import parsing
from nightdesk.router.channels.gitlab.api import Api, path_of
from nightdesk.router.intake.incoming import Attachment

_DRAFT = "Draft: "


def _item(where: Place, data: Json) -> Item:
    pull = "source_branch" in data
    return Item(
        parsing.thread(where, data, pull=pull),
        data["title"],
        data["description"] or "",
        data["web_url"],
        data["state"] if data["state"] in ("closed", "merged") else "open",
        parsing.account(data["author"]),
        data["labels"],
        bool(data.get("draft")),
        parsing.branch_of(data) if pull else None,
        data.get("target_branch", ""),
        data.get("sha") or "",
        bool(data.get("has_conflicts")),
        data,
    )


def _path(item: Item) -> str:
    return path_of(item.place.number, pull=item.place.pull)


class GitLabTracker(Tracker):
    def __init__(self, api: Api) -> None:
        self._api = api

    async def item(self, where: Place, number: int, *, pull: bool) -> Item:
        return _item(where, await self._api.get(where.repository, path_of(number, pull=pull)))

    async def search(self, where: Place, search: Search) -> list[Item]:
        query: Json = {"order_by": "updated_at", "per_page": LISTED, "page": search.page}
        query |= {"search": " ".join(search.words)} if search.words else {}
        found = []
        for kind in {None: ("issues", "merge_requests"), True: ("merge_requests",), False: ("issues",)}[search.pulls]:
            closed = ("closed",) if kind == "issues" else ("closed", "merged")
            for state in {"open": ("opened",), "closed": closed, "all": ("all",)}[search.state]:
                with tolerating(403):  # the project has turned this kind off
                    found += await self._api.get(where.repository, f"/{kind}", state=state, **query)
        return [_item(where, data) for data in found]

    async def file_issue(self, where: Place, title: str, body: str) -> Item:
        return _item(where, await self._api.create(where.repository, "/issues", title=title, description=body))

    async def issues_by(self, where: Place, author: Account) -> list[Item]:
        found = await self._api.get(where.repository, "/issues", author_id=author.id, per_page=100)
        return [_item(where, data) for data in found]

    async def open_pull(self, where: Place, branch: str, base: str, title: str, body: str, *, draft: bool) -> Item:
        name, title = where.repository, titled(None, title, draft or None, _DRAFT)
        known = await self._api.all(name, "/merge_requests", state="opened", source_branch=branch)
        pull = next(filter(parsing.branch_of, known), None) or await self._api.create(
            name, "/merge_requests", source_branch=branch, target_branch=base, title=title, description=body
        )
        return _item(where, pull)

    async def edit(self, item: Item, title: str | None, body: str | None, draft: bool | None = None) -> None:
        changes = {} if title is None and draft is None else {"title": titled(item, title, draft, _DRAFT)}
        changes |= {} if body is None else {"description": body}
        await self._api.change(item.place.repository, _path(item), **changes)

    async def labels(self, repository: str) -> list[str]:
        return [label["name"] for label in await self._api.all(repository, "/labels")]

    async def add_labels(self, item: Item, labels: Sequence[str]) -> None:
        await self._api.change(item.place.repository, _path(item), add_labels=",".join(labels))

    async def ask_to_review(self, item: Item, login: str) -> None:
        name, user = item.place.repository, await self._user(login)
        present = [each["id"] for each in (await self._api.get(name, _path(item)))["reviewers"]]
        if user["id"] not in present:
            changed = await self._api.change(name, _path(item), reviewer_ids=[*present, user["id"]])
            if user["id"] not in [each["id"] for each in changed["reviewers"]]:  # it drops them without a word
                raise ChannelError("they can't read it, or this GitLab allows only one reviewer", permanent=True)

    async def _user(self, login: str) -> Json:
        if not (found := await self._api.users(login)):
            raise ChannelError("there is no such account", permanent=True)
        return found[0]

    async def patches(self, item: Item) -> Mapping[str, Patch]:
        files = await self._api.all(item.place.repository, f"{_path(item)}/diffs")
        return {file["new_path"]: Patch(file["old_path"], file["diff"]) for file in files}

    async def review(self, item: Item, text: str, remarks: Sequence[Remark], is_there: Callable[[str], bool]) -> None:
        name, patches = item.place.repository, await self.patches(item)
        for remark in (each for each in remarks if not is_there(each.text)):
            patch = patches.get(remark.path, Patch(remark.path, ""))
            position = item.data["diff_refs"] | {"position_type": "text", "old_path": patch.old_path}
            position |= {"new_path": remark.path, "new_line": remark.line}
            if old := patch.lines.get(remark.line):  # an unchanged line needs both of its numbers
                position["old_line"] = old
            await self._api.create(name, f"{_path(item)}/discussions", body=remark.text, position=position)
        if not is_there(text):
            await self._api.create(name, f"{_path(item)}/notes", body=text)

    async def upload(self, place: Place, image: Attachment) -> str:
        file = {"file": (image.name, image.content)}
        return str((await self._api.write("POST", place.repository, "/uploads", files=file))["url"])

    async def rerun(self, repository: str, run: str) -> None:
        if not re.fullmatch("[0-9]{1,20}", run):
            raise ChannelError("a run is named as after `run:` in a CI trigger, such as 123", permanent=True)
        await self._api.create(repository, f"/pipelines/{run}/retry")

    async def is_protected(self, repository: str, branch: str) -> bool:
        return bool((await self._api.get(repository, f"/repository/branches/{quote(branch, safe='')}"))["protected"])

    async def commit_address(self, repository: str, login: str) -> str:
        user = await self._user(login)
        return f"{user['id']}-{user['username']}@users.noreply.{urlsplit(user['web_url']).hostname}"
