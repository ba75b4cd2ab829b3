"""Says which disk it was, when a job fails for want of space."""

import errno
import os
import platform
from dataclasses import replace
from pathlib import Path

from nightdesk.daemon.jobs.logs.output import LOST
from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS, Result

FULL_BYTES = 2**16  # with less than this left, hardly anything works
_COMPLAINTS = (os.strerror(errno.ENOSPC).lower(), os.strerror(errno.EDQUOT).lower(), "disk is full", LOST.lower())


def explained(result: Result, data: Path) -> Result:
    """Return the result with a note about the disk, if the job seems to have run out of space.

    Programs often free the space again as they fail, so their output counts as well as the disk's figures.
    """
    if (result.exit_code == 0 and not result.output.endswith(LOST)) or result.state == "stopped":
        return result
    try:
        disk = os.statvfs(data)
    except OSError:
        return result
    free, no_inodes = disk.f_bavail * disk.f_frsize, disk.f_files and not disk.f_favail
    full = no_inodes or (disk.f_blocks and free < FULL_BYTES)
    if not (full or any(words in result.output.lower() for words in _COMPLAINTS)):
        return result
    mount = next(folder for folder in (data, *data.parents) if folder.is_mount())
    state = "has no inodes left" if no_inodes else "is full" if full else f"has {free / 2**20:,.1f} MiB free"
    note = f"[The disk that holds {data} on {platform.node()}, mounted at {mount}, {state}. Workspaces are kept there.]"
    note = note.encode(errors="replace").decode()
    return replace(result, output=f"{result.output.rstrip()}\n{note}".lstrip("\n")[-MAX_OUTPUT_CHARS:])
