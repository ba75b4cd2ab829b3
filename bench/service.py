"""Starts real `nightdesk` processes in a scratch folder, with none of their user's keys or settings."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from nightdesk.shared.base.errors import UserError

NIGHTDESK = (sys.executable, "-P", "-m", "nightdesk.cli")
START_SECONDS = 180

Settings = Mapping[str, object]  # `models__router` is NIGHTDESK_MODELS__ROUTER


@dataclass(frozen=True)
class Service:
    data: Path
    http: httpx.Client  # as the operator
    pids: list[int]


def on_model(url: str) -> Settings:
    names = {"models__router": "openai/light", "models__worker": "openai/strong"}
    return names | {"models__api_base": url, "models__api_key": "scripted"}


def until(done: Callable[[], object], what: str, seconds: float = START_SECONDS, pause: float = 0.1) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise UserError(f"Gave up after {seconds:g} s of waiting for {what}")
        time.sleep(pause)


@contextmanager
def process(command: Sequence[str], settings: Settings, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    inherited = {k: v for k, v in os.environ.items() if not (k.startswith("NIGHTDESK_") or k.endswith("_API_KEY"))}
    own = {f"NIGHTDESK_{name.upper()}": str(value) for name, value in settings.items()}
    with log.open("a") as output:
        environment = inherited | own | {"no_proxy": "127.0.0.1"}
        child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield child
    finally:
        child.terminate()
        child.wait()


@contextmanager
def running(data: Path, settings: Settings, command: Sequence[str] = (*NIGHTDESK, "up")) -> Iterator[Service]:
    """Run a process that serves the API for the block. It may not yet be able to run a task: see `ready`."""
    data.mkdir(exist_ok=True)
    address, log = data / "address", data / "output"
    address.unlink(missing_ok=True)
    with process([*command, "--port=0", f"--data={data}"], settings, log) as child:
        until(lambda: address.exists() or child.poll() is not None, "the service to start")
        if child.poll() is not None:
            raise UserError(f"The service did not start. It said:\n{log.read_text()}")
        url, token = (file.read_text().strip() for file in (address, data / "api_token"))
        with httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60
        ) as http:
            yield Service(data, http, [child.pid])


def ready(service: Service) -> Service:
    try:
        until(lambda: service.http.get("/readyz").is_success, "the service to be ready")
    except UserError as error:
        said = (service.data / "output").read_text()[-3000:]
        raise UserError(f"{error}: {service.http.get('/readyz').text}\nIt said:\n{said}") from None
    return service
