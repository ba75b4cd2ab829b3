"""A real service whose clocks are scaled, the posting of lines on time, and a chat that receives its messages."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from nightdesk.bench import service
from nightdesk.bench.day.provider import sleep_until
from nightdesk.bench.exchange import Json
from nightdesk.bench.service import Service, Settings
from nightdesk.bench.wire import Response, Server
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import main as defaults

_CLIENTS = 32
_PAGE = 1000
_UNCAPPED: Settings = {f"budget__{cap}_tokens": 10**12 for cap in ("daily", "person_daily", "session")}


def scaled(model_url: str, speed: float) -> Settings:
    """Return settings with the default waits at this speed, the windows of well-known models, and no cap on tokens."""
    windows = {"router": ("light", 40_000), "worker": ("strong", 160_000)}
    windows |= {"watchdog": ("light", 16_000), "summary": ("light", 24_000)}
    models: Json = {role: {"name": f"openai/{name}", "context_tokens": size} for role, (name, size) in windows.items()}
    models |= {"api_base": model_url, "api_key": "scripted"}
    return {
        **_UNCAPPED,
        "models": json.dumps(models | {"summary_seconds": defaults.Models().summary_seconds / speed}),
        "router__batch_seconds": defaults.Router().batch_seconds / speed,
        "watchdog__judge_seconds": defaults.Watchdog().judge_seconds / speed,
    }


@contextmanager
def serving(data: Path, settings: Settings) -> Iterator[Service]:
    """Run a service for the block, and stop its sessions at the end, since their jobs would outlive it."""
    with service.running(data, {"sandbox__kind": "host", **settings}) as running:
        try:
            yield service.ready(running)
        except httpx.HTTPError as error:
            said = (data / "output").read_text()[-2000:]
            raise UserError(f"The service failed to answer ({error}). It last said:\n{said}") from None
        finally:
            with suppress(httpx.HTTPError):
                for session in live_sessions(running):
                    running.http.post(f"/v1/sessions/{session['id']}/stop")


def listed(running: Service, what: str, **filters: str | list[str]) -> list[Json]:
    """Return the first 1,000 items of a listing."""
    page = running.http.get(f"/v1/{what}", params={"limit": str(_PAGE), **filters}).raise_for_status()
    return list(page.json()["items"])


def pending(running: Service) -> set[str]:
    """Return the ids of all the triggers that are undecided."""
    found = page = listed(running, "triggers", state="pending")
    while len(page) == _PAGE:
        found = found + (page := listed(running, "triggers", state="pending", after=found[-1]["id"]))
    return {trigger["id"] for trigger in found}


def live_sessions(running: Service) -> list[Json]:
    return listed(running, "sessions", state=["queued", "running", "waiting"])


def status(running: Service) -> Json:
    return dict(running.http.get("/v1/status").raise_for_status().json())


def post(running: Service, trigger: Json) -> str:
    return str(running.http.post("/v1/triggers", json=trigger).raise_for_status().json()["id"])


def post_on_time(
    running: Service, triggers: Sequence[tuple[float, Json]], progress: Callable[[int], None]
) -> list[str]:
    """Post each trigger at its moment, without waiting for the one before, and return their ids."""
    with ThreadPoolExecutor(_CLIENTS) as clients:
        posted = []
        for moment, trigger in triggers:
            sleep_until(moment)
            posted.append(clients.submit(post, running, trigger))
            progress(len(posted))
    return [each.result() for each in posted]


@contextmanager
def chat() -> Iterator[tuple[str, dict[str, Json]]]:
    """Yield a reply webhook's address, and the messages that it gets, by id, each with when it was `received`."""
    messages: dict[str, Json] = {}

    def receive(authorization: str, raw: bytes) -> Response:
        message = json.loads(raw)
        messages.setdefault(message["id"], message | {"received": time.monotonic()})
        return Response(200, {})

    with Server(receive, "/") as server:
        yield f"{server.url}/", messages
