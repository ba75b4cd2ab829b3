"""Builds the default image and pulls named ones, once however many sessions ask."""

import hashlib
import io
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound

from nightdesk.daemon.isolation import RefusedError
from nightdesk.daemon.system import script

BUILD_SILENCE_SECONDS = 900

_lock = threading.Lock()
_under_way: dict[str, Future[dict[str, Any]]] = {}


def default_name() -> str:
    return f"nightdesk-sandbox:{hashlib.sha256(script('Dockerfile').encode()).hexdigest()[:12]}"


def obtain(api: APIClient, name: str) -> dict[str, Any]:
    """Return the image's description, building or pulling it if need be. Concurrent callers share one attempt."""
    with _lock:
        first = name not in _under_way
        attempt = _under_way.setdefault(name, Future())
    if first:
        try:
            attempt.set_result(_obtain(api, name))
        except Exception as error:
            attempt.set_exception(error)
        finally:
            with _lock:
                del _under_way[name]
    return attempt.result()


def _obtain(api: APIClient, name: str) -> dict[str, Any]:
    describe: Callable[[str], dict[str, Any]] = api.inspect_image
    try:
        return describe(name)
    except NotFound:
        pass
    ours = name == default_name()
    try:
        cause = _failure(_build(api, name) if ours else api.pull(name, stream=True, decode=True))
    except APIError as error:
        cause = str(error.explanation)
    if cause:
        raise RefusedError(f"The image {name} could not be {'built' if ours else 'pulled'}: {cause}")
    return describe(name)


def _build(api: APIClient, name: str) -> Iterable[dict[str, Any]]:
    # The recipe is our own, and the machine's network works even where the engine has no bridge.
    recipe = io.BytesIO(script("Dockerfile").encode())
    steps: Iterable[dict[str, Any]] = api.build(
        fileobj=recipe, tag=name, network_mode="host", rm=True, forcerm=True, decode=True, timeout=BUILD_SILENCE_SECONDS
    )
    return steps


def _failure(progress: Iterable[dict[str, Any]]) -> str | None:
    recent: deque[str] = deque(maxlen=20)
    for step in progress:
        if "error" in step:
            return f"{step['error']}\n{''.join(recent)[-2000:]}".strip()
        recent.append(step.get("stream", ""))
    return None
