"""Talks to an engine that has Docker's API. Importing this needs the `docker` package."""

import contextlib
import logging
import os
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound
from docker.utils import version_gte

from nightdesk.daemon.isolation import Container, RefusedError
from nightdesk.daemon.sandboxes.docker import images
from nightdesk.daemon.sandboxes.docker.mounts import Mount, bind

log = logging.getLogger(__name__)

LABEL = "nightdesk.data"
VOLUME_LABEL = "nightdesk.volume"  # tells apart daemons on several machines whose data folders have the same path
SUBPATHS = "1.45"  # the first version of the API that mounts a part of a volume
# The relay gives files to the jobs' user, and measures and ends their processes.
RELAY_POWERS = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SYS_PTRACE"]

_CONTROLLERS = {"MemoryLimit": "memory", "SwapLimit": "memory", "CpuCfsQuota": "cpu", "PidsLimit": "pids"}
# Each engine is asked these once, as Podman takes up to a second to answer.
_VERSIONS: dict[str, str] = {}
_INFO: dict[str, dict[str, Any]] = {}
_VOLUMES: dict[str, Path] = {}


class Engine:
    def __init__(self, host: str, api: docker.APIClient) -> None:
        self._host, self._api = host, api
        self._create: Callable[[dict[str, Any]], dict[str, str]] = api.create_container_from_config

    @property
    def _info(self) -> dict[str, Any]:
        if self._host not in _INFO:
            info = self._api.info()
            info["Podman"] = "BuildahVersion" in info
            if info["Podman"]:  # which claims every limit here, and tells its own clients the truth
                own = self._api.get(f"{self._api.base_url}/v4.0.0/libpod/info", timeout=self._api.timeout).json()
                given = own["host"].get("cgroupControllers") or ()
                info |= {ability: controller in given for ability, controller in _CONTROLLERS.items()}
            _INFO[self._host] = info
        return _INFO[self._host]

    @property
    def is_rootless(self) -> bool:
        return bool(self._info.get("Rootless")) or "name=rootless" in (self._info.get("SecurityOptions") or ())

    @property
    def passed_on(self) -> list[str]:
        """The variables that the engine would copy into a container from its own, passwords included."""
        names = [f"{scheme}_proxy" for scheme in ("http", "https", "ftp", "no")] if self._info["Podman"] else []
        return [*names, *map(str.upper, names)]

    def ping(self) -> None:
        self._api.ping()

    def is_near(self, data: Path) -> bool:
        """Return whether containers have the daemon's kernel and users, and the engine sees its data folder."""
        remaps = self.is_rootless or "name=userns" in (self._info.get("SecurityOptions") or ())
        if remaps or self._info["Podman"] or os.uname().release != self._info["KernelVersion"]:
            return False
        with tempfile.NamedTemporaryFile(dir=data) as probe:
            return not self.lacks(Path(probe.name))

    def lacks(self, path: Path) -> bool:
        """Return whether the engine is known to be unable to mount this path. Podman does not tell.

        Docker checks mounts before it looks for the image, so this needs none and makes nothing.
        """
        if self._info["Podman"]:
            return False
        try:
            self._create({"Image": f"sha256:{'0' * 64}", "HostConfig": {"Mounts": [bind(path, Path("/probe"))]}})
        except APIError as error:
            return not isinstance(error, NotFound)
        return False

    def from_volume(self, volume: str, data: Path, source: Path, target: Path, *, writable: bool = False) -> Mount:
        """Return a mount of a part of the volume that stands for the data folder."""
        part = source.relative_to(data)
        if self._info["Podman"] or not version_gte(self._api.api_version, SUBPATHS):
            if volume not in _VOLUMES:
                _VOLUMES[volume] = Path(self._api.inspect_volume(volume)["Mountpoint"])
            return bind(_VOLUMES[volume] / part, target, writable=writable)
        options = {"VolumeOptions": {"Subpath": str(part), "NoCopy": True}}
        return {"Type": "volume", "Source": volume, "Target": str(target), "ReadOnly": not writable} | options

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
        """Return those of the limits that the engine can enforce. A rootless one may have no cgroups."""
        memory, info = container.memory_mb * 2**20, self._info
        cpus = min(container.cpus, info["NCPU"])  # the engine refuses more than it has
        wanted = {
            "Memory": (memory, "MemoryLimit"),
            "MemorySwap": (memory, "SwapLimit"),
            "NanoCpus": (int(cpus * 1e9), "CpuCfsQuota"),
            "PidsLimit": (container.processes, "PidsLimit"),
        }
        limits = {name: value for name, (value, ability) in wanted.items() if info.get(ability)}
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

    def start_relay(self, data: Path, volume: str, command: list[str]) -> tuple[str, socket.socket]:
        """Start a container on the whole volume. Return its id, and a socket that is joined to its input and output."""
        with contextlib.suppress(APIError):  # Podman refuses a repeat, and any other fault shows below
            self._api.create_volume(volume, labels={LABEL: str(data)})
        settings = {"Image": self.image(None)["Id"], "Entrypoint": command, "User": "0:0"}
        settings |= dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin"), True)
        mounts: list[Mount] = [{"Type": "volume", "Source": volume, "Target": str(data)}]
        host = {"NetworkMode": "none", "CapAdd": RELAY_POWERS}
        try:
            return self._attached(self._make(data, settings, mounts, host | {"PidMode": "host"}))
        except APIError:  # some engines show no container the others' processes, which only the limits need
            if not self._info.get("MemoryLimit"):
                log.warning("Sandboxes have no limit on memory or processes: give the container engine cgroups v2.")
            return self._attached(self._make(data, settings, mounts, host))

    def _attached(self, container: str) -> tuple[str, socket.socket]:
        try:
            streams: dict[str, object] = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
            streams["detachKeys"] = ""  # or Podman would take some bytes for keys
            attached: Any = self._api.attach_socket(container, streams)
            with contextlib.closing(attached._response):
                if not isinstance(attached, socket.SocketIO):
                    raise RefusedError("A distant engine can't be used over TLS or SSH: forward its socket.")
                self._api.start(container)
                return container, socket.socket(fileno=os.dup(attached.fileno()))
        except Exception:
            self.remove(container)
            raise

    def remove_volume(self, volume: str) -> None:
        with contextlib.suppress(NotFound):
            self._api.remove_volume(volume)

    def _make(self, data: Path, settings: dict[str, Any], mounts: list[Mount], host: dict[str, Any]) -> str:
        confined = {"CapDrop": ["ALL"], "SecurityOpt": ["no-new-privileges"], "LogConfig": {"Type": "none"}}
        # This is the API's raw form, since the SDK's helpers add the user's proxy settings, passwords included.
        config = settings | {
            "Labels": {LABEL: str(data), VOLUME_LABEL: _volume_of(data)},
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
        volume = _volume_of(data)
        return {each["Id"]: each["State"] for each in listed if each["Labels"].get(VOLUME_LABEL, "") == volume}


def _volume_of(data: Path) -> str:
    return (data / "volume").read_text() if (data / "volume").exists() else ""


@contextlib.contextmanager
def connect(host: str, seconds: int) -> Iterator[Engine]:
    """Connect to the engine. The SDK's errors become `RefusedError`, and a broken connection raises `OSError`."""
    try:
        variables = {**os.environ, "DOCKER_HOST": host}
        client = docker.from_env(environment=variables, timeout=seconds, version=_VERSIONS.get(host))
        _VERSIONS[host] = client.api.api_version
        with contextlib.closing(client):
            yield Engine(host, client.api)
    except APIError as error:
        raise RefusedError(f"Docker refused: {error.explanation}") from None
    except DockerException as error:
        raise RefusedError(f"Docker can't be used ({error}): start its engine, or correct DOCKER_HOST.") from None
