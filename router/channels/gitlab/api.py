"""Requests to GitLab."""

import itertools
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from nightdesk.router.channels.forge.client import Client, RefusedError, rate_limit_wait, tolerating
from nightdesk.router.channels.forge.events import Json


def path_of(number: int | None, *, pull: bool) -> str:
    return f"/{'merge_requests' if pull else 'issues'}/{number}"


class Api:
    """GitLab's REST API. Each `path` argument is relative to the project's own URL."""

    def __init__(self, http: httpx.AsyncClient, url: str, token: str) -> None:
        self._client = Client("GitLab", "gitlab.token", http, _refusal)
        self._url, self._headers = f"{url.rstrip('/')}/api/v4", {"private-token": token}

    def _at(self, project: object, path: str) -> str:
        return f"{self._url}/projects/{quote(str(project), safe='')}{path}"

    async def user(self) -> Any:
        return (await self._client.send("GET", f"{self._url}/user", self._headers)).json()

    async def users(self, username: str) -> list[Json]:
        url = f"{self._url}/users?{urlencode({'username': username})}"
        return list((await self._client.send("GET", url, self._headers)).json())

    async def get(self, project: str, path: str = "", **query: object) -> Any:
        url = self._at(project, path) + (f"?{urlencode(query)}" if query else "")
        return (await self._client.send("GET", url, self._headers)).json()

    async def all(self, project: str, path: str, **query: object) -> list[Json]:
        return await self._pages(self._at(project, path), query)

    async def members_of_group(self, group: str) -> list[Json]:
        return await self._pages(f"{self._url}/groups/{quote(group, safe='')}/members/all", {})

    async def _pages(self, url: str, query: dict[str, object]) -> list[Json]:
        """Fetch every page by number. The `next` link names the server as it knows itself, which may be wrong."""
        items: list[Json] = []
        for page in itertools.count(1):
            paged = urlencode(query | {"per_page": 100, "page": page})
            response = await self._client.send("GET", f"{url}?{paged}", self._headers)
            items += response.json()
            if "next" not in response.links:
                break
        return items

    async def create(self, project: str, path: str, /, **data: object) -> Any:
        return await self.write("POST", project, path, json=data)

    async def change(self, project: str, path: str, /, **data: object) -> Any:
        return await self.write("PUT", project, path, json=data)

    async def write(self, method: str, project: str, path: str, **body: Any) -> Any:
        with tolerating(405):
            return (await self._client.send(method, self._at(project, path), self._headers, **body)).json()
        moved = self._at((await self.get(project))["id"], path)  # only a GET is redirected from a project's old path
        return (await self._client.send(method, moved, self._headers, **body)).json()

    async def download(self, project: str, path: str) -> bytes:
        return await self._client.download(self._at(project, path), self._headers)


def _refusal(response: httpx.Response, what: str) -> RefusedError:
    try:
        data = response.json()
        message = data.get("message") or data.get("error_description") or data["error"]
    except (AttributeError, KeyError, ValueError):
        message = response.reason_phrase
    reset = response.headers.get("RateLimit-Reset", "")
    wait = rate_limit_wait(response.headers, reset) if response.status_code == 429 else None
    return RefusedError("GitLab", response.status_code, what, message, wait)
