"""Holds one sandbox to its limits on memory, processes and disk. A `Watch` decides when it is measured.

A sandbox that is over a limit is ended whole. That can't be outrun, and it takes along whatever a job left behind.
"""

import asyncio
import contextlib
import logging
import os
import re
import resource
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from nightdesk.daemon.isolation import Container, RefusedError, Sandbox
from nightdesk.daemon.sandboxes import cgroups
from nightdesk.daemon.sandboxes.docker.sandbox import Docker
from nightdesk.daemon.sandboxes.docker.volume import site_of
from nightdesk.daemon.sandboxes.limits import full_disk, usage
from nightdesk.daemon.sandboxes.limits.usage import Usage
from nightdesk.daemon.system import in_thread

log = logging.getLogger(__name__)

MIB = 2**20
OWN_PROCESSES = 2  # the supervisor's shells
SLACK_BYTES = 4 * MIB  # what a session that is over its disk limit may still write, so that it can clean up
GRACE_SECONDS = 1  # for a job that the kernel has held to a limit to end by itself
# The kernel's counts of the times that it has enforced a limit, in either version of cgroups.
_ENFORCED = {
    "memory": ("oom_kill", ("memory.events", "memory.oom_control", "memory/memory.oom_control")),
    "processes": ("max", ("pids.events", "pids/pids.events")),
}


