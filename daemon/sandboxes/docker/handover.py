"""Takes a listening socket from a helper that is on a sandbox's network. Runs at the sandbox's site."""

import os
import shlex
import socket
from pathlib import Path

from nightdesk.daemon.sandboxes.sites import LISTENERS
from nightdesk.daemon.system import remove_tree

PATIENCE_SECONDS = 10
# A socket stays in the network namespace where it was made, whoever holds it.
_HELPER = """
import socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=1024)
with socket.socket(socket.AF_UNIX) as daemon:
    daemon.connect(sys.argv[2] + "/socket")
    socket.send_fds(daemon, [b"."], [listener.fileno()])
print("ready")
"""

_expected: dict[Path, socket.socket] = {}


def helper(port: int, folder: Path) -> list[str]:
    """Return the helper's command. `folder` is where it sees the one that was given to `expect`."""
    return ["python3", "-ISc", _HELPER, str(port), str(folder)]


def before(command: list[str], port: int, folder: Path) -> list[str]:
    """Return a command that runs the helper, and then becomes `command`, whether or not the helper failed."""
    return ["/bin/sh", "-c", f'{shlex.join(helper(port, folder))} >/dev/null 2>&1; exec "$@"', "sh", *command]


def expect(folder: Path, uid: int) -> None:
    """Make the folder, with the socket that the helper connects to."""
    folder.mkdir(mode=0o700)
    handover = _expected[folder] = socket.socket(socket.AF_UNIX)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        handover.bind(f"/proc/self/fd/{descriptor}/socket")  # the real path may be too long for a socket
    finally:
        os.close(descriptor)
    handover.listen()
    handover.settimeout(PATIENCE_SECONDS)
    for path in (folder / "socket", folder):
        os.chown(path, uid, -1)


def take(folder: Path, name: str) -> None:
    """Keep the helper's listener under this name."""
    with _expected[folder].accept()[0] as helper:
        LISTENERS[name] = socket.socket(fileno=socket.recv_fds(helper, 1, 1)[1][0])
    LISTENERS[name].set_inheritable(False)


def clear(folder: Path) -> None:
    if handover := _expected.pop(folder, None):
        handover.close()
    remove_tree(folder)
