"""GitHub's issues and pull requests."""

import base64
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote, urlsplit

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Account, Json, Place
from nightdesk.router.channels.forge.tracker import LISTED, Item, Patch, Remark, Search, Tracker
from nightdesk.router.channels.github import parsing
from nightdesk.router.channels.github.api import Api
from nightdesk.router.intake.incoming import Attachment

_KINDS = {None: ("issue", "pull-request"), True: ("pull-request",), False: ("issue",)}
_IMAGES = "nightdesk/images"  # under refs/, and so neither a branch nor a tag: no clone gets them, and no CI runs


def _item(where: Place, data: Json) -> Item:
    merged = (data.get("pull_request") or data).get("merged_at") or data.get("merged")
    return Item(
        parsing.thread(where, data),
        data["title"],
        data.get("body") or "",
        data["html_url"],
        "merged" if merged else data["state"],
        parsing.account(data["user"]),
        [label["name"] for label in data["labels"]],
        bool(data.get("draft")),
        parsing.branch_of(data) if "head" in data else None,
        data.get("base", {}).get("ref", ""),
        data.get("head", {}).get("sha", ""),
        data.get("mergeable") is False,  # None while it is being worked out
        data,
    )


class GitHubTracker(Tracker):
    def __init__(self, api: Api) -> None:
        self._api = api

    async def item(self, where: Place, number: int, *, pull: bool) -> Item:
        data = {} if pull else await self._api.get(where.repository, f"/issues/{number}")
        if pull or "pull_request" in data:
            data = await self._api.get(where.repository, f"/pulls/{number}")
        elif data["repository_url"] != (await self._api.get(where.repository))["url"]:  # by a redirect
            raise ChannelError(f"#{number} has been moved to another repository", permanent=True)
        return _item(where, data)

    async def search(self, where: Place, search: Search) -> list[Item]:
        name, paged = where.repository, {"sort": "updated", "per_page": LISTED, "page": search.page}
        if not search.words and search.pulls is not False:
            path = "/pulls" if search.pulls else "/issues"  # the second has both kinds
            found = await self._api.get(name, path, state=search.state, direction="desc", **paged)
            return [_item(where, data) for data in found]
        about = await self._api.get(name)
        words = ['"' + re.sub(r'["\\]', " ", word) + '"' for word in search.words]
        terms = [f"repo:{about['full_name']}", *words, *([] if search.state == "all" else [f"is:{search.state}"])]
        found = []
        for kind in _KINDS[search.pulls]:  # a search must name one
            found += await self._api.search_issues(name, q=" ".join([*terms, f"is:{kind}"]), **paged)
        return [_item(where, data) for data in found if data["repository_url"] == about["url"]]

    async def file_issue(self, where: Place, title: str, body: str) -> Item:
        return _item(where, await self._api.create(where.repository, "/issues", title=title, body=body))

    async def issues_by(self, where: Place, author: Account) -> list[Item]:
        found = await self._api.get(where.repository, "/issues", creator=author.login, state="all", per_page=100)
        return [_item(where, data) for data in found if "pull_request" not in data]

    async def open_pull(self, where: Place, branch: str, base: str, title: str, body: str, *, draft: bool) -> Item:
        name = where.repository
        owner = (await self._api.get(name))["owner"]["login"]
        known = await self._api.get(name, "/pulls", state="open", head=f"{owner}:{branch}")
        pull = next((pull for pull in known if parsing.branch_of(pull) == branch), None)
        pull = pull or await self._api.create(
            name, "/pulls", head=branch, base=base, title=title, body=body, draft=draft
        )
        return _item(where, pull)

    async def edit(self, item: Item, title: str | None, body: str | None, draft: bool | None = None) -> None:
        name, path = item.place.repository, f"/{'pulls' if item.place.pull else 'issues'}/{item.place.number}"
        if changes := {key: value for key, value in {"title": title, "body": body}.items() if value is not None}:
            await self._api.change(name, path, **changes)
        if draft not in (None, item.draft):  # which the REST API can't change
            act = "convertPullRequestToDraft" if draft else "markPullRequestReadyForReview"
            mutation = f"mutation($id: ID!) {{ {act}(input: {{pullRequestId: $id}}) {{ clientMutationId }} }}"
            await self._api.mutate(name, mutation, id=item.data["node_id"])

    async def labels(self, repository: str) -> list[str]:
        return [label["name"] async for label in self._api.each(repository, "/labels")]

    async def add_labels(self, item: Item, labels: Sequence[str]) -> None:
        await self._api.create(item.place.repository, f"/issues/{item.place.number}/labels", labels=labels)

    async def ask_to_review(self, item: Item, login: str) -> None:
        _, is_team, team = login.partition("/")
        who = {"team_reviewers": [team]} if is_team else {"reviewers": [login]}
        await self._api.create(item.place.repository, f"/pulls/{item.place.number}/requested_reviewers", **who)

    async def patches(self, item: Item) -> Mapping[str, Patch]:
        return {
            file["filename"]: Patch(file.get("previous_filename") or file["filename"], file.get("patch", ""))
            async for file in self._api.each(item.place.repository, f"/pulls/{item.place.number}/files")
        }

    async def review(self, item: Item, text: str, remarks: Sequence[Remark], is_there: Callable[[str], bool]) -> None:
        if not all(map(is_there, [text, *(each.text for each in remarks)])):
            comments = [{"path": each.path, "line": each.line, "side": "RIGHT", "body": each.text} for each in remarks]
            review = {"event": "COMMENT", "commit_id": item.head, "body": text, "comments": comments}
            await self._api.create(item.place.repository, f"/pulls/{item.place.number}/reviews", **review)

    async def upload(self, place: Place, image: Attachment) -> str:
        """The API has no attachments. So the image gets a commit of its own, which the repository's readers can see."""
        name, commit = place.repository, None
        ref = f"{_IMAGES}/{hashlib.sha256(image.name.encode() + image.content).hexdigest()[:20]}"
        with tolerating(404):
            commit = (await self._api.get(name, f"/git/ref/{ref}"))["object"]["sha"]
        if commit is None:
            content = base64.b64encode(image.content).decode()
            blob = await self._api.create(name, "/git/blobs", content=content, encoding="base64")
            entry = {"path": image.name, "mode": "100644", "type": "blob", "sha": blob["sha"]}
            tree = await self._api.create(name, "/git/trees", tree=[entry])
            commit = (await self._api.create(name, "/git/commits", message="Store an image", tree=tree["sha"]))["sha"]
            await self._api.create(name, "/git/refs", ref=f"refs/{ref}", sha=commit)
        return f"{(await self._api.get(name))['html_url']}/blob/{commit}/{quote(image.name)}?raw=true"

    async def rerun(self, repository: str, run: str) -> None:
        if not re.fullmatch("[0-9]{1,20}", run):  # a check can be asked for again only by the app that made it
            raise ChannelError("only a run of GitHub Actions can be started again", permanent=True)
        await self._api.create(repository, f"/actions/runs/{run}/rerun-failed-jobs")

    async def is_protected(self, repository: str, branch: str) -> bool:
        return bool((await self._api.get(repository, f"/branches/{quote(branch)}"))["protected"])

    async def commit_address(self, repository: str, login: str) -> str:
        user = await self._api.getitem(f"/users/{quote(login, safe='')}", oauth_token=await self._api.token(repository))
        return f"{user['id']}+{user['login']}@users.noreply.{urlsplit(user['html_url']).hostname}"
