"""A session on this machine: its folders, its sandbox, and the scripts that run there."""

import asyncio
import contextlib
import os
import re
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nightdesk.daemon.isolation import Exposure, Folders, OperationError, RefusedError, Sandbox
from nightdesk.daemon.jobs.logs import secret_logs
from nightdesk.daemon.jobs.logs.output import Log
from nightdesk.daemon.jobs.supervisor import Supervisor, read_pipe
from nightdesk.daemon.network import index_settings
from nightdesk.daemon.network.access import NetworkAccess, SessionAccess
from nightdesk.daemon.network.indexes import Indexes
from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS, Id, JobState, Result
from nightdesk.daemon.sandboxes.docker.volume import site_of
from nightdesk.daemon.sandboxes.limits.limiter import Guard
from nightdesk.daemon.sandboxes.limits.watch import Watch
from nightdesk.daemon.sandboxes.sites import Pipe, Site, nudge
from nightdesk.daemon.system import discard, in_thread, read_untrusted, script, share_with_jobs
from nightdesk.daemon.workspace import working_copy

STATES: dict[bytes, JobState] = {b"exited": "exited", b"stopped": "stopped", b"timed_out": "timed_out"}
HALT_SECONDS = 5  # from the supervisor's sweep to the runner's report


@dataclass(frozen=True)
class Process:
    """A script that was handed to a supervisor."""

    name: str
    supervisor: Supervisor | None
    alive: Pipe | None  # the reading end of its FIFO
    deadline: float | None
    breaks: int  # its site's, when that was opened


@dataclass(frozen=True)
class Machine:
    """What the sessions of a daemon share."""

    exposure: Exposure
    network_access: NetworkAccess
    indexes: Indexes
    watch: Watch

    @classmethod
    def of(cls, exposure: Exposure, data: Path) -> "Machine":
        indexes = Indexes(exposure)
        return cls(exposure, NetworkAccess(exposure.network, indexes.targets), indexes, Watch(data))


