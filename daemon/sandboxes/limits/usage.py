"""Measures what a sandbox uses, and what the machine has left. Linux only. Everything here blocks.

A sandbox is read through the root folder of its process 1, whose /proc lists no other sandbox's processes.
"""

import contextlib
import os
import re
import resource
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from nightdesk.daemon.isolation import SYSTEM_PATH
from nightdesk.daemon.sandboxes import cgroups

FILE_BYTES = 4096  # the least that a file counts for, as empty ones use up a disk too
WALK_SECONDS = 120
LASTING_SECONDS = 0.1
_TMPFS = re.compile(r"(?m)^\d+ \d+ (\d+):(\d+) \S+ (\S+) .* - tmpfs ")


@dataclass(frozen=True)
class Usage:
    memory: int = 0  # bytes of its processes and of its files in memory
    tasks: int = 0  # processes and threads
    deleted: int = 0  # bytes on disk, of files that are open and have no name
    live: int = 0  # processes that have not ended


@dataclass(frozen=True)
class Level:
    """What the whole machine uses, has left, and has in all."""

    memory: int
    tasks: int
    disk: int
    memory_left: int
    disk_left: int
    memory_size: int
    disk_size: int


def of_sandbox(top: str, exact_above: int) -> Usage:
    """Measure a sandbox. Shared pages count for each process, unless that comes to more than `exact_above` bytes."""
    processes = [f"{top}/proc/{name}" for name in _names(f"{top}/proc") if name.isdigit()]
    statuses = {process: read(f"{process}/status") for process in processes}
    tasks = sum(number(status, "Threads") for status in statuses.values())
    for process in [process for process, status in statuses.items() if "RssAnon" not in status]:
        if threads := _names(f"{process}/task")[1:]:  # its first thread has ended, and shows nothing
            statuses[f"{process}/task/{threads[0]}"] = read(f"{process}/task/{threads[0]}/status")
    in_memory = _file_systems(list(statuses))
    unnamed, deleted = _unnamed_files(list(statuses), in_memory)
    files = sum(in_memory.values()) + unnamed

    used = _memory([_figures(status, "RssAnon", "VmSwap", "RssShmem") for status in statuses.values()], files)
    if used > exact_above:
        used = _memory(shares := [*map(_share, statuses)], files)
    if used > exact_above:  # a process that is starting a program shows all of its parent's memory for a moment
        time.sleep(LASTING_SECONDS)
        used = _memory([*map(min, shares, map(_share, statuses))], files)
    return Usage(used, tasks, deleted, sum("\nState:\tZ" not in status for status in statuses.values()))


def _memory(figures: list[tuple[int, int]], files: int) -> int:
    """Add up the processes' own memory and the shared memory, which is mostly the files in memory and counts once."""
    return sum(own for own, _ in figures) + max(sum(shared for _, shared in figures), files)


def _share(process: str) -> tuple[int, int]:
    if "Pss_Anon" in (shares := read(f"{process}/smaps_rollup")):
        return _figures(shares, "Pss_Anon", "SwapPss", "Pss_Shmem")
    return _figures(read(f"{process}/status"), "RssAnon", "VmSwap", "RssShmem")


def _figures(text: str, own: str, swapped: str, shared: str) -> tuple[int, int]:
    """Return a process's own bytes, and those of its shared memory."""
    return (number(text, own) + number(text, swapped)) * 1024, number(text, shared) * 1024


def _file_systems(processes: list[str]) -> dict[int, int]:
    """Return the bytes in each of the sandbox's own tmpfs, by device: /dev/shm, and any that a job has mounted."""
    by_namespace, found = {}, {}
    for process in processes:
        with contextlib.suppress(OSError):
            by_namespace[os.readlink(f"{process}/ns/mnt")] = process
    ours = {(major, minor) for major, minor, _ in _TMPFS.findall(read("/proc/self/mountinfo"))}
    for process in by_namespace.values():
        for major, minor, place in _TMPFS.findall(read(f"{process}/mountinfo")):
            path = f"{process}/root" + re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place)
            with contextlib.suppress(OSError):
                if (major, minor) not in ours and os.stat(path).st_dev == (
                    device := os.makedev(int(major), int(minor))
                ):
                    found[device] = taken(path)
    return found


