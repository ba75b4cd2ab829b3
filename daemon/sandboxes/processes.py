"""Starts and ends the process group of a supervisor that runs on this machine's own kernel."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from nightdesk.daemon.isolation import RefusedError

_children: dict[int, subprocess.Popen[bytes]] = {}


def launch(command: list[str], environment: dict[str, str]) -> int:
    process = subprocess.Popen(
        command,
        env=environment,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert process.stdout
    complaint = b""
    with process.stdout:
        for line in process.stdout:
            if line == b"ready\n":
                _children[process.pid] = process
                return process.pid
            complaint += line
    process.wait()
    raise RefusedError(f"The sandbox did not start: {complaint.decode(errors='replace').strip()}")


def end_group(leader: int, prefix: str) -> None:
    """Kill the supervisor's process group. Ids are reused, so its leader must still have `prefix` as an argument."""
    for _ in range(20):  # a supervisor that was asked to quit soon does, and takes its whole sandbox along
        if prefix not in _arguments(leader):
            break
        time.sleep(0.005)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
    if child := _children.pop(leader, None):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(timeout=5)


def _arguments(pid: int) -> str:
    if sys.platform != "linux":
        listing = subprocess.run(["/bin/ps", "-ww", "-o", "command=", "-p", str(pid)], capture_output=True)
        return os.fsdecode(listing.stdout)
    try:
        return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return ""