class Session:
    def __init__(self, root: Path, machine: Machine) -> None:
        self.id, self.root, self.machine = Id(root.name), root, machine
        self.folders = Folders.under(root)
        self.turn = asyncio.Lock()  # fair, so jobs start in the order sent
        self.secrets: secret_logs.Secrets = set()  # those given since the daemon started
        self._supervisor = Supervisor.find(root)
        self._masking = asyncio.Lock()
        self._untold = ""  # why its last sandbox was ended, if no job was running then

    @property
    def dormant(self) -> bool:
        """Whether all of the session's state is on disk, so that this object can be dropped."""
        return not self._supervisor and not self.turn.locked()

    @property
    def site(self) -> Site:
        """Where the workspace, home and spool are. Once there has been a sandbox, touch them only through this."""
        return site_of(self.root)

    @property
    def access(self) -> SessionAccess:
        return self.machine.network_access.of(self.id)

    async def open(self, sandbox: Sandbox, *, public: bool) -> None:
        """Makes the workspace and the sandbox, unless they are there."""
        exposure = self.machine.exposure
        if self._supervisor and self._supervisor.kind != sandbox.kind:
            await self.release()
        if self._supervisor and await self._supervisor.ping():
            if (library := self.folders.control / "operations.sh").read_text() != script(library.name):
                self.put("operations.new", script(library.name).encode())  # a sandbox outlives an upgrade
                library.with_suffix(".new").replace(library)
            await self._supervisor.limit(sandbox, exposure.container, self.machine.watch)
            await self._supervisor.serve_network(sandbox, self.machine.network_access, public=public)
            return
        if self._guard and not self._guard.told:
            async with self._guard.ending:
                self._untold = self._guard.note()
        if not self.folders.base.exists():
            source = None if public else exposure.workspace
            await in_thread(lambda: working_copy.create(self.root, source, exposure))
        if sandbox.isolated and exposure.network.enabled and not (public or self.folders.home.exists()):
            index_settings.make_home(self.folders.home, await self.machine.indexes.addresses())
        self._supervisor = await Supervisor.start(self.root, sandbox, public=public)
        await self._supervisor.limit(sandbox, exposure.container, self.machine.watch, new=True)
        await self._supervisor.serve_network(sandbox, self.machine.network_access)

    async def take_over(self, sandbox: Sandbox) -> None:
        """Restart the proxy and the limits of a sandbox that an earlier daemon started."""
        async with self.turn:
            if self._supervisor:
                await self._supervisor.serve_network(sandbox, self.machine.network_access)
                await self._supervisor.limit(sandbox, self.machine.exposure.container, self.machine.watch)

    async def forward(self, sandbox: Sandbox, granted: dict[str, int]) -> None:
        """Make these the session's TCP destinations. The next command is told of any that fail."""
        if self._supervisor and (notes := await self._supervisor.forward(sandbox, granted)):
            self._untold = "\n".join(filter(None, [self._untold, *notes]))

    async def warnings(self) -> tuple[list[str], bool]:
        """Return what the next command must be told about limits, and whether it may write only small files."""
        untold, self._untold = self._untold, ""
        if not (self._guard and await self.machine.watch.must_free_disk(self._guard)):
            return [untold], False
        held = f"holds {self._guard.disk // 2**20} MB, more than sandbox.disk_mb or the machine's disk has room for"
        return [untold, f"[This session {held}. Until a command has deleted some, no file can grow past 1 MB.]"], True

    async def mask_logs(self) -> None:
        """Mask secrets in the logs. If none is known but a sandbox lives, wait: its next command brings them."""
        if secret_logs.are_given(self.root) and (self.secrets or not self._supervisor):
            async with self._masking:
                with contextlib.suppress(OSError):  # the next job tries again
                    await self.site.deliver(self.folders.control)
                    await in_thread(lambda: self.site.call(secret_logs.mask_all, self.root, set(self.secrets)))

    async def read_spool(self, name: str, limit: int) -> bytes | None:
        """Return a file that a job has left in the spool, or None unless it is a regular one."""
        return await self.site.run(read_untrusted, self.folders.spool / name, limit)

    async def log(self, job: str) -> Log:
        return Log(*await self.site.run(Log.read_parts, self.folders.spool, job))

    async def discard(self, *names: str) -> None:
        """Delete files from the control folder, where the sandbox sees it too."""
        discard(*(self.folders.control / name for name in names))
        with contextlib.suppress(OSError):  # they go with the next job's delivery
            await self.site.deliver(self.folders.control)

    @property
    def busy(self) -> bool:
        """Whether a job, or what one left behind, is known to be running."""
        return bool(self._guard and self._guard.busy)

    @property
    def is_over_a_limit(self) -> bool:
        """Whether the sandbox was ended for going over a limit."""
        return bool(self._guard and self._guard.verdict)

    @property
    def _guard(self) -> Guard | None:
        return self._supervisor.guard if self._supervisor else None

    async def release(self) -> None:
        if self._supervisor:
            await self._supervisor.quit()
            self._supervisor = None
        self.machine.network_access.close(self.id)
        await self.mask_logs()

    def commands(self) -> list[Id]:
        """Return the jobs that ran in the present sandbox, and so may have left processes there."""
        with contextlib.suppress(OSError):
            began = (self.folders.control / "supervisor.sh").stat().st_mtime_ns
            scripts = (path for path in self.folders.control.glob("j*.sh") if Id.PATTERN.fullmatch(path.stem))
            return [Id(path.stem) for path in scripts if path.stat().st_mtime_ns >= began]
        return []

    async def end_leftovers(self, job: Id) -> None:
        if self._supervisor:
            await self._supervisor.halt(job, "stopped")

    def stage(self, name: str, body: bytes) -> None:
        """Write a script and its FIFO, so that whatever could fail does so before the script starts."""
        if not self._supervisor:
            raise RefusedError("The session has no sandbox.")
        self.put(f"{name}.sh", body)
        discard(self._fifo(name))
        os.mkfifo(self._fifo(name), 0o600)
        share_with_jobs(self._fifo(name))

    def put(self, name: str, content: bytes) -> None:
        """Makes a file that jobs can read. On a full disk, no part of it stays."""
        try:
            (self.folders.control / name).write_bytes(content)
        except OSError:
            discard(self.folders.control / name)
            raise
        share_with_jobs(self.folders.control / name)

    def excludes(self) -> str:
        """Return the patterns of new files that a diff leaves out."""
        patterns = self.folders.base / "info" / "exclude"
        return patterns.read_text(errors="replace") if patterns.exists() else working_copy.LITTER

    async def spawn(self, name: str, deadline: float | None) -> Process:
        try:
            await self.site.deliver(self.folders.control)
        except OSError as error:
            discard(self._fifo(name))
            raise OperationError(f"Nothing was run, as the script could not be put in the sandbox: {error}") from None
        return await self._follow(name, deadline, lambda supervisor: supervisor.run(name, deadline))

    async def adopt(self, name: str, deadline: float | None) -> Process:
        """Takes over what an earlier daemon spawned, or was about to."""
        return await self._follow(name, deadline, Supervisor.ping)

    async def wait(self, process: Process, stop: asyncio.Event, *, parsed: bool = False) -> Result:
        """Wait for the script's result. Its output names any limit that was met, unless a success is to be `parsed`."""
        if not (guard := process.supervisor and process.supervisor.guard):
            return await self._wait(process, stop)
        async with self.machine.watch.over(guard):
            result = await self._wait(process, stop)
        async with guard.ending:
            note = "" if parsed and result.exit_code == 0 else guard.note()
        if not note:
            return result
        output = f"{result.output.rstrip()[len(note) + 1 - MAX_OUTPUT_CHARS :]}\n{note}".lstrip("\n")
        return replace(result, state="stopped" if result.state == "unknown" else result.state, output=output)

    async def _wait(self, process: Process, stop: asyncio.Event) -> Result:
        job = Id(process.name)
        words, halted = await _watch(process, stop)
        while not (words or halted) and process.breaks != self.site.breaks and process.alive and process.supervisor:
            await process.supervisor.rejoin()
            words, halted = await _watch(process := await self.adopt(job, process.deadline), stop)
        discard(self._fifo(job))
        words = words or await self.read_spool(f"{job}.exit", 64) or b""
        ending = re.fullmatch(rb"(exited|stopped|timed_out) (\d{1,3})\n", words)
        if not ending:
            if process.supervisor and not halted:
                await process.supervisor.halt(job, "stopped")
            return await _with_output(Result(job, halted or "unknown"), await self.log(job))
        state, status = STATES[ending[1]], int(ending[2])
        killer = status - 128 if 128 < status < 128 + signal.NSIG else None
        result = Result(job, state, status if state == "exited" else None, killer)
        return await _with_output(result, await Log.read_to_exit(lambda: self.log(job)))

    def _fifo(self, name: str) -> Path:
        return self.folders.control / f"{name}.alive"

    async def _follow(self, name: str, deadline: float | None, ask: Callable[[Supervisor], Awaitable[bool]]) -> Process:
        """Open the script's FIFO, and then make a request after which its runner holds that, if it is running."""
        site, supervisor, alive, breaks = self.site, self._supervisor, None, self.site.breaks
        with contextlib.suppress(FileNotFoundError):
            alive = await site.open(self._fifo(name), os.O_RDONLY)
        if supervisor:
            await ask(supervisor)
        with contextlib.suppress(OSError):
            await site.run(nudge, self._fifo(name))
        return Process(name, supervisor, alive, deadline, breaks)


async def _with_output(result: Result, log: Log) -> Result:
    log = await log.shown()
    output, truncated = log.summary()
    return replace(result, output=output, truncated=truncated, spliced=log.spliced)


async def _watch(process: Process, stop: asyncio.Event) -> tuple[bytes, JobState | None]:
    """Returns the runner's report, and the state that the job was halted with, if it was."""
    if not (alive := process.alive):
        return b"", None
    report, stopping = asyncio.create_task(read_pipe(alive, 64)), asyncio.create_task(stop.wait())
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
        alive.close()
