"""Gives a bubblewrap sandbox a cgroup of its own, where one has been delegated to the daemon. Linux only."""

import contextlib
import logging
import os
import time
from pathlib import Path

log = logging.getLogger(__name__)

TOP = Path("/sys/fs/cgroup")
CONTROLLERS = ("memory", "pids")
_LIMITS = {"memory": ("memory.max", "memory.limit_in_bytes"), "pids": ("pids.max",)}
_MARKS = ("user.delegate", "trusted.delegate")  # as systemd sets them


def confine(prefix: str, processes: list[int], memory: int, tasks: int) -> None:
    """Move the processes into new cgroups with these limits. Call it before the sandbox's first job.

    A limit that can't be set here is still enforced by the sandbox's guard.
    """
    for controller in CONTROLLERS:
        if not (parent := _delegated(controller)):
            continue
        limit = str(memory if controller == "memory" else tasks)
        settings = dict.fromkeys(_LIMITS[controller], limit)
        if controller == "memory":
            settings |= {"memory.swap.max": "0", "memory.memsw.limit_in_bytes": limit}
        try:
            if (parent / "cgroup.subtree_control").exists():
                (parent / "cgroup.subtree_control").write_text(f"+{controller}")
            (group := parent / _name(prefix)).mkdir(exist_ok=True)
            for name, value in settings.items():
                if (group / name).exists():
                    (group / name).write_text(value)
            for process in processes:
                (group / "cgroup.procs").write_text(str(process))
        except OSError as error:
            log.warning("A sandbox could not be given a cgroup for %s, and is watched instead: %s", controller, error)


def of(prefix: str) -> list[Path]:
    """Return the sandbox's cgroups, if it has any."""
    groups = {parent / _name(prefix) for parent in map(_delegated, CONTROLLERS) if parent}
    return [group for group in groups if group.exists()]


def remove(prefix: str) -> None:
    """Remove a killed sandbox's cgroups, waiting a moment for its processes to leave."""
    for _ in range(100):
        with contextlib.suppress(OSError):
            for group in of(prefix):
                group.rmdir()
            return
        time.sleep(0.02)


def remove_empty() -> None:
    """Remove the cgroups of sandboxes that ended while no daemon ran. The kernel keeps any that is in use."""
    for parent in filter(None, map(_delegated, CONTROLLERS)):
        for group in parent.glob(_name("*")):
            with contextlib.suppress(OSError):
                group.rmdir()


def ceilings(controller: str) -> dict[Path, int]:
    """Return the limit of the daemon's cgroup and of each one above it. Its sandboxes share these limits."""
    own, found = _own(controller), {}
    for folder in (folder for folder in (own, *own.parents) if folder.is_relative_to(TOP)) if own else ():
        for name in _LIMITS[controller]:
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit, and nor is the largest number
                if (limit := int((folder / name).read_text())) < 2**62:
                    found[folder] = limit
    return found


def _delegated(controller: str) -> Path | None:
    """Return the cgroup that was delegated to the daemon, or None. Write access, which root always has, is no proof."""
    if not (own := _own(controller)):
        return None
    # In the second version, a cgroup that holds processes can't share out its resources, so sandboxes go beside it.
    folder = own.parent if (own / "cgroup.controllers").exists() else own
    with contextlib.suppress(OSError):
        given = any(os.getxattr(folder, mark) == b"1" for mark in os.listxattr(folder) if mark in _MARKS)
        if (given or (folder == own and folder.stat().st_uid == os.geteuid() != 0)) and os.access(folder, os.W_OK):
            return folder
    return None


def _own(controller: str) -> Path | None:
    with contextlib.suppress(OSError):
        entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        first = [TOP / names / path.lstrip("/") for _, names, path in entries if controller in names.split(",")]
        return next(iter(first or [TOP / path.lstrip("/") for _, names, path in entries if not names]), None)
    return None


def _name(prefix: str) -> str:
    return f"nightdesk-{prefix}"
