"""The `host` sandbox: a workspace, home and environment of its own, and no isolation."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from nightdesk.daemon.isolation import SYSTEM_PATH, Exposure, Folders, Network, environment, supervisor_command
from nightdesk.daemon.sandboxes import processes
from nightdesk.daemon.sandboxes.docker import volume
from nightdesk.daemon.sandboxes.limits import usage
from nightdesk.daemon.system import script
from nightdesk.daemon.workspace import working_copy


class Host:
    kind = "host"
    isolated = False

    def __init__(self, exposure: Exposure) -> None:
        self._exposure = replace(exposure, network=Network(enabled=False))  # no proxy: jobs have the machine's network

    def problem(self) -> str | None:
        return None

    def inside(self, root: Path) -> Folders:
        return Folders.under(root)

    def place(self, root: Path) -> None:
        volume.move_out(root)
        working_copy.give(root, os.geteuid(), os.getegid())  # an earlier sandbox may have been a container

    def start(self, root: Path, prefix: str) -> str:
        inside = self.inside(root)
        (tmp := _tmp(prefix)).mkdir(mode=0o700)
        variables = environment(inside, self._exposure) | {"TMPDIR": str(tmp)}
        if sys.platform == "darwin":
            variables["LANG"] = "en_US.UTF-8"
            variables["PATH"] = variables["PATH"].replace(SYSTEM_PATH, f"/opt/homebrew/bin:{SYSTEM_PATH}")
        return str(processes.launch(supervisor_command(inside, prefix), variables))

    def listen(self, root: Path, handle: str, port: int) -> socket.socket | None:
        return None

    def end(self, handle: str, prefix: str, *, swept: bool = False) -> None:
        processes.end_group(int(handle), prefix)
        if swept and not _tmp(prefix).exists():  # another sweep would read every process of the machine again
            return
        sweep = ["/bin/sh", "-c", script("supervisor.sh"), "supervisor.sh", "sweep", prefix]
        subprocess.run(sweep, env={"PATH": SYSTEM_PATH}, stdin=subprocess.DEVNULL)

    def copy(self, source: Path, root: Path, script: str) -> None:
        raise OSError("without a sandbox, each session's folders have other paths, so a copy would not work")

    def size(self, root: Path) -> int:
        return usage.of_folder(root)

    def remove(self, root: Path) -> None:
        volume.remove(root)


def _tmp(prefix: str) -> Path:
    """Not in the data folder, where the path of a socket would be too long. The supervisor removes it."""
    return Path(f"/tmp/nightdesk-{prefix}")
