"""Says which disk it was, when a job fails for want of space."""

import errno
import os
import platform
from dataclasses import replace
from pathlib import Path

from nightdesk.daemon.jobs.logs.output import LOST
from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS, Result
from nightdesk.daemon.sandboxes.sites import HERE, Site

FULL_BYTES = 2**16  # with less than this left, hardly anything works
_COMPLAINTS = (os.strerror(errno.ENOSPC).lower(), os.strerror(errno.EDQUOT).lower(), "disk is full", LOST.lower())


async def explained(result: Result, data: Path, site: Site) -> Result:
    """Return the result with a note about the disk, if the job seems to have run out of space.

    Programs often free the space again as they fail, so their output counts as well as the disk's figures.
    """
    if (result.exit_code == 0 and not result.output.endswith(LOST)) or result.state == "stopped":
        return result
    try:
        full, state = _measure(data)
        mount = next(folder for folder in (data, *data.parents) if folder.is_mount())
        disk = f"{data} on {platform.node()}, mounted at {mount},"
        if site is not HERE and not full:
            (full, state), disk = await site.run(_measure, data), "the container engine's volumes"
    except OSError:
        return result
    if not (full or any(words in result.output.lower() for words in _COMPLAINTS)):
        return result
    note = f"[The disk that holds {disk} {state}. Workspaces are kept there.]".encode(errors="replace").decode()
    return replace(result, output=f"{result.output.rstrip()}\n{note}".lstrip("\n")[-MAX_OUTPUT_CHARS:])


def _measure(data: Path) -> tuple[bool, str]:
    """Return whether the disk is full, and its state in words."""
    disk = os.statvfs(data)
    if disk.f_files and not disk.f_favail:
        return True, "has no inodes left"
    free = disk.f_bavail * disk.f_frsize
    return (True, "is full") if disk.f_blocks and free < FULL_BYTES else (False, f"has {free / 2**20:,.1f} MiB free")
