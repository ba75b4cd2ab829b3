"""Gitea's issues and pull requests."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Account, Json, Place
from nightdesk.router.channels.forge.tracker import LISTED, Item, Patch, Remark, Search, Tracker, titled
from nightdesk.router.channels.gitea import parsing
from nightdesk.router.channels.gitea.api import PAGE, Api
from nightdesk.router.intake.incoming import Attachment

_DRAFT = "WIP: "
_FILE = re.compile(r'(?m)^\+\+\+ (?:b/(.+?)|"b/(.+)")\t?$')


def _item(where: Place, data: Json) -> Item:
    pull = data.get("pull_request") or data
    return Item(
        parsing.thread(where, data),
        data["title"],
        data["body"] or "",
        data["html_url"],
        "merged" if pull.get("merged") else data["state"],
        parsing.author(data),
        [label["name"] for label in data["labels"] or ()],
        bool(pull.get("draft")),
        parsing.branch_of(data) if "head" in data else None,
        data.get("base", {}).get("ref", ""),
        data.get("head", {}).get("sha", ""),
        data.get("mergeable") is False,  # which it also is for a draft, and while it is being checked
        data,
    )


def _unquoted(path: str) -> str:
    """Return a path that git has written with C's escapes."""
    return path.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


class GiteaTracker(Tracker):
    def __init__(self, api: Api) -> None:
        self._api = api

    async def item(self, where: Place, number: int, *, pull: bool) -> Item:
        data = {} if pull else await self._api.get(where.repository, f"/issues/{number}")
        if pull or data["pull_request"]:
            data = await self._api.get(where.repository, f"/pulls/{number}")
        return _item(where, data)

    async def search(self, where: Place, search: Search) -> list[Item]:
        query: Json = {"state": search.state, "q": " ".join(search.words), "limit": LISTED, "page": search.page}
        query |= {} if search.pulls is None else {"type": "pulls" if search.pulls else "issues"}
        return [_item(where, data) for data in await self._api.get(where.repository, "/issues", **query)]

    async def file_issue(self, where: Place, title: str, body: str) -> Item:
        return _item(where, await self._api.create(where.repository, "/issues", title=title, body=body))

    async def issues_by(self, where: Place, author: Account) -> list[Item]:
        query = {"type": "issues", "state": "all", "created_by": author.login, "limit": PAGE}
        return [_item(where, data) for data in await self._api.get(where.repository, "/issues", **query)]

    async def open_pull(self, where: Place, branch: str, base: str, title: str, body: str, *, draft: bool) -> Item:
        name, title = where.repository, titled(None, title, draft or None, _DRAFT)
        known = await self._api.all(name, "/pulls", state="open")
        pull = next((pull for pull in known if parsing.branch_of(pull) == branch), None)
        return _item(
            where, pull or await self._api.create(name, "/pulls", head=branch, base=base, title=title, body=body)
        )

    async def edit(self, item: Item, title: str | None, body: str | None, draft: bool | None = None) -> None:
        changes = {} if title is None and draft is None else {"title": titled(item, title, draft, _DRAFT)}
        changes |= {} if body is None else {"body": body}
        await self._api.send("PATCH", item.place.repository, f"/issues/{item.place.number}", json=changes)

    async def _labels(self, repository: str) -> dict[str, int]:
        found = await self._api.all(repository, "/labels")
        with tolerating(403, 404):  # its owner may be a person
            found = await self._api.all(None, f"/orgs/{repository.partition('/')[0]}/labels") + found
        return {label["name"]: label["id"] for label in found}

    async def labels(self, repository: str) -> list[str]:
        return list(await self._labels(repository))

    async def add_labels(self, item: Item, labels: Sequence[str]) -> None:
        name, ids = item.place.repository, await self._labels(item.place.repository)
        await self._api.create(name, f"/issues/{item.place.number}/labels", labels=[ids[label] for label in labels])

    async def ask_to_review(self, item: Item, login: str) -> None:
        _, is_team, team = login.partition("/")
        who = {"team_reviewers": [team]} if is_team else {"reviewers": [login]}
        await self._api.create(item.place.repository, f"/pulls/{item.place.number}/requested_reviewers", **who)

    async def patches(self, item: Item) -> Mapping[str, Patch]:
        diff = await self._api.download(item.place.repository, f"/pulls/{item.place.number}.diff")
        files = ((_FILE.search(text), text) for text in diff.decode(errors="replace").split("\ndiff --git "))
        return {(path := found[1] or _unquoted(found[2])): Patch(path, text) for found, text in files if found}

    async def review(self, item: Item, text: str, remarks: Sequence[Remark], is_there: Callable[[str], bool]) -> None:
        if not all(map(is_there, [text, *(each.text for each in remarks)])):
            comments = [{"path": each.path, "new_position": each.line, "body": each.text} for each in remarks]
            await self._submit(item.place.repository, item.place.number, text, comments)

    async def _submit(self, name: str, number: int | None, text: str, comments: list[Json]) -> Json:
        """Post a review. One that failed half-way is left as a draft, whose comments would go out with this one."""
        path, me = f"/pulls/{number}/reviews", await self._api.get(None, "/user")
        for review in await self._api.all(name, path):
            if review["state"] == "PENDING" and review["user"]["id"] == me["id"]:
                await self._api.send("DELETE", name, f"{path}/{review['id']}")
        return dict(await self._api.create(name, path, event="COMMENT", body=text, comments=comments))

    async def reply(self, name: str, number: int, review: str, root: str, *, text: str) -> Json | None:
        """Answer an inline comment in the best way that the server has. Return None if that comment is gone."""
        comments = f"/pulls/{number}/reviews/{review}/comments"
        with tolerating(404, 405):  # Gitea 1.27
            return dict(await self._api.create(name, f"/pulls/{number}/comments/{root}/replies", body=text))
        asked = None
        with tolerating(404):
            asked = next((each for each in await self._api.get(name, comments) if str(each["id"]) == root), None)
        if asked is None:
            return None
        path, new, old = parsing.line_of(asked)
        answer = {"path": path, "new_position": new, "old_position": old, "body": text}
        with tolerating(404, 405):  # Forgejo
            return dict(await self._api.create(name, comments, **answer))
        made = await self._submit(name, number, "", [answer])
        return dict((await self._api.get(name, f"/pulls/{number}/reviews/{made['id']}/comments"))[0])

    async def upload(self, place: Place, image: Attachment) -> str:
        path, name = f"/issues/{place.number}/assets", f"{hashlib.sha256(image.content).hexdigest()[:8]}-{image.name}"
        file = next((each for each in await self._api.get(place.repository, path) if each["name"] == name), None)
        file = file or await self._api.send("POST", place.repository, path, files={"attachment": (name, image.content)})
        return str(file["browser_download_url"])

    async def run_id(self, repository: str, run: str) -> int:
        """Return the id of the run with this number in its link, which need not be the same."""
        with tolerating(403, 404):
            for each in (await self._api.get(repository, "/actions/runs", limit=PAGE))["workflow_runs"] or ():
                if each["html_url"].endswith(f"/actions/runs/{run}"):
                    return int(each["id"])
            raise ChannelError("there is no such recent run. Name it as after `run:` in a CI trigger", permanent=True)
        raise ChannelError("this server keeps its runs from our token, so run the check yourself", permanent=True)

    async def rerun(self, repository: str, run: str) -> None:
        path = f"/actions/runs/{await self.run_id(repository, run)}/rerun-failed-jobs"
        with tolerating(404, 405):
            await self._api.create(repository, path)
            return
        raise ChannelError("this server's API can't start a run again, so a person must", permanent=True)

    async def is_protected(self, repository: str, branch: str) -> bool:
        return bool((await self._api.get(repository, f"/branches/{quote(branch)}"))["protected"])

    async def commit_address(self, repository: str, login: str) -> str:
        """The server's domain for hidden addresses shows only in those that it makes up, as for an owner."""
        user = await self._api.get(None, f"/users/{quote(login, safe='')}")
        domain = (await self._api.get(repository))["owner"]["email"].rpartition("@")[2]
        return f"{user['login'].lower()}@{domain}"
