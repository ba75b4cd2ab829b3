"""The HTTP client of every forge. It sends a token only to the server that the token is meant for."""

import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from nightdesk.router.channels.base import ChannelError, CredentialsError
from nightdesk.shared.base.retries import retry_after
from nightdesk.shared.base.text import clip

_TIMEOUT = 20
_MOST_REDIRECTS = 5
_MOST_DOWNLOAD_BYTES = 16 * 2**20


class RefusedError(ChannelError):
    """The forge answered with an error status."""

    def __init__(self, service: str, status: int, what: str, message: object, wait: float | None = None) -> None:
        cause = f"{service} answered {status} to {what}: {clip(str(message), 300)}"
        passing = wait is not None or status >= 500 or status == 408
        super().__init__(cause, permanent=not passing, retry_after=wait or 0)
        self.status = status


@contextmanager
def tolerating(*statuses: int) -> Iterator[None]:
    """Leave the block quietly if the forge refuses with one of these statuses. A rate limit's 403 is still raised."""
    try:
        yield
    except RefusedError as error:
        if not (error.permanent and error.status in statuses):
            raise


def rate_limit_wait(headers: Mapping[str, str], reset: str) -> float:
    """Return the seconds to wait: as `Retry-After` says, else until the Unix time `reset`, else a minute."""
    return retry_after(headers, max(1, int(reset) - time.time()) if reset.isdecimal() else 60)


@dataclass(frozen=True)
class Client:
    service: str
    credential: str  # the setting that a 401 is about
    http: httpx.AsyncClient
    refusal: Callable[[httpx.Response, str], ChannelError]  # makes the error from a response and its request line

    async def send(self, method: str, url: str, headers: Mapping[str, str], **body: Any) -> httpx.Response:
        async with self._open(method, url, headers, body, anywhere=False) as response:
            await response.aread()
            return response

    async def download(self, url: str, headers: Mapping[str, str]) -> bytes:
        """Download a file, following redirects to other servers without the token. Only a long file's end is kept."""
        content, cut = bytearray(), False
        async with self._open("GET", url, headers, {}, anywhere=True) as response:
            async for chunk in response.aiter_bytes():
                content += chunk
                cut |= len(content) > _MOST_DOWNLOAD_BYTES
                del content[:-_MOST_DOWNLOAD_BYTES]
        return (b"[Only the last %d MiB are kept.]\n" % (_MOST_DOWNLOAD_BYTES >> 20) if cut else b"") + content

    @asynccontextmanager
    async def _open(
        self, method: str, url: str, headers: Mapping[str, str], body: dict[str, Any], *, anywhere: bool
    ) -> AsyncIterator[httpx.Response]:
        """Send the request, and repeat it where a redirect points. httpx would make a POST a GET, and leak a token."""
        at = httpx.URL(url)
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                options: dict[str, Any] = {"headers": headers, "timeout": _TIMEOUT, "follow_redirects": False}
                async with self.http.stream(method, at, **options, **body) as response:
                    if response.is_success or response.status_code == 304:
                        yield response
                        return
                    await response.aread()
                if not response.has_redirect_location:
                    refused = self.refusal(response, f"{method} {httpx.URL(url).path}")
                    if response.status_code == 401 and headers:
                        raise CredentialsError(f"{refused}. To go on, set a new {self.credential}")
                    raise refused
                there = at.join(response.headers["location"])
                if not _same_server(at, there):
                    if not anywhere:
                        cause = f"{self.service} redirects to another server, {there.scheme}://{there.netloc.decode()}"
                        raise ChannelError(f"{cause}. If it has moved, change the settings", permanent=True)
                    headers = {}
                at = there
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ChannelError(f"{self.service} can't be reached ({_cause(error)})") from None
        raise ChannelError(f"{self.service} answered with too many redirects", permanent=True)


def _same_server(here: httpx.URL, there: httpx.URL) -> bool:
    """Return whether both URLs name one server. A step up from HTTP to HTTPS on the usual ports counts as one."""
    secured = here.scheme == there.scheme or (there.scheme == "https" and there.port is None)
    return secured and (here.host, here.port) == (there.host, there.port)


def _cause(error: BaseException) -> str:
    inner: BaseException | None = error
    while inner and not isinstance(inner, ssl.SSLCertVerificationError):
        inner = inner.__cause__ or inner.__context__
    if isinstance(inner, ssl.SSLCertVerificationError):
        return f"its certificate is refused: {inner.verify_message}. For a private authority, set SSL_CERT_FILE"
    return type(error).__name__