def _unnamed_files(processes: list[str], counted: dict[int, int]) -> tuple[int, int]:
    """Return the bytes of open files that no folder lists: those in memory, and those on disk."""
    sizes: dict[bool, dict[tuple[int, int], int]] = {True: {}, False: {}}
    for link in (f"{process}/fd/{name}" for process in processes for name in _names(f"{process}/fd")):
        with contextlib.suppress(OSError):
            if (name := os.readlink(link)).endswith(" (deleted)") and (file := os.stat(link)).st_dev not in counted:
                sizes[name.startswith("/memfd:")][file.st_dev, file.st_ino] = file.st_blocks * 512
    return sum(sizes[True].values()), sum(sizes[False].values())


def of_folder(folder: Path) -> int:
    """Return a folder's bytes on disk. What a job has closed to its own user is read as a namespace's root."""

    def walk(*command: str) -> tuple[int, bool]:
        done = subprocess.run(
            [*command, str(folder)], env={"PATH": SYSTEM_PATH}, capture_output=True, timeout=WALK_SECONDS
        )
        return int((done.stdout.split() or [b"0"])[0]), b"Permission denied" in done.stderr

    du = ["du", "-sx"]
    kibibytes, hidden = walk(*du, "-k")
    if hidden and (bwrap := shutil.which("bwrap")):
        du = [bwrap, "--unshare-user", "--uid", "0", "--cap-add", "CAP_DAC_READ_SEARCH", "--ro-bind", "/", "/", *du]
        kibibytes = max(kibibytes, walk(*du, "-k")[0])
    return max(kibibytes * 1024, walk(*du, "--inodes")[0] * FILE_BYTES)


def taken(path: str | Path) -> int:
    """Return the bytes in use on the file system that holds this path."""
    disk = os.statvfs(path)
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize + (disk.f_files - disk.f_ffree) * FILE_BYTES


def level(data: Path, ceilings: dict[Path, int]) -> Level:
    """Measure the machine. `ceilings` are the memory limits of the cgroups that the daemon itself is in."""
    figures, disk = read("/proc/meminfo"), os.statvfs(data)
    used = sum(number(figures, name) for name in ("AnonPages", "Shmem", "SwapTotal")) - number(figures, "SwapFree")
    left = [number(figures, "MemAvailable") * 1024]
    for folder, ceiling in ceilings.items():
        own = read(folder / "memory.stat")
        names = ("total_rss", "total_shmem") if "total_rss" in own else ("anon", "shmem")
        left.append(ceiling - sum(number(own, name) for name in names))
    free = disk.f_bavail * disk.f_frsize
    return Level(
        memory=used * 1024,
        tasks=int(re.findall(r"/(\d+)", read("/proc/loadavg") + "/0")[0]),
        disk=taken(data),
        memory_left=min(left),
        disk_left=min(free, disk.f_favail * FILE_BYTES) if disk.f_files else free,
        memory_size=min([number(figures, "MemTotal") * 1024, *ceilings.values()]),
        disk_size=min(disk.f_blocks * disk.f_frsize, disk.f_files * FILE_BYTES or 2**63),
    )


def most_tasks() -> int:
    """Return how many processes and threads the daemon and its sandboxes can have in all."""
    limits = [int(read(f"/proc/sys/kernel/{name}") or 0) for name in ("pid_max", "threads-max")]
    limits += [resource.getrlimit(resource.RLIMIT_NPROC)[0], *cgroups.ceilings("pids").values()]
    return min((limit for limit in limits if limit > 0), default=2**22)


def birth(pid: int) -> str | None:
    """Return when a process started, which tells it from a later one with its id, or None once it has gone."""
    return next(iter(read(f"/proc/{pid}/stat").rpartition(") ")[2].split()[19:]), None)


def number(text: str, name: str) -> int:
    """Return the figure on the line that starts with this name, or 0."""
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def read(path: str | Path) -> str:
    """Return a file's text, or "" if it has gone, as the files of processes do."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
