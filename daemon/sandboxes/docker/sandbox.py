"""The Docker sandbox: a container for each session. The SDK is imported only once there is an engine to ask."""

import contextlib
import importlib.util
import json
import logging
import os
import socket
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from nightdesk.daemon.isolation import (
    SYSTEM_PATH,
    Exposure,
    Folders,
    RefusedError,
    copied_folders,
    environment,
    supervisor_command,
)
from nightdesk.daemon.sandboxes.bubblewrap import Bubblewrap, folder_problem
from nightdesk.daemon.sandboxes.docker import mounts as docker_mounts
from nightdesk.daemon.sandboxes.limits import usage
from nightdesk.daemon.system import remove_tree
from nightdesk.daemon.workspace import working_copy
from nightdesk.daemon.workspace.project import Project

if TYPE_CHECKING:
    from nightdesk.daemon.sandboxes.docker.engine import Engine

log = logging.getLogger(__name__)

DEFAULT_HOST = "unix:///var/run/docker.sock"
ANSWER_SECONDS = 10
PATIENCE_SECONDS = 120  # a hundred containers may be starting at once
NOT_ROOT = 65532  # the user of a root daemon's jobs; no distribution gives it to an account
# A socket stays in the network namespace where it was made, whoever holds it.
HAND_OVER = """
import socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
with socket.socket(socket.AF_UNIX) as daemon:
    daemon.connect("/handover/socket")
    socket.send_fds(daemon, [b"."], [listener.fileno()])
print("ready")
"""


