"""The Docker sandbox: a container for each session, on any engine that has Docker's API.

An engine that shares the daemon's kernel, users and files mounts a session's folders where they are. For any other,
they move into a volume, and the daemon reaches them through its relay.
"""

import contextlib
import functools
import json
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nightdesk.daemon.isolation import (
    PROXY_PORT,
    SYSTEM_PATH,
    Exposure,
    Folders,
    RefusedError,
    copied_folders,
    environment,
    supervisor_command,
)
from nightdesk.daemon.sandboxes.bubblewrap import OWN, Bubblewrap, folder_problem
from nightdesk.daemon.sandboxes.docker import address, handover, volume
from nightdesk.daemon.sandboxes.docker import mounts as docker_mounts
from nightdesk.daemon.sandboxes.docker.relay import far_side
from nightdesk.daemon.sandboxes.docker.relay.near_side import Relay
from nightdesk.daemon.sandboxes.limits import usage
from nightdesk.daemon.workspace import working_copy
from nightdesk.daemon.workspace.project import Project

if TYPE_CHECKING:
    from nightdesk.daemon.sandboxes.docker.engine import Engine

log = logging.getLogger(__name__)

ANSWER_SECONDS = 10
NOT_ROOT = 65532  # the jobs' user where the daemon's won't do; no distribution gives it to an account
_HANDOVER = OWN / "handover"
UNSEEN = (
    "Share it with the engine (in Docker Desktop, under Resources, File sharing), "
    "or take it out of sandbox.mounts or the machine's folders."
)


