"""A session on this machine: its folders, its sandbox, and the scripts that run there."""

import asyncio
import contextlib
import os
import re
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

from . import index_settings, workspace
from .door import Door, Doors
from .indexes import Indexes
from .isolation import Exposure, Folders, RefusedError, Sandbox
from .output import Log
from .protocol import Id, JobState, Result
from .supervisor import Supervisor, last_words
from .system import discard, in_thread, read_untrusted, script

STATES: dict[bytes, JobState] = {b"exited": "exited", b"stopped": "stopped", b"timed_out": "timed_out"}
HALT_SECONDS = 5  # from the supervisor's sweep to the runner's report


@dataclass(frozen=True)
class Process:
    """A script that was handed to a supervisor."""

    name: str
    supervisor: Supervisor | None
    alive: int | None  # the reading end of its FIFO
    deadline: float | None


@dataclass(frozen=True)
class Machine:
    """What the sessions of a daemon share."""

    exposure: Exposure
    doors: Doors
    indexes: Indexes

    @classmethod
    def of(cls, exposure: Exposure) -> "Machine":
        indexes = Indexes(exposure)
        return cls(exposure, Doors(exposure.network, indexes.targets), indexes)


class Session:
    def __init__(self, root: Path, machine: Machine) -> None:
        self.root, self.machine, self._doors = root, machine, machine.doors
        self.folders = Folders.under(root)
        self.turn = asyncio.Lock()  # fair, so jobs start in the order sent
        self._supervisor = Supervisor.find(root)

    @property
    def dormant(self) -> bool:
        """Whether all that there is to know of it is on disk."""
        return not self._supervisor and not self.turn.locked()

    @property
    def door(self) -> Door:
        return self._doors.of(self.root.name)

    async def open(self, sandbox: Sandbox, *, public: bool) -> Supervisor:
        """Makes the workspace and the sandbox, unless they are there."""
        exposure = self.machine.exposure
        if self._supervisor and self._supervisor.kind != sandbox.kind:
            await self.release()
        if self._supervisor and await self._supervisor.ping():
            if (library := self.folders.control / "operations.sh").read_text() != script(library.name):
                self.put("operations.new", script(library.name).encode())  # a sandbox outlives an upgrade
                library.with_suffix(".new").replace(library)
            await self._supervisor.serve_network(sandbox, self._doors, public=public)
            return self._supervisor
        if not self.folders.base.exists():
            source = None if public else exposure.workspace
            await in_thread(lambda: workspace.create(self.root, source, exposure))
        if sandbox.isolated and exposure.network.enabled and not (public or self.folders.home.exists()):
            index_settings.make_home(self.folders.home, await self.machine.indexes.addresses())
        if sandbox.kind != "docker":  # an earlier sandbox may have been a container
            await in_thread(lambda: workspace.give(self.root, os.geteuid(), os.getegid()))
        self._supervisor = await Supervisor.start(self.root, sandbox, public=public)
        await self._supervisor.serve_network(sandbox, self._doors)
        return self._supervisor

    async def restore_network(self, sandbox: Sandbox) -> None:
        """A sandbox outlives the daemon, but its proxy does not."""
        async with self.turn:
            if self._supervisor:
                await self._supervisor.serve_network(sandbox, self._doors)

    async def release(self) -> None:
        if self._supervisor:
            await self._supervisor.quit()
            self._supervisor = None
        self._doors.close(self.root.name)

    def commands(self) -> list[Id]:
        """Those that ran in its present sandbox, and so may have left processes there."""
        with contextlib.suppress(OSError):
            began = (self.folders.control / "supervisor.sh").stat().st_mtime_ns
            scripts = (path for path in self.folders.control.glob("j*.sh") if Id.PATTERN.fullmatch(path.stem))
            return [Id(path.stem) for path in scripts if path.stat().st_mtime_ns >= began]
        return []

    async def end_leftovers(self, job: Id) -> None:
        if self._supervisor:
            await self._supervisor.halt(job, "stopped")

    def stage(self, name: str, body: bytes) -> None:
        """Does all that could fail before a script starts."""
        if not self._supervisor:
            raise RefusedError("The session has no sandbox.")
        self.put(f"{name}.sh", body)
        discard(self._fifo(name))
        os.mkfifo(self._fifo(name), 0o600)
        self._share(self._fifo(name))

    def put(self, name: str, content: bytes) -> None:
        """Makes a file that jobs can read. On a full disk, no part of it stays."""
        try:
            (self.folders.control / name).write_bytes(content)
        except OSError:
            discard(self.folders.control / name)
            raise
        self._share(self.folders.control / name)

    def excludes(self) -> str:
        """The patterns of new files that a diff leaves out."""
        patterns = self.folders.base / "info" / "exclude"
        return patterns.read_text(errors="replace") if patterns.exists() else workspace.LITTER

    async def spawn(self, name: str, deadline: float | None) -> Process:
        process = self._process(name, deadline)
        if process.supervisor:
            await process.supervisor.run(name, deadline)
        return process

    async def adopt(self, name: str, deadline: float | None) -> Process:
        """Takes over what an earlier daemon spawned, or was about to."""
        process = self._process(name, deadline)
        if process.supervisor:
            await process.supervisor.ping()
        return process

    async def wait(self, process: Process, stop: asyncio.Event) -> Result:
        job, words, halted = Id(process.name), b"", None
        if process.alive is not None:
            try:
                words, halted = await _watch(process, process.alive, stop)
            finally:
                os.close(process.alive)
        discard(self._fifo(job))
        words = words or read_untrusted(self.folders.spool / f"{job}.exit", 64) or b""
        ending = re.fullmatch(rb"(exited|stopped|timed_out) (\d{1,3})\n", words)
        if not ending:
            if process.supervisor and not halted:
                await process.supervisor.halt(job, "stopped")
            return await _with_output(Result(job, halted or "unknown"), Log.read(self.folders.spool, job))
        state, status = STATES[ending[1]], int(ending[2])
        killer = status - 128 if 128 < status < 128 + signal.NSIG else None
        result = Result(job, state, status if state == "exited" else None, killer)
        return await _with_output(result, await Log.read_to_exit(self.folders.spool, job))

    def _share(self, path: Path) -> None:
        if os.geteuid() == 0:  # a container's user is never root
            os.chown(path, path.parent.stat().st_uid, -1)

    def _fifo(self, name: str) -> Path:
        return self.folders.control / f"{name}.alive"

    def _process(self, name: str, deadline: float | None) -> Process:
        try:
            alive = os.open(self._fifo(name), os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            alive = None
        return Process(name, self._supervisor, alive, deadline)


async def _with_output(result: Result, log: Log) -> Result:
    log = await log.shown()
    output, truncated = log.summary()
    return replace(result, output=output, truncated=truncated, spliced=log.spliced)


async def _watch(process: Process, alive: int, stop: asyncio.Event) -> tuple[bytes, JobState | None]:
    """Returns the runner's report, and the state that the job was halted with, if it was."""
    report, stopping = asyncio.create_task(last_words(alive)), asyncio.create_task(stop.wait())
    try:
        timeout = None if process.deadline is None else max(0.001, process.deadline - time.time())
        await asyncio.wait([report, stopping], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if report.done():
            return report.result(), None
        state: JobState = "stopped" if stop.is_set() else "timed_out"
        if process.supervisor and await process.supervisor.halt(process.name, state):
            await asyncio.wait([report], timeout=HALT_SECONDS)
            if not report.done():  # it shed its mark, or froze its runner
                await process.supervisor.end()
        return report.result() if report.done() else b"", state
    finally:
        report.cancel()
        stopping.cancel()
        await asyncio.wait([report])  # its reader must be gone before the FIFO is closed
