"""Calls to the homeserver. Each has a deadline, is tried once, and fails with a `ChannelError` that holds no token."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, TypeVar

import aiohttp
from mautrix.api import API_CALLS, API_CALLS_FAILED, HTTPAPI, Method, Path, PathBuilder
from mautrix.errors import MatrixConnectionError, MatrixRequestError
from prometheus_client import REGISTRY
from pydantic import BaseModel, TypeAdapter, ValidationError

from nightdesk.router.channels.base import ChannelError, CredentialsError
from nightdesk.shared.base.retries import retry_after
from nightdesk.shared.base.text import headline

T = TypeVar("T")
Json = dict[str, Any]

TIMEOUT = 30
_LIMIT_SECONDS = 5  # to wait at a rate limit that names no time

# The library's import puts these into /metrics, where they would tell of a bridge that there is not.
REGISTRY.unregister(API_CALLS)  # type: ignore[arg-type]
REGISTRY.unregister(API_CALLS_FAILED)  # type: ignore[arg-type]


class RefusedError(ChannelError):
    """The homeserver refused the request, and would refuse it again."""

    def __init__(self, cause: str, status: int) -> None:
        super().__init__(f"The Matrix server refused: {cause}", permanent=True)
        self.status = status


class _Identity(BaseModel):
    user_id: str


class _Sent(BaseModel):
    event_id: str


class Api:
    def __init__(self, url: str, token: str) -> None:
        logging.getLogger("mau").setLevel(logging.CRITICAL)  # it logs what is sent
        self._url, self._token, self._me = url, token, ""

    @cached_property
    def client(self) -> HTTPAPI:
        session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), trust_env=True, raise_for_status=_check_limit)
        return HTTPAPI(self._url, self._token, client_session=session)

    async def me(self) -> str:
        self._me = self._me or (await self.get(_Identity, Path.v3.account.whoami)).user_id
        return self._me

    async def get(self, kind: type[T], path: PathBuilder, seconds: float = TIMEOUT, **query: str | None) -> T:
        given = {name: value for name, value in query.items() if value is not None}
        async with self.deadline(seconds):
            return _typed(kind, await self.client.request(Method.GET, path, query_params=given))

    async def post(self, kind: type[T], path: PathBuilder, body: Json, seconds: float = TIMEOUT) -> T:
        async with self.deadline(seconds):
            return _typed(kind, await self.client.request(Method.POST, path, body))

    async def put(self, kind: type[T], path: PathBuilder, body: Mapping[str, Any]) -> T:
        async with self.deadline():
            return _typed(kind, await self.client.request(Method.PUT, path, dict(body)))

    async def send(self, room: str, content: Json, transaction: str, kind: str = "m.room.message") -> str:
        """Send an event, and return its id. A repeat with the same `transaction` returns that id and sends nothing."""
        return (await self.put(_Sent, Path.v3.rooms[room].send[kind][transaction], content)).event_id

    @asynccontextmanager
    async def deadline(self, seconds: float = TIMEOUT) -> AsyncIterator[None]:
        """Limit a call's time, and turn the library's errors, which may hold whole pages, into `ChannelError`."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise ChannelError(f"The Matrix server did not answer within {seconds:.0f} s") from None
        except MatrixRequestError as error:
            raise self._failure(error) from None
        except (MatrixConnectionError, aiohttp.ClientError) as error:
            cause = error.__cause__ or error
            if isinstance(cause, aiohttp.ContentTypeError):
                raise _not_matrix() from None
            raise ChannelError(f"The Matrix server can't be reached ({type(cause).__name__})") from None
        except ValueError:
            raise _not_matrix() from None

    def _failure(self, error: MatrixRequestError) -> ChannelError:
        status = error.http_status
        cause = headline(f"{error.errcode}: {error.message}".replace(self._token, "[token]"), 200)
        if status == 401:
            return CredentialsError("The Matrix server does not take the token. Set a new one in matrix.token")
        if not error.errcode and status != 413:  # a proxy's answer, perhaps while the homeserver restarts
            return ChannelError(f"The Matrix server failed with HTTP {status}. If that lasts, check matrix.url")
        if status >= 500:
            return ChannelError(f"The Matrix server failed: {cause}")
        return RefusedError(cause if error.errcode else "it is too large", status)

    async def close(self) -> None:
        if "client" in vars(self):
            await self.client.session.close()


async def _check_limit(response: aiohttp.ClientResponse) -> None:
    """Raise at a rate limit, with the time to wait, which the library's own error leaves out."""
    if response.status == 429:
        response.release()
        wait = retry_after({"retry-after": response.headers.get("Retry-After", "")}, _LIMIT_SECONDS)
        raise ChannelError("The Matrix server's rate limit was reached", retry_after=wait)


def _typed(kind: type[T], answer: object) -> T:
    try:
        return TypeAdapter(kind).validate_python(answer)
    except ValidationError:
        raise _not_matrix() from None


def _not_matrix() -> ChannelError:
    return ChannelError("The answer is not a Matrix server's. Check matrix.url")