class Docker:
    kind = "docker"
    isolated = True

    def __init__(self, exposure: Exposure) -> None:
        self._exposure = exposure
        self._host = os.environ.get("DOCKER_HOST") or DEFAULT_HOST
        self._socket = Path(self._host.removeprefix("unix://")).resolve() if self._host.startswith("unix://") else None
        self._user = (os.geteuid(), os.getegid() or NOT_ROOT) if os.geteuid() else (NOT_ROOT, NOT_ROOT)

    def problem(self) -> str | None:
        exposure = self._exposure
        if cause := folder_problem(exposure):
            return cause
        locks = filter(os.path.exists, (folder / "daemon.lock" for folder in exposure.hidden))
        paths = [*locks, *(mount.resolve() for mount in exposure.mounts)]
        try:
            with self._connect(ANSWER_SECONDS) as engine:
                cause = engine.problem(paths)
        except (RefusedError, OSError) as error:
            return str(error)
        return cause and f"Docker can't be used, because {cause}."

    def has_image(self) -> bool:
        with self._connect(ANSWER_SECONDS) as engine:
            return engine.has_image(self._exposure.container.image)

    def inside(self, root: Path) -> Folders:
        return Bubblewrap(self._exposure).inside(root)

    def start(self, root: Path, prefix: str) -> str:
        outside, inside, exposure = Folders.under(root), self.inside(root), self._exposure
        with self._connect() as engine:
            image = engine.image(Project.of(root).image or exposure.container.image)
            mounts = docker_mounts.own(outside, inside, self._user) + docker_mounts.shown(exposure, self._socket)
            working_copy.give(root, *self._user)
            settings = {
                **self._program(image["Id"], supervisor_command(inside, prefix)),
                "Env": self._environment(inside, (image.get("Config") or {}).get("Env") or []),
                "Hostname": "sandbox",
            }
            host = {"NetworkMode": "none", "ExtraHosts": ["sandbox:127.0.0.1"], **engine.limits(exposure.container)}
            if os.path.exists("/proc/sys/net/ipv6"):  # older engines turn ::1 off, and still give it as localhost
                host["Sysctls"] = {"net.ipv6.conf.lo.disable_ipv6": "0"}
            container = engine.launch(_data(root), settings, mounts, host)
            try:
                os.close(os.open(outside.control / "replies", os.O_WRONLY | os.O_NONBLOCK))
            except OSError:  # the supervisor has it open, yet this kernel knows of no reader
                engine.remove(container)
                raise RefusedError(
                    "Containers of this Docker engine don't share FIFOs with the daemon: use an engine on this "
                    "machine's own kernel, or set NIGHTDESK_SANDBOX__KIND=bubblewrap."
                ) from None
        return container

    def listen(self, root: Path, handle: str, port: int) -> socket.socket | None:
        """Return a socket on the container's loopback, bound by a helper container that is sure to have Python."""
        with (
            self._connect() as engine,
            tempfile.TemporaryDirectory(prefix="handover-", dir=root) as folder,
            socket.socket(socket.AF_UNIX) as handover,
        ):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                handover.bind(f"/proc/self/fd/{descriptor}/socket")  # the real path may be too long for a socket
            finally:
                os.close(descriptor)
            handover.listen()
            handover.settimeout(ANSWER_SECONDS)
            for path in (f"{folder}/socket", folder):
                os.chown(path, self._user[0], -1)
            settings = self._program(engine.image(None)["Id"], ["python3", "-ISc", HAND_OVER, str(port)])
            mounts = [docker_mounts.bind(Path(folder), Path("/handover"))]
            engine.launch(_data(root), settings, mounts, {"NetworkMode": f"container:{handle}"})
            with handover.accept()[0] as helper:
                listener = socket.socket(fileno=socket.recv_fds(helper, 1, 1)[1][0])
        listener.set_inheritable(False)
        return listener

    def end(self, handle: str, prefix: str) -> None:
        try:
            with self._connect() as engine:
                engine.remove(handle)
        except (RefusedError, OSError) as error:
            log.warning("Container %s is left for the next start to collect: %s", handle[:12], error)

    def copy(self, source: Path, root: Path, script: str) -> None:
        shown = copied_folders(source, root)
        mounts = [docker_mounts.bind(folder, Path(place), writable=writable) for folder, place, writable in shown]
        command = ["/bin/sh", "-c", script, "sh", *(place for _, place, _ in shown)]
        with self._connect() as engine:
            image = engine.image(Project.of(root).image or self._exposure.container.image)
            engine.run(_data(root), self._program(image["Id"], command), mounts)

    def size(self, root: Path) -> int:
        return usage.of_folder(root)

    def remove(self, root: Path) -> None:
        remove_tree(root)

    def process(self, handle: str) -> int:
        """Return the id of the container's process 1, or 0 if the daemon can't see it."""
        with self._connect(ANSWER_SECONDS) as engine:
            pid = engine.process(handle)
        return pid if handle in Path(f"/proc/{pid}/cgroup").read_text() else 0

    def written(self, handle: str) -> int:
        """Return the size in bytes of the container's files outside its mounts, such as those in /tmp."""
        with self._connect() as engine:
            return engine.written(handle)

    def collect_orphans(self, sessions: Path) -> None:
        """Removes this daemon's containers that are dead or that no session names. No job may be starting."""
        named = set()
        for record in sessions.glob("*/sandbox.json"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                named.add(json.loads(record.read_text())["handle"])
        try:
            with self._connect() as engine:
                found = engine.containers(sessions.parent)
        except (RefusedError, OSError) as error:
            log.warning("Orphaned containers could not be listed: %s", error)
            return
        for container, state in found.items():
            if container not in named or state in ("created", "exited", "dead"):
                self.end(container, "")

    def _connect(self, seconds: int = PATIENCE_SECONDS) -> "AbstractContextManager[Engine]":
        if cause := self._out_of_reach():
            raise RefusedError(f"Docker can't be used, because {cause}.")
        from nightdesk.daemon.sandboxes.docker.engine import connect

        return connect(self._host, seconds)

    def _out_of_reach(self) -> str | None:
        if sys.platform != "linux":
            return "outside Linux its containers run in a virtual machine: run Nightdesk on Linux"
        if self._socket and not os.path.exists(self._socket):
            return f"there is no engine at {self._socket}: start one, or set DOCKER_HOST"
        if self._socket and not os.access(self._socket, os.W_OK):
            return f"this user may not use {self._socket}: join the group that owns it"
        if not importlib.util.find_spec("docker"):
            return "this Python lacks the docker package: install it (pip install docker)"
        return None

    def _program(self, image: str, command: list[str]) -> dict[str, object]:
        return {"Image": image, "Entrypoint": command, "User": "{}:{}".format(*self._user)}

    def _environment(self, inside: Folders, of_image: list[str]) -> list[str]:
        """Return the variables to set in the container. The engine keeps the image's other variables."""
        variables = environment(inside, self._exposure)
        theirs = [entry.removeprefix("PATH=") for entry in of_image if entry.startswith("PATH=")]
        path = variables["PATH"].replace(SYSTEM_PATH, ":".join([*theirs, SYSTEM_PATH, f"{inside.home}/.local/bin"]))
        variables["PATH"] = ":".join(dict.fromkeys(filter(None, path.split(":"))))
        return [f"{name}={value}" for name, value in variables.items()]


def _data(root: Path) -> Path:
    """Return the data folder, given DATA/sessions/SESSION."""
    return root.parent.parent
