"""Requests to Gitea or Forgejo."""

import itertools
from typing import Any
from urllib.parse import urlencode

import httpx

from nightdesk.router.channels.forge.client import Client, RefusedError, rate_limit_wait
from nightdesk.router.channels.forge.events import Json

PAGE = 50  # the most that a server gives by default


class Api:
    """The REST API. Each `path` argument is relative to the repository's own URL, or with no repository to the root."""

    def __init__(self, http: httpx.AsyncClient, url: str, token: str) -> None:
        self._client = Client("Gitea", "gitea.token", http, _refusal)
        self._url, self._headers = f"{url.rstrip('/')}/api/v1", {"authorization": f"token {token}"}

    def _at(self, repository: str | None, path: str, query: dict[str, object] | None = None) -> str:
        url = f"{self._url}/repos/{repository}{path}" if repository else self._url + path
        return f"{url}?{urlencode(query)}" if query else url

    async def get(self, repository: str | None, path: str = "", **query: object) -> Any:
        return await self.send("GET", repository, path, query)

    async def all(self, repository: str | None, path: str, **query: object) -> list[Json]:
        """Fetch every page. Some lists are not paged, some are not counted, and a timeline counts only its page."""
        items: list[Json] = []
        for page in itertools.count(1):
            url = self._at(repository, path, query | {"limit": PAGE, "page": page})
            response = await self._client.send("GET", url, self._headers)
            if not (found := response.json()) or found[0] in items:
                break
            items += found
            if response.headers.get("x-total-count") == str(len(items)) and not path.endswith("/timeline"):
                break
        return items

    async def create(self, repository: str, path: str, /, **data: object) -> Any:
        return await self.send("POST", repository, path, json=data)

    async def send(self, method: str, repository: str | None, path: str, query: Json | None = None, **body: Any) -> Any:
        response = await self._client.send(method, self._at(repository, path, query), self._headers, **body)
        return response.json() if response.content else None

    async def download(self, repository: str, path: str) -> bytes:
        return await self._client.download(self._at(repository, path), self._headers)


def _refusal(response: httpx.Response, what: str) -> RefusedError:
    try:
        message = response.json()["message"] or response.reason_phrase
    except (KeyError, TypeError, ValueError):
        message = response.reason_phrase
    wait = rate_limit_wait(response.headers, "") if response.status_code == 429 else None
    return RefusedError("Gitea", response.status_code, what, message, wait)
