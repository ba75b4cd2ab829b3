"""What every kind of sandbox provides, and the folders and environment that it gives to jobs."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class RefusedError(Exception):
    """A job can't be started. The message gives the cause and, where there is one, the remedy."""


class OperationError(Exception):
    """A file operation failed and changed nothing."""


@dataclass(frozen=True)
class Folders:
    """A session's folders, at their paths either on the machine or in its sandbox."""

    workspace: Path
    home: Path
    spool: Path  # output and exit codes; jobs can write here, so nothing in it is trusted
    control: Path  # scripts and FIFOs; read-only to jobs
    base: Path  # the workspace as first copied; read-only to jobs

    @classmethod
    def under(cls, root: Path) -> "Folders":
        copy = root / "copy"
        return cls(copy / "workspace", root / "home", root / "spool", root / "control", copy / "base")


@dataclass(frozen=True)
class Network:
    """What jobs may reach through the daemon's proxy."""

    enabled: bool = True
    allow_hosts: tuple[str, ...] = ()  # if any are given, only these
    allow_private: tuple[str, ...] = ()  # exceptions to the ban on this machine and on private ranges
    asks: bool = True  # the service decides on each host. If not, this machine allows the internet
    allow_tcp: tuple[str, ...] = ()  # each HOST:PORT that the service may grant to a session, whatever the above say


@dataclass(frozen=True)
class Container:
    """A sandbox's limits. Only Docker has an image, or a limit on CPUs."""

    image: str | None = None  # None: the default one, unless the workspace names its own
    memory_mb: int = 4096
    cpus: float = 2
    processes: int = 2048
    disk_mb: int = 20480


@dataclass(frozen=True)
class Exposure:
    """What jobs are given of the machine. All paths are absolute."""

    workspace: Path | None = None
    mounts: tuple[Path, ...] = ()
    hidden: tuple[Path, ...] = ()
    folders: tuple[Path, ...] = ()  # a personal machine's allowed folders: writable, at their own paths
    network: Network = Network()
    container: Container = Container()
    environments_mb: int = 20480  # for all the prepared environments that sessions start from


class Sandbox(Protocol):
    """A kind of sandbox, which runs one supervisor for each session. Most of its methods block."""

    kind: str
    isolated: bool

    def problem(self) -> str | None:
        """Return why this kind of sandbox does not work here, with the remedy, or None."""

    def inside(self, root: Path) -> Folders:
        """Return where jobs find the folders of the session that is stored at `root`."""

    def place(self, root: Path) -> None:
        """Bring the session's folders to where this kind of sandbox runs. Call it before `start`."""

    def start(self, root: Path, prefix: str) -> str:
        """Runs `supervisor_command`, detached, until it prints `ready`. Returns a handle for `end`."""

    def listen(self, root: Path, handle: str, port: int) -> socket.socket | None:
        """Return a socket listening on the running sandbox's loopback, or None if jobs use the machine's network."""

    def end(self, handle: str, prefix: str, *, swept: bool = False) -> None:
        """Kills whatever is left, even if an earlier daemon started it. A repeat does nothing.

        It is `swept` if its supervisor has said that no job's process is left.
        """

    def copy(self, source: Path, root: Path, script: str) -> None:
        """Run a script that copies from the ended session at `source`, which it can only read, or raise `OSError`.

        Its arguments are that session's workspace and home, and then those of the one at `root`. It has a sandbox of
        its own, so that a link which a job has planted leads nowhere else.
        """

    def size(self, root: Path) -> int:
        """Return the bytes of an ended session's folders."""

    def remove(self, root: Path) -> None:
        """Delete an ended session's folders, and `root`. A repeat does nothing."""


def copied_folders(source: Path, root: Path) -> list[tuple[Path, str, bool]]:
    """Return the folders that `Sandbox.copy` shows its script, each with its path there and whether it is writable."""
    old, new = Folders.under(source), Folders.under(root)
    shown = {"from-workspace": old.workspace, "from-home": old.home, "to-workspace": new.workspace, "to-home": new.home}
    return [(folder, f"/run/{name}", name.startswith("to-")) for name, folder in shown.items()]


def supervisor_command(inside: Folders, prefix: str) -> list[str]:
    folders = map(str, (inside.control, inside.spool, inside.workspace))
    return ["/bin/sh", str(inside.control / "supervisor.sh"), "serve", prefix, *folders]


SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
GIT_IDENTITY = {
    "GIT_AUTHOR_NAME": "Nightdesk",
    "GIT_AUTHOR_EMAIL": "nightdesk@localhost",
    "GIT_COMMITTER_NAME": "Nightdesk",
    "GIT_COMMITTER_EMAIL": "nightdesk@localhost",
}
PROXY_PORT = 61777  # above the ports that Linux hands out, and far from those that development servers pick


def environment(inside: Folders, exposure: Exposure) -> dict[str, str]:
    tools = [str(mount / "bin") for mount in exposure.mounts]
    variables = {
        "HOME": str(inside.home),
        "PATH": ":".join([*tools, SYSTEM_PATH]),
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "PAGER": "cat",
        "GIT_PAGER": "cat",
        "GIT_EDITOR": "true",
        "GIT_TERMINAL_PROMPT": "0",
        **GIT_IDENTITY,
        # The data folder may lie inside someone's repository, which git must not find from a workspace.
        "GIT_CEILING_DIRECTORIES": str(inside.workspace.parent),
    }
    if exposure.network.enabled:
        variables |= _online(inside.home)
        variables["PATH"] += f":{inside.home}/.local/bin"  # last, so that nothing installed replaces a system program
    return variables


def _online(home: Path) -> dict[str, str]:
    """Return variables that send tools to the daemon's proxy, and their installs to the writable home folder."""
    proxy = f"http://127.0.0.1:{PROXY_PORT}"
    proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0,sandbox"}
    return {
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        "NODE_USE_ENV_PROXY": "1",
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "NPM_CONFIG_AUDIT": "false",  # an install would post its packages, which a host for downloads does not take
        "NPM_CONFIG_PREFIX": str(home / ".local"),
    }
