"""Finds a container engine, and connects to it. The SDK is imported only once there is an engine to ask."""

import contextlib
import hashlib
import importlib.util
import json
import os
import socket
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from nightdesk.daemon.isolation import RefusedError

if TYPE_CHECKING:
    from nightdesk.daemon.sandboxes.docker.engine import Engine

PATIENCE_SECONDS = 120  # a hundred containers may be starting at once
SOCKETS = [
    "/var/run/docker.sock",
    "{home}/.docker/run/docker.sock",  # Docker Desktop on a Mac
    "{home}/.docker/desktop/docker.sock",  # and on Linux
    "{runtime}/docker.sock",  # rootless Docker
    "{runtime}/podman/podman.sock",
    "{tmp}/podman/podman-machine-default-api.sock",  # Podman on a Mac
    "{home}/.local/share/containers/podman/machine/podman.sock",
    "/run/podman/podman.sock",
]

_found: list[Path] = []  # once an engine has answered, a process stays with it


def host() -> str:
    """Return DOCKER_HOST, or else the first socket that answers, or else the one that is nearest to working."""
    if named := os.environ.get("DOCKER_HOST"):
        return named
    if not _found:
        _found.extend(filter(_answers, sockets()))
    return f"unix://{next(iter([*_found, *filter(os.path.exists, sockets()), *sockets()]))}"


def sockets() -> list[Path]:
    """Return every place where an engine may listen, best first."""
    folders = {
        "home": os.path.expanduser("~"),
        "runtime": os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}",
        "tmp": os.environ.get("TMPDIR") or "/nonexistent",
    }
    named = [os.environ.get("DOCKER_HOST", ""), _of_context(), os.environ.get("CONTAINER_HOST", "")]
    paths = [each.removeprefix("unix://") for each in named if each.startswith("unix://")]
    return [Path(os.path.realpath(path)) for path in (*paths, *(each.format_map(folders) for each in SOCKETS))]


def connect(seconds: int = PATIENCE_SECONDS) -> "AbstractContextManager[Engine]":
    if cause := _out_of_reach(chosen := host()):
        raise RefusedError(f"Docker can't be used, because {cause}.")
    from nightdesk.daemon.sandboxes.docker import engine

    return engine.connect(chosen, seconds)


def _of_context() -> str:
    """Return the address in the current `docker context`, or ""."""
    folder = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        name = os.environ.get("DOCKER_CONTEXT") or json.loads((folder / "config.json").read_bytes())["currentContext"]
        record = folder / "contexts" / "meta" / hashlib.sha256(str(name).encode()).hexdigest() / "meta.json"
        return str(json.loads(record.read_bytes())["Endpoints"]["docker"]["Host"])
    return ""


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.settimeout(2)
        probe.connect(str(path))
        return True
    return False


def _out_of_reach(chosen: str) -> str | None:
    if (path := chosen.removeprefix("unix://")) != chosen:
        if not os.path.exists(path):
            return (
                f"there is no engine at {path}: start Docker, or Podman's socket "
                "(systemctl --user enable --now podman.socket), or set DOCKER_HOST"
            )
        if not os.access(path, os.W_OK):
            return f"this user may not use {path}: join the group that owns it"
    if not importlib.util.find_spec("docker"):
        return "this Python lacks the docker package: install it (pip install docker)"
    return None
