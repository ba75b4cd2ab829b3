"""Slack's Web API, with a time-out, and every failure as a `ChannelError`. Only rate limits are waited out here."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import aiohttp
import httpx
from slack_sdk.errors import SlackApiError, SlackRequestError
from slack_sdk.http_retry.builtin_async_handlers import AsyncRateLimitErrorRetryHandler
from slack_sdk.http_retry.state import RetryState
from slack_sdk.web.async_client import AsyncWebClient
from slack_sdk.web.async_slack_response import AsyncSlackResponse

from nightdesk.router.channels.base import ChannelError, CredentialsError
from nightdesk.shared.base.retries import retry_after

TIMEOUT = 30
PAGE = 200

_PASSING = ("ratelimited", "rate_limited", "internal_error", "fatal_error", "service_unavailable", "request_timeout")
_WAITS = 10  # for one call
_BAD_TOKENS = {
    **dict.fromkeys(("invalid_auth", "not_authed"), "check the tokens in [slack]"),
    **dict.fromkeys(("token_revoked", "account_inactive"), "install the app again, and set its new token"),
    "token_expired": "set a new token in [slack]",
}
_REMEDIES = {
    "not_in_channel": "invite the app to the channel",
    "is_archived": "the channel has been archived",
    "channel_not_found": "check the channel's id, and invite the app to it",
}


class RefusedError(ChannelError):
    """Slack refused the request, and would refuse it again."""

    def __init__(self, code: str, needed: str | None) -> None:
        remedy = f"give the app the scope {needed}, and install it again" if needed else _REMEDIES.get(code)
        super().__init__(f"Slack refused: {code}{f'; {remedy}' if remedy else ''}", permanent=True)
        self.code = code


class _WaitOutLimits(AsyncRateLimitErrorRetryHandler):
    """The library's own wait fails on a `Retry-After` that is no whole number, and is a second if there is none."""

    async def prepare_for_next_attempt_async(self, *, state: RetryState, response: Any = None, **_: object) -> None:
        await asyncio.sleep(_wait({name.lower(): values[0] for name, values in response.headers.items()}))
        state.next_attempt_requested = True
        state.increment_current_attempt()


class Api:
    def __init__(self, token: str, url: str) -> None:
        self._token, self._url = token, url

    @cached_property
    def client(self) -> AsyncWebClient:
        session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT), trust_env=True)
        client = AsyncWebClient(self._token, self._url, session=session, retry_handlers=[])
        client.proxy = None  # the session reads the same variables, and NO_PROXY too
        return client

    @cached_property
    def patient(self) -> AsyncWebClient:
        """Return a client that waits out rate limits, for a series of calls that would have to start over."""
        client = copy.copy(self.client)
        client.retry_handlers = [_WaitOutLimits(_WAITS)]
        return client

    async def ask(self, method: str, **params: Any) -> dict[str, Any]:
        return await answer(self.client.api_call(method, http_verb="GET", params=params))

    async def pages(self, method: str, **params: Any) -> AsyncIterator[AsyncSlackResponse]:
        with _channel_errors():
            async for page in await self.patient.api_call(method, http_verb="GET", params=params | {"limit": PAGE}):
                yield page

    async def all(self, method: str, field: str, **params: Any) -> list[Any]:
        return [item async for page in self.pages(method, **params) for item in page[field]]

    def owns(self, url: httpx.URL) -> bool:
        """Return whether the URL is on the API's own host or one below it, such as files.slack.com."""
        api = httpx.URL(self._url)
        return (url.scheme, url.port) == (api.scheme, api.port) and f".{url.host}".endswith(f".{api.host}")

    async def close(self) -> None:
        if "client" in vars(self) and self.client.session:
            await self.client.session.close()


async def answer(call: Awaitable[AsyncSlackResponse]) -> dict[str, Any]:
    with _channel_errors():
        return dict((await call).data)  # type: ignore[arg-type]


@contextmanager
def _channel_errors() -> Iterator[None]:
    """Turn the library's errors into `ChannelError`. They hold URLs and whole responses, so their text is not used."""
    try:
        yield
    except SlackApiError as error:
        raise _failure(error.response) from None
    except SlackRequestError:
        raise ChannelError("Slack did not take the file") from None
    except TimeoutError:
        raise ChannelError(f"Slack did not answer within {TIMEOUT} s") from None
    except aiohttp.ClientError as error:
        raise ChannelError(f"Slack can't be reached ({type(error).__name__})") from None


def _wait(headers: Mapping[str, str]) -> float:
    return max(1, retry_after(headers, 30))


def _failure(response: object) -> ChannelError:
    if not isinstance(response, AsyncSlackResponse):
        return ChannelError("Slack's answer is not JSON")
    data = response.data if isinstance(response.data, dict) else {}
    if response.status_code == 429:
        return ChannelError("Slack's rate limit was reached", retry_after=_wait(response.headers))
    if (code := "invalid_auth" if response.status_code == 401 else str(data.get("error"))) in _BAD_TOKENS:
        return CredentialsError(f"Slack refused: {code}; {_BAD_TOKENS[code]}")
    if response.status_code != 200 or data.get("error") in (None, *_PASSING):
        return ChannelError(f"Slack failed: {data.get('error') or f'HTTP {response.status_code}'}")
    return RefusedError(data["error"], data.get("needed"))
