"""A client of the HTTP API, for the commands that talk to a running service.

httpx is slow to import, so it is loaded only once a command runs.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from nightdesk.cli import folder
from nightdesk.cli.options import data_option
from nightdesk.cli.terminal import aside, command_line, local_user
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline

if TYPE_CHECKING:
    import httpx

Json = dict[str, Any]

_RECONNECT_SECONDS = 120
_PATIENT = (5, None, None, None)  # only connecting has a time limit


class UnreachableError(UserError):
    pass


def path(*parts: str) -> str:
    return "/v1/" + "/".join(quote(clean(part), safe="") for part in parts)


class Client:
    def __init__(self, data: Path, *, use_environment: bool = True) -> None:
        import httpx

        from nightdesk.shared.base import outbound

        environment = os.environ if use_environment else {}
        self.data = data
        self._remote = environment.get("NIGHTDESK_URL")
        self._token = environment.get("NIGHTDESK_API_TOKEN")
        if self._remote and not self._token:
            raise UserError("NIGHTDESK_URL is set, so NIGHTDESK_API_TOKEN must be too")
        if self._remote and not self._remote.lower().startswith(("http://", "https://")):
            raise UserError("NIGHTDESK_URL must start with http:// or https://")
        self._token_source = "NIGHTDESK_API_TOKEN" if self._token else str(data / folder.TOKEN)
        self._token = (self._token or folder.read(data, folder.TOKEN) or "").strip()
        if not self._token:
            raise self._not_running()
        if not (self._token.isascii() and self._token.isprintable()):
            raise UserError(f"The token in {self._token_source} must be printable ASCII")
        headers = {"Authorization": f"Bearer {self._token}"}
        if self.remote:
            outbound.prepare()
        self._http = httpx.Client(headers=headers, timeout=httpx.Timeout(150, connect=5), trust_env=self.remote)

    @property
    def remote(self) -> bool:
        return bool(self._remote)

    @property
    def url(self) -> str:
        """Return the service's address. It is looked up each time, since a restarted service may be on another port."""
        if url := self._remote or folder.read(self.data, folder.ADDRESS):
            return url.rstrip("/")
        raise self._not_running()

    @cached_property
    def person(self) -> str:
        """Return whom this client speaks for: its token's person, or with the operator's token, the local user."""
        if (caller := self.get(path("status"))["caller"]) != "operator":
            return str(caller)
        return local_user()

    def link(self) -> str:
        """Return a link that signs one browser in to the dashboard."""
        made = self.post(path("links"), sender=self.person)
        return str(self.url + made["path"] if self.remote or not made["url"] else made["url"])

    def command(self, *words: str) -> str:
        """Return a command line that reaches this same service."""
        return command_line(*words, *([] if self.remote else folder.option(self.data)))

    def get(self, route: str, **params: Any) -> Any:
        return _json(self.request("GET", route, params=params))

    def post(self, route: str, body: Json | None = None, **params: Any) -> Any:
        response = self.request("POST", route, params=params, json=body)
        return _json(response) if response.content else None

    def items(self, route: str, *, id: str = "id", **params: Any) -> Iterator[Json]:
        while True:
            page = self.get(route, limit=1000, **params)
            yield from page["items"]
            if not page["more"]:
                return
            params["after"] = page["items"][-1][id]

    def request(self, method: str, route: str, **options: Any) -> "httpx.Response":
        with self._reaching() as url:
            return self._checked(self._http.request(method, url + route, **options))

    def lines(self, route: str, body: Json) -> Iterator[Json]:
        """Post `body`, and yield the answer's JSON lines as they come, however long they take."""
        with self._reaching() as url, self._http.stream("POST", url + route, json=body, timeout=_PATIENT) as response:
            yield from map(json.loads, self._checked(response).iter_lines())

    def follow(self, after: int, tell: Callable[[str], None] = aside) -> Iterator[tuple[int, str, Json]]:
        """Yield every event after this id, with none missed or repeated across a restart of the service."""
        from httpx_sse import connect_sse

        lost_at = None
        while lost_at is None or time.monotonic() - lost_at < _RECONNECT_SECONDS:
            with suppress(UnreachableError), self._reaching() as url:
                headers = {"Last-Event-ID": str(after)}
                with connect_sse(self._http, "GET", url + path("events"), headers=headers) as source:
                    if source.response.status_code == 410 and after:  # all that is kept comes after it
                        tell("Some events are too old to be shown: the service no longer has them.")
                        after = 0
                        continue
                    if source.response.status_code < 500:
                        self._checked(source.response)
                        lost_at = None
                        for event in source.iter_sse():
                            if event.data:
                                yield (after := int(event.id)), event.event, json.loads(event.data)
            if lost_at is None:
                lost_at = time.monotonic()
                tell("Lost the connection to Nightdesk; waiting for it to come back.")
            time.sleep(0.5)
        raise UnreachableError("Nightdesk has not come back. Requests are kept, and go on when it does")

    @contextmanager
    def _reaching(self) -> Iterator[str]:
        """Yield the service's address, and turn a failure to reach it into `UnreachableError`."""
        import httpx

        url = self.url
        try:
            yield url
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise UnreachableError(f"Cannot reach Nightdesk at {url} ({error}). Is `nightdesk up` running?") from None

    def _not_running(self) -> UnreachableError:
        return UnreachableError(
            f"No service is running on {self.data}. Start one with `nightdesk up`, pass its --data, "
            "or set NIGHTDESK_URL"
        )

    def _checked(self, response: "httpx.Response") -> "httpx.Response":
        if response.is_success:
            return response
        if response.status_code == 401:
            raise UserError(
                f"The service refused the token in {self._token_source}. "
                f"The right one is in the file {folder.TOKEN} in the service's data folder"
            )
        response.read()
        try:
            detail = response.json()["detail"]
        except (ValueError, KeyError, TypeError):
            detail = f"{response.url} answered {response.status_code}: {headline(response.text)}"
        raise UserError(detail)


def given(**filters: str | None) -> Json:
    """Return the filters that the user gave, as a request's parameters."""
    return {name: clean(value) for name, value in filters.items() if value is not None}


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the option --data, and pass it a `client` for that service."""

    @data_option
    @wraps(command)
    def run(data: Path, **options: Any) -> None:
        command(client=Client(data), **options)

    return run


def _json(response: "httpx.Response") -> Any:
    try:
        return response.json()
    except ValueError:
        raise UserError(f"{response.url} did not answer in JSON. Is that Nightdesk's address?") from None