class Docker:
    kind = "docker"
    isolated = True

    def __init__(self, exposure: Exposure) -> None:
        self._exposure = exposure
        self._shown = [*(mount.resolve() for mount in exposure.mounts), *exposure.folders]
        self._sees_shown = False
        self._is_near: bool | None = None
        self._listening: dict[str, tuple[str, int]] = {}  # by new container: its listener's name, and its site's breaks

    def problem(self) -> str | None:
        if cause := folder_problem(self._exposure):
            return cause
        try:
            with address.connect(ANSWER_SECONDS) as engine:
                engine.ping()
                missing = next((path for path in self._shown if path.exists() and engine.lacks(path)), None)
        except (RefusedError, OSError) as error:
            return str(error)
        return f"Docker can't be used, because its engine can't show {missing}. {UNSEEN}" if missing else None

    def has_image(self) -> bool:
        with address.connect(ANSWER_SECONDS) as engine:
            return engine.has_image(self._exposure.container.image)

    def inside(self, root: Path) -> Folders:
        return Bubblewrap(self._exposure).inside(root)

    def place(self, root: Path) -> None:
        if self._is_near is None:
            with address.connect() as engine:
                self._is_near = engine.is_near(volume.data_of(root))
        if isinstance(volume.site_of(root), Relay) or not self._is_near:
            volume.move_in(root)

    def start(self, root: Path, prefix: str) -> str:
        outside, inside, exposure, site = Folders.under(root), self.inside(root), self._exposure, volume.site_of(root)
        with address.connect() as engine:
            named, user = Project.of(root).image or exposure.container.image, self._user(engine)
            image = engine.image(named)
            mount, sockets = _mounter(engine, root), list(filter(os.path.exists, address.sockets()))
            site.call(_make_empty, root / "empty")
            mounts = docker_mounts.own(outside, inside, user, mount)
            mounts += docker_mounts.shown(exposure, sockets, functools.partial(mount, root / "empty"))
            if isinstance(site, Relay):
                self._require_shown(engine, root)
                site.send_control(outside.control)
            site.call(working_copy.give, root, *user)
            settings = {
                **self._program(engine, image["Id"], command := supervisor_command(inside, prefix)),
                "Env": self._environment(engine, inside, (image.get("Config") or {}).get("Env") or []),
                "Hostname": "sandbox",
            }
            if (image.get("Config") or {}).get("Healthcheck"):  # Podman sets a timer even for this one
                settings["Healthcheck"] = {"Test": ["NONE"]}
            host = {"NetworkMode": "none", "ExtraHosts": ["sandbox:127.0.0.1"], **engine.limits(exposure.container)}
            if site.call(os.path.exists, "/proc/sys/net/ipv6"):  # older engines turn ::1 off, yet give it as localhost
                host["Sysctls"] = {"net.ipv6.conf.lo.disable_ipv6": "0"}
            if named or not exposure.network.enabled:
                container = engine.launch(volume.data_of(root), settings, mounts, host)
            else:  # the built-in image can be trusted to bind the proxy's port before any job, which saves a container
                settings["Entrypoint"] = handover.before(command, PROXY_PORT, _HANDOVER)
                with self._handover(engine, root) as (folder, shown):
                    container = engine.launch(volume.data_of(root), settings, [*mounts, shown], host)
                    with contextlib.suppress(OSError):  # then `listen` uses a helper container after all
                        site.call(handover.take, folder, name := f"{container}:{PROXY_PORT}:{folder.name}")
                        self._listening[container] = name, site.breaks
            if not site.call(_has_reader, outside.control / "replies"):  # though the supervisor has it open
                engine.remove(container)
                raise RefusedError(
                    "This engine gives each container a kernel of its own, so they can't share FIFOs: "
                    "make runc or crun its default runtime, or set NIGHTDESK_SANDBOX__KIND=bubblewrap."
                )
        return container

    def listen(self, root: Path, handle: str, port: int) -> socket.socket | None:
        """Return a socket on the container's loopback: the one from its start, or one that a helper container binds."""
        site = volume.site_of(root)
        if port == PROXY_PORT and (ready := self._listening.pop(handle, None)) and ready[1] == site.breaks:
            return site.accepting(ready[0])
        site.call(far_side.stop_listening, f"{handle}:{port}:")
        with address.connect() as engine, self._handover(engine, root) as (folder, shown):
            settings = self._program(engine, engine.image(None)["Id"], handover.helper(port, _HANDOVER))
            engine.launch(volume.data_of(root), settings, [shown], {"NetworkMode": f"container:{handle}"})
            site.call(handover.take, folder, name := f"{handle}:{port}:{folder.name}")
        return site.accepting(name)

    @contextlib.contextmanager
    def _handover(self, engine: "Engine", root: Path) -> Iterator[tuple[Path, docker_mounts.Mount]]:
        """Yield a new folder through which one helper can hand over a listener, and its mount."""
        site, folder = volume.site_of(root), root / f"handover-{secrets.token_hex(4)}"
        try:
            site.call(handover.expect, folder, self._user(engine)[0])
            yield folder, _mounter(engine, root)(folder, _HANDOVER)
        finally:
            site.call(handover.clear, folder)

    def end(self, handle: str, prefix: str, *, swept: bool = False) -> None:
        try:
            with address.connect() as engine:
                engine.remove(handle)
        except (RefusedError, OSError) as error:
            log.warning("Container %s is left for the next start to collect: %s", handle[:12], error)

    def copy(self, source: Path, root: Path, script: str) -> None:
        shown, data = copied_folders(source, root), volume.data_of(root)
        command = ["/bin/sh", "-c", script, "sh", *(place for _, place, _ in shown)]
        try:
            self.place(source)
            with address.connect() as engine:
                volume.site_of(source).call(working_copy.give, source, *self._user(engine))
                mounts = [
                    _mounter(engine, root if writable else source)(folder, Path(place), writable=writable)
                    for folder, place, writable in shown
                ]
                image = engine.image(Project.of(root).image or self._exposure.container.image)
                engine.run(data, self._program(engine, image["Id"], command), mounts)
        except RefusedError as error:
            raise OSError(str(error)) from None

    def size(self, root: Path) -> int:
        return volume.site_of(root).call(usage.of_folder, root)

    def remove(self, root: Path) -> None:
        volume.remove(root)

    def process(self, handle: str) -> int:
        """Return the id of the container's process 1, as the engine knows it."""
        with address.connect(ANSWER_SECONDS) as engine:
            return engine.process(handle)

    def written(self, handle: str) -> int:
        """Return the size in bytes of the container's files outside its mounts, such as those in /tmp."""
        with address.connect() as engine:
            return engine.written(handle)

    def collect_orphans(self, sessions: Path) -> None:
        """Removes this daemon's containers that are dead or that no session names. No job may be starting."""
        named = volume.relay_containers()
        for record in sessions.glob("*/sandbox.json"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                named.add(json.loads(record.read_text())["handle"])
        try:
            with address.connect() as engine:
                found = engine.containers(sessions.parent)
        except (RefusedError, OSError) as error:
            log.warning("Orphaned containers could not be listed: %s", error)
            return
        for container, state in found.items():
            if container not in named or state in ("created", "exited", "dead"):
                self.end(container, "")

    def _require_shown(self, engine: "Engine", root: Path) -> None:
        """Refuse a folder that the engine does not have, or has another of by the same name."""
        for folder in () if self._sees_shown else filter(Path.exists, self._shown):
            command = ["python3", "-ISc", _SAME_FOLDER, str(int(folder.stat().st_mtime)), *os.listdir(folder)[:100]]
            settings = self._program(engine, engine.image(None)["Id"], command)
            try:
                engine.run(volume.data_of(root), settings, [docker_mounts.bind(folder, Path("/shown"))])
            except OSError as error:
                cause = str(getattr(error, "explanation", error)).strip()
                raise RefusedError(f"The container engine can't show {folder} ({cause}). {UNSEEN}") from None
        self._sees_shown = True

    def _user(self, engine: "Engine") -> tuple[int, int]:
        """Return the jobs' user and group. In a rootless engine, only root can write its owner's folders."""
        if engine.is_rootless:
            return (0, 0) if self._exposure.folders else (NOT_ROOT, NOT_ROOT)
        return (os.geteuid(), os.getegid() or NOT_ROOT) if os.geteuid() else (NOT_ROOT, NOT_ROOT)

    def _program(self, engine: "Engine", image: str, command: list[str]) -> dict[str, object]:
        return {"Image": image, "Entrypoint": command, "User": "{}:{}".format(*self._user(engine))}

    def _environment(self, engine: "Engine", inside: Folders, of_image: list[str]) -> list[str]:
        """Return the variables to set in the container. The engine keeps the image's other variables."""
        variables = dict.fromkeys(engine.passed_on, "") | environment(inside, self._exposure)
        theirs = [entry.removeprefix("PATH=") for entry in of_image if entry.startswith("PATH=")]
        path = variables["PATH"].replace(SYSTEM_PATH, ":".join([*theirs, SYSTEM_PATH, f"{inside.home}/.local/bin"]))
        variables["PATH"] = ":".join(dict.fromkeys(filter(None, path.split(":"))))
        return [f"{name}={value}" for name, value in variables.items()]


# Names decide where they can: two folders can change in the same second, and a VM may keep an old time.
_SAME_FOLDER = """
import os, sys
changed, *names = sys.argv[1:]
try:
    if names and os.access("/shown", os.R_OK):
        same = set(names) <= set(os.listdir("/shown"))
    else:
        same = int(os.stat("/shown").st_mtime) == int(changed)
except OSError as error:
    sys.exit(error.strerror)
sys.exit(0 if same else "it has another folder at that path")
"""


def _mounter(engine: "Engine", root: Path) -> docker_mounts.Mounter:
    """Return what mounts the session's folders, wherever they are."""
    if isinstance(site := volume.site_of(root), Relay):
        return functools.partial(engine.from_volume, site.volume, volume.data_of(root))
    return docker_mounts.bind


def _make_empty(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    folder.chmod(0o555)


def _has_reader(fifo: Path) -> bool:
    with contextlib.suppress(OSError):
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
        return True
    return False