class Guard:
    def __init__(
        self, root: Path, sandbox: Sandbox, handle: str, limits: Container, end: Callable[[], Awaitable[None]]
    ):
        self.root, self.limits, self.site = root, limits, site_of(root)
        self.used, self.files = Usage(), 0  # `files` is what the session has added to its copy, in bytes
        self.disk_ceiling = limits.disk_mb * MIB
        self.jobs = 0  # how many are running
        self.verdict: str | None = None  # why the sandbox was ended
        self.told = False
        self.ending = asyncio.Lock()  # held from the verdict until all of it has been carried out
        self._began, self._deleted = time.time(), list[str]()
        self._docker = sandbox if isinstance(sandbox, Docker) else None
        self._handle, self._end = handle, end
        self._pid, self._birth = 0, ""
        self._copied = 0
        self._groups: list[Path] = []
        self._enforced = dict.fromkeys(_ENFORCED, 0)
        self._held: tuple[str, float] | None = None  # the limit that the kernel has enforced, and when that was seen

    @property
    def busy(self) -> bool:
        return not self.verdict and (self.jobs > 0 or self.used.live > OWN_PROCESSES)

    @property
    def disk(self) -> int:
        return self.files + self.used.deleted

    def attach(self, prefix: str, *, new: bool) -> None:
        """Find the sandbox's process and cgroups, confine a new sandbox, and take its first measurements. Blocks.

        A daemon that is in a container itself can't see another container's processes.
        """
        with contextlib.suppress(OSError, IndexError, RefusedError):
            pid = self._docker.process(self._handle) if self._docker else _child(int(self._handle))
            if prefix in self.site.call(usage.read, f"/proc/{pid}/cmdline"):
                self._pid, self._birth = pid, self.site.call(usage.birth, pid) or ""
            if new and self._pid and not self._docker:
                self._confine(prefix)
            if not self._docker:
                self._groups = cgroups.of(prefix)
            elif self._handle in self.site.call(usage.read, f"/proc/{pid}/cgroup"):  # a rootless engine may give none
                self._groups = [Path(f"/proc/{pid}/root/sys/fs/cgroup")]
            self._enforced = self.site.call(_counts, self._groups)
        size, record = self._size(new=new) or 0, self.root / "copied-bytes"
        with contextlib.suppress(OSError, ValueError):
            if not record.exists():
                record.write_text(str(size))
            self._copied = int(record.read_text())
        self.files = max(0, size - self._copied)
        if self.files > self.disk_ceiling:
            self.disk_ceiling = self.files + SLACK_BYTES

    def _confine(self, prefix: str) -> None:
        shells, tasks = [self._pid, _child(self._pid)], self.limits.processes
        cgroups.confine(prefix, shells, self.limits.memory_mb * MIB, tasks)
        for pid in shells:
            with contextlib.suppress(OSError):  # so that the kernel, when out of memory, picks a job before the service
                Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
            # A fork bomb is faster than any look. Before Linux 5.14 this would count the user's other processes too.
            if [*map(int, re.findall(r"\d+", os.uname().release)[:2])] >= [5, 14]:
                with contextlib.suppress(OSError):
                    resource.prlimit(pid, resource.RLIMIT_NPROC, (2 * tasks + 256,) * 2)

    async def look(self) -> None:
        known = self._pid, self._birth, self.limits.memory_mb * MIB, self._groups
        self.used, counts = await in_thread(lambda: self.site.call(_measure, *known))
        for kind, count in counts.items():
            if count > self._enforced[kind]:
                self._enforced[kind], self._held = count, self._held or (kind, time.monotonic())
        if self._held and time.monotonic() - self._held[1] > GRACE_SECONDS:
            await self.stop(self._over(self._held[0]))
        elif self.used.memory > self.limits.memory_mb * MIB:
            await self.stop(self._over("memory"))
        elif self.used.tasks > self.limits.processes:
            await self.stop(self._over("processes"))
        elif self.used.deleted > self.disk_ceiling:
            await self.stop(self._over("disk"), for_disk=True)

    async def weigh(self) -> None:
        """Measure the session's files, which is slow, and stop the sandbox if it is over its disk limit."""
        if (size := await in_thread(self._size)) is not None:
            self.files = max(0, size - self._copied)
        if self.disk > self.disk_ceiling:
            await self.stop(self._over("disk"), for_disk=True)
        self.disk_ceiling = max(self.limits.disk_mb * MIB, min(self.disk_ceiling, self.disk + SLACK_BYTES))

    async def storage(self) -> int:
        """Return the bytes in use on the disk where Docker keeps what a container writes outside its mounts."""
        with contextlib.suppress(OSError):
            return await self.site.run(usage.taken, f"/proc/{self._pid}/root") if self._docker else 0
        return 0

    async def stop(self, cause: str, *, for_disk: bool = False) -> None:
        if self.verdict:
            return
        self.verdict = cause
        log.warning("Ending the sandbox of %s, because %s", self.root.name, cause)
        async with self.ending:
            with contextlib.suppress(OSError):
                await self.site.run(_kill, self._pid, self._birth)
            await self._end()
            if for_disk:
                with contextlib.suppress(OSError):
                    self._deleted = await in_thread(lambda: self.site.call(full_disk.make_room, self.root, self._began))

    def note(self) -> str:
        """Return a note for a job that has just ended about the limit that it met, or ""."""
        held, self._held = self._held, None
        if self.verdict:
            self.told = True
            files = ", ".join(self._deleted)[:1000]
            more = files and f" The disk was full, so these large new files were deleted: {files}"
            return f"[Every process of this session was stopped, and /tmp emptied, because {self.verdict}.{more}]"
        if held:
            outcome = "A process was killed" if held[0] == "memory" else "A process or thread could not be started"
            return f"[{outcome}, because {self._over(held[0])}.]"
        return ""

    def _over(self, kind: str) -> str:
        limit = {
            "memory": f"memory limit of {self.limits.memory_mb} MB (sandbox.memory_mb)",
            "processes": f"limit of {self.limits.processes} processes and threads (sandbox.processes)",
            "disk": f"disk limit of {self.limits.disk_mb} MB (sandbox.disk_mb)",
        }[kind]
        return f"the sandbox went over its {limit}"

    def _size(self, *, new: bool = False) -> int | None:
        try:
            outside = self._docker.written(self._handle) if self._docker and not new else 0  # which can take seconds
            return self.site.call(usage.of_folder, self.root) + outside
        except subprocess.TimeoutExpired:
            return None
        except (OSError, RefusedError) as error:
            if not self.verdict:
                log.warning("The files of %s could not be measured: %s", self.root.name, error)
            return None


def _measure(pid: int, birth: str, exact_above: int, groups: list[Path]) -> tuple[Usage, dict[str, int]]:
    if usage.birth(pid) == birth:
        return usage.of_sandbox(f"/proc/{pid}/root", exact_above), _counts(groups)
    return Usage(live=0 if pid else OWN_PROCESSES + 1), _counts(groups)  # what can't be seen may be at work


def _counts(groups: list[Path]) -> dict[str, int]:
    return {
        kind: sum(usage.number(usage.read(group / file), name) for group in groups for file in files)
        for kind, (name, files) in _ENFORCED.items()
    }


def _kill(pid: int, birth: str) -> None:
    if pid and usage.birth(pid) == birth:
        os.kill(pid, signal.SIGKILL)


def _child(pid: int) -> int:
    return int(usage.read(f"/proc/{pid}/task/{pid}/children").split()[0])
