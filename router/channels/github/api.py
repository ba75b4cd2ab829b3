"""Requests to GitHub, with a token or as an App."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import urlencode

import httpx
from cachetools import LRUCache, TTLCache
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from gidgethub import abc, apps

from nightdesk.router.channels.base import CredentialsError
from nightdesk.router.channels.forge.client import Client, RefusedError, rate_limit_wait, tolerating
from nightdesk.router.channels.forge.events import Account, Json
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.channels import GitHub

_PAGE = 100
_TOKEN_SECONDS = 45 * 60  # an installation's token lasts an hour


class Api(abc.GitHubAPI):
    """GitHub's REST API. Each `path` argument is relative to the repository's own URL."""

    def __init__(self, http: httpx.AsyncClient, settings: GitHub) -> None:
        super().__init__("nightdesk", base_url=settings.api_url, cache=LRUCache(500))
        credential = "github.token" if settings.token else "github.private_key_file"
        self._client, self._settings = Client("GitHub", credential, http, _refusal), settings
        self._key = None if settings.token else _private_key(settings)
        self._tokens = TTLCache[str, str](10_000, _TOKEN_SECONDS)

    async def _request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes = b""
    ) -> tuple[int, Mapping[str, str], bytes]:
        try:
            response = await self._client.send(method, url, headers, content=body)
        except CredentialsError:
            self._tokens.clear()
            raise
        return response.status_code, response.headers, response.content

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def _jwt(self) -> str:
        assert self._key
        return apps.get_jwt(app_id=str(self._settings.app_id), private_key=self._key)

    async def token(self, repository: str) -> str:
        if self._settings.token:
            return self._settings.token.get_secret_value()
        if (token := self._tokens.get(repository)) is None:
            token = self._tokens[repository] = await self._new_token(repository)
        return token

    async def _new_token(self, repository: str) -> str:
        """Make a token for this repository alone. GitHub refuses an old name here, so a renamed one goes by id."""
        installation = await self.getitem(f"/repos/{repository}/installation", jwt=self._jwt())

        async def make(**only: object) -> str:
            url = f"/app/installations/{installation['id']}/access_tokens"
            return str((await self.post(url, data=only, jwt=self._jwt()))["token"])

        with tolerating(422):
            return await make(repositories=[repository.partition("/")[2]])
        about = await self.getitem(f"/repos/{repository}", oauth_token=await make(permissions={"metadata": "read"}))
        return await make(repository_ids=[about["id"]])

    async def identity(self) -> Account:
        if self._key:
            return Account(login=f"{(await self.getitem('/app', jwt=self._jwt()))['slug']}[bot]", bot=True)
        user = await self.getitem("/user", oauth_token=await self.token(""))
        return Account(login=user["login"], id=user["id"])

    async def get(self, repository: str, path: str = "", **query: object) -> Any:
        url = f"/repos/{repository}{path}" + (f"?{urlencode(query)}" if query else "")
        return await self.getitem(url, oauth_token=await self.token(repository))

    async def each(self, repository: str, path: str, field: str | None = None, **query: object) -> AsyncIterator[Json]:
        """Every page of a list, which may be one `field` of the answer.

        Pages go by number, because a full page that comes from the cache doesn't link to one that has been added.
        """
        for page in itertools.count(1):
            answer = await self.get(repository, path, **query, per_page=_PAGE, page=page)
            for item in (items := answer[field] if field else answer):
                yield item
            if len(items) < _PAGE:
                return

    async def create(self, repository: str, path: str, /, **data: object) -> Any:
        return await self.post(f"/repos/{repository}{path}", data=data, oauth_token=await self.token(repository))

    async def change(self, repository: str, path: str, /, **data: object) -> None:
        await self.patch(f"/repos/{repository}{path}", data=data, oauth_token=await self.token(repository))

    async def search_issues(self, repository: str, **query: object) -> list[Json]:
        found = await self.getitem(f"/search/issues?{urlencode(query)}", oauth_token=await self.token(repository))
        return list(found["items"])

    async def mutate(self, repository: str, mutation: str, **variables: object) -> None:
        url = self.base_url.rstrip("/").removesuffix("/v3") + "/graphql"
        headers = {"authorization": f"bearer {await self.token(repository)}", "user-agent": self.requester}
        response = await self._client.send("POST", url, headers, json={"query": mutation, "variables": variables})
        if errors := response.json().get("errors"):
            raise RefusedError("GitHub", 422, "POST /graphql", errors[0]["message"])

    async def download(self, repository: str, path: str) -> bytes:
        url = f"{self.base_url.rstrip('/')}/repos/{repository}{path}"
        return await self._client.download(url, {"authorization": f"token {await self.token(repository)}"})


def _refusal(response: httpx.Response, what: str) -> RefusedError:
    try:
        data = response.json()
        message = f"{data['message']} {data.get('errors') or ''}".strip()
    except (KeyError, TypeError, ValueError):
        message = response.reason_phrase
    status, headers = response.status_code, response.headers
    reset = headers.get("x-ratelimit-reset", "") if headers.get("x-ratelimit-remaining") == "0" else ""
    says_so = reset or "retry-after" in headers or "rate limit" in message.lower()
    limited = status == 429 or (status == 403 and says_so) or (status == 422 and "submitted too quickly" in message)
    return RefusedError("GitHub", status, what, message, rate_limit_wait(headers, reset) if limited else None)


def _private_key(settings: GitHub) -> str:
    if settings.app_id is None or settings.private_key_file is None:
        raise UserError("GitHub needs github.token, or github.app_id and github.private_key_file")
    try:
        key = settings.private_key_file.expanduser().read_text(encoding="utf-8-sig")
        load_pem_private_key(key.encode(), None)
    except OSError as error:
        raise UserError(f"github.private_key_file: {settings.private_key_file}: {error.strerror}") from None
    except (TypeError, ValueError, UnsupportedAlgorithm):
        raise UserError(f"github.private_key_file: {settings.private_key_file} is not an App's .pem key") from None
    return key
