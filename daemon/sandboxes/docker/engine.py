"""Talks to a Docker engine. Importing this needs the `docker` package."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound

from nightdesk.daemon.isolation import Container, RefusedError
from nightdesk.daemon.sandboxes.docker import images
from nightdesk.daemon.sandboxes.docker.mounts import Mount, bind

LABEL = "nightdesk.data"
SHARED = "use an engine on this machine's own kernel that sees the daemon's folders at the same paths"


class Engine:
    def __init__(self, api: docker.APIClient) -> None:
        self._api = api
        self._create: Callable[[dict[str, Any]], dict[str, str]] = api.create_container_from_config

    def problem(self, paths: list[Path]) -> str | None:
        """Return why this engine can't be used, or None. Our FIFOs need one kernel, one file system and one user."""
        info = self._api.info()
        if info["KernelVersion"] != os.uname().release:
            return f"its engine runs on another machine or in a virtual one: {SHARED}"
        if {"name=rootless", "name=userns"} & set(info.get("SecurityOptions") or ()):
            return "its engine is rootless or remaps users, so jobs could not write their files: use an ordinary one"
        # The engine checks mounts before it looks for the image, so this needs none and makes nothing.
        mounts = [bind(path, Path(f"/{number}")) for number, path in enumerate(paths)]
        try:
            self._create({"Image": f"sha256:{'0' * 64}", "HostConfig": {"Mounts": mounts}})
        except NotFound:
            pass
        except APIError as error:
            return f"its engine can't show a folder ({error.explanation}): {SHARED}"
        return None

    def image(self, name: str | None) -> dict[str, Any]:
        return images.obtain(self._api, name or images.default_name())

    def has_image(self, name: str | None) -> bool:
        describe: Callable[[str], object] = self._api.inspect_image
        try:
            describe(name or images.default_name())
        except NotFound:
            return False
        return True

    def limits(self, container: Container) -> dict[str, int]:
        memory = container.memory_mb * 2**20
        cpus = min(container.cpus, self._api.info()["NCPU"])  # the engine refuses more than it has
        limits = {"Memory": memory, "MemorySwap": memory, "NanoCpus": int(cpus * 1e9), "PidsLimit": container.processes}
        return limits | {"OomScoreAdj": 1000}  # a machine that is out of memory loses a job before the service

    def process(self, container: str) -> int:
        describe: Callable[[str], dict[str, Any]] = self._api.inspect_container
        return int(describe(container)["State"]["Pid"])

    def written(self, container: str) -> int:
        listed = self._api.containers(all=True, size=True, filters={"id": container})
        return sum(each.get("SizeRw") or 0 for each in listed)

    def launch(self, data: Path, settings: dict[str, Any], mounts: list[Mount], host: dict[str, Any]) -> str:
        """Runs a container until it prints `ready`, and returns its id. It removes itself when it exits."""
        container = self._make(data, settings, mounts, host)
        try:
            self._start(container)
        except Exception:
            self.remove(container)
            raise
        return container

    def run(self, data: Path, settings: dict[str, Any], mounts: list[Mount]) -> None:
        """Run a container with no network to its end, and raise `OSError` with its last output if it fails."""
        container = self._make(data, settings, mounts, {"NetworkMode": "none", "AutoRemove": False})
        try:
            with contextlib.closing(self._api.attach(container, stream=True)) as output:
                self._api.start(container)
                said = b"".join(deque(output, maxlen=5))
            if self._api.wait(container)["StatusCode"]:
                raise OSError(said.decode(errors="replace")[-500:])
        finally:
            self.remove(container)

    def _make(self, data: Path, settings: dict[str, Any], mounts: list[Mount], host: dict[str, Any]) -> str:
        confined = {"CapDrop": ["ALL"], "SecurityOpt": ["no-new-privileges"], "LogConfig": {"Type": "none"}}
        # This is the API's raw form, since the SDK's helpers add the user's proxy settings, passwords included.
        config = settings | {
            "Labels": {LABEL: str(data)},
            "Healthcheck": {"Test": ["NONE"]},
            "WorkingDir": "/",
            "HostConfig": {"AutoRemove": True} | host | confined | {"Mounts": mounts},
        }
        return self._create(config)["Id"]

    def _start(self, container: str) -> None:
        said = b""
        with contextlib.closing(self._api.attach(container, stream=True)) as output:
            self._api.start(container)
            limit = threading.Timer(self._api.timeout, output.close)
            limit.daemon = True
            limit.start()
            try:
                for chunk in output:
                    said = (said + chunk)[-2000:]
                    if b"ready" in said.split(b"\n"):
                        return
            finally:
                limit.cancel()
        raise RefusedError(f"The container did not start: {said.decode(errors='replace').strip() or 'no answer'}")

    def remove(self, container: str) -> None:
        with contextlib.suppress(NotFound):
            try:
                self._api.remove_container(container, v=True, force=True)
            except APIError as error:
                if error.status_code != 409:  # it is removing itself
                    raise
                self._api.wait(container, timeout=self._api.timeout, condition="removed")

    def containers(self, data: Path) -> dict[str, str]:
        """Return the state of each container that belongs to the daemon with this data folder."""
        listed = self._api.containers(all=True, filters={"label": f"{LABEL}={data}"})
        return {container["Id"]: container["State"] for container in listed}


@contextlib.contextmanager
def connect(host: str, seconds: int) -> Iterator[Engine]:
    """Connect to the engine. The SDK's errors become `RefusedError`, and a broken connection raises `OSError`."""
    try:
        client = docker.from_env(environment={**os.environ, "DOCKER_HOST": host}, timeout=seconds)
        with contextlib.closing(client):
            yield Engine(client.api)
    except APIError as error:
        raise RefusedError(f"Docker refused: {error.explanation}") from None
    except DockerException as error:
        raise RefusedError(f"Docker can't be used ({error}): start its engine, or correct DOCKER_HOST.") from None
