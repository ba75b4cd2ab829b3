"""Takes each job from its first frame to its one result."""

import asyncio
import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from nightdesk.daemon.isolation import Exposure, OperationError, RefusedError, Sandbox
from nightdesk.daemon.jobs import disk, files, old_files, upgrade
from nightdesk.daemon.jobs.environments import programs
from nightdesk.daemon.jobs.environments.environment import Environment
from nightdesk.daemon.jobs.environments.store import Store
from nightdesk.daemon.jobs.files import Files
from nightdesk.daemon.jobs.journal import Journal, Start
from nightdesk.daemon.jobs.logs import secret_logs
from nightdesk.daemon.jobs.session import Machine, Process, Session
from nightdesk.daemon.jobs.thinker_bridge import ThinkerBridges
from nightdesk.daemon.personal import missing_programs
from nightdesk.daemon.personal.gate import Gate
from nightdesk.daemon.protocol import frames
from nightdesk.daemon.sandboxes.docker.sandbox import Docker
from nightdesk.daemon.sandboxes.sandbox_kinds import collect_orphans
from nightdesk.daemon.system import in_thread

log = logging.getLogger(__name__)

LONGEST_TIMEOUT_SECONDS = 10**9
CHECKOUT_SECONDS = 3600  # for a restore that has to clone
MASK_SECONDS = 3


@dataclass
class Job:
    id: frames.Id
    session: Session
    begun: bool = False  # from here on a Stop has to wait for the job's own result
    spawned: bool = False
    admitted: float = field(default_factory=time.monotonic)
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def cancelled(self) -> bool:
        return self.stop.is_set() and not self.begun


class Jobs:
    def __init__(
        self, journal: Journal, sessions: Path, sandbox: Sandbox | str, exposure: Exposure, gate: Gate | None = None
    ) -> None:
        """Take over what an earlier daemon left running. `sandbox` may be a string that says why there is none."""
        self.journal, self.gate = journal, gate
        self.on_result: Callable[[frames.Id], None] = lambda job: None
        self._folder, self._sandbox, self._machine = sessions, sandbox, Machine.of(exposure, sessions.parent)
        self.bridges, self.network_access = ThinkerBridges(sessions), self._machine.network_access
        self._sessions: dict[str, Session] = {}
        self._active: dict[frames.Id, Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._masked_later: set[Session] = set()
        self._starting: set[frames.Id] = set()
        self._closing = False
        self._survey: asyncio.Task[frames.Programs | None] | None = None
        self._tidying: tuple[int, asyncio.Task[None]] | None = None
        upgrade.run(sessions, journal)
        if not isinstance(sandbox, str):
            self._store = Store(sessions.with_name("environments"), sandbox, self._machine)
            for session in self._with_a_sandbox():
                self._background(session.take_over(sandbox))
        collect_orphans(sandbox, sessions)
        for start in journal.unfinished():
            job = self._admit(start.job, start.session)
            job.begun = job.spawned = True
            job.session.secrets |= _secrets_of(job)
            self._background(self._settle(job, self._recover(job, start)))

    def run(self, frame: frames.Run) -> None:
        """Start a job. A repeat starts nothing, and sends the result again if there is one."""
        if frame.job in self._active:
            return
        if self.journal.has_ended(frame.job):
            self.on_result(frame.job)
            return
        job = self._admit(frame.job, frame.session)
        self._background(self._settle(job, self._perform(job, frame)))

    def stop(self, frame: frames.Stop) -> None:
        """Stop a job. If it has ended, end the processes that it left behind and send its result again."""
        if frame.job not in self._active and self.journal.has_ended(frame.job):
            self._background(self._end_leftovers(frame))
            return
        job = self._active.get(frame.job) or self._admit(frame.job, frame.session)
        if not job.stop.is_set():
            job.stop.set()
            if job.cancelled:
                self._background(self._finish(job, frames.Result(job.id, "stopped")))

    def keep_results(self, days: int | None) -> None:
        """From now on, drop what is left of jobs that ended this long ago. None drops nothing."""
        if self._tidying and self._tidying[0] != days:
            self._tidying[1].cancel()
            self._tidying = None
        if days and not self._tidying:
            self._tidying = days, asyncio.create_task(old_files.keep_dropping(self.journal, self._folder, days))

    async def programs(self) -> frames.Programs | None:
        if isinstance(self._sandbox, str):
            return None
        folder = self._folder.with_name("surveys")
        self._survey = self._survey or asyncio.create_task(programs.find(folder, self._sandbox, self._machine))
        return await asyncio.shield(self._survey)

    def at_work(self) -> dict[frames.Id, list[frames.Id]]:
        """Return the sessions that have a sandbox or an unfinished job, each with the jobs that may have processes."""
        found = {session.id: session.commands() for session in self._with_a_sandbox()}
        for job in self._active.values():
            if job.id not in (listed := found.setdefault(job.session.id, [])):
                listed.append(job.id)
        return found

    def end_strays(self, strays: frames.Strays) -> None:
        """Ends what the service does not know of. Workspaces stay, as they may hold the only copy of some work."""
        unknown = set(strays.jobs)
        for name, jobs in self.at_work().items():
            if name in strays.sandboxes:
                log.warning("Ending the sandbox of %s, which the service does not know to be running", name)
                self._background(self._release_stray(self._session(name)))
            for job in jobs:
                if job in unknown and (job in self._active or name not in strays.sandboxes):
                    self.stop(frames.Stop(job, name))

    async def end_all(self) -> None:
        """Stops every job and ends every sandbox."""
        active = list(self._active.values())
        for job in active:
            self.stop(frames.Stop(job.id, job.session.id))
        for job in active:
            await job.ended.wait()
        for session in self._with_a_sandbox():
            await session.release()

    async def stop_starting(self) -> None:
        """Leave new jobs to the next daemon, and wait for those being started. Cut short, they'd end as unknown."""
        self._closing = True
        while self._starting:  # noqa: ASYNC110 (it happens once, and is short)
            await asyncio.sleep(0.02)

    async def _perform(self, job: Job, frame: frames.Run) -> frames.Result | None:
        async with job.session.turn:
            if job.cancelled:
                return None
            outcome = await self._begin(job, frame)
            if not isinstance(outcome, Process):
                return outcome
            if not isinstance(frame.operation, frames.Command):
                return await self._wait_for_write(job, outcome)
        return await self._wait_for_command(job, outcome)

    async def _begin(self, job: Job, frame: frames.Run) -> frames.Result | Process | None:
        sandbox = self._permit(frame)
        if self.gate:
            frame = await self.gate.admit(frame, job.stop)
        operation = frame.operation
        if isinstance(operation, frames.Release):
            return await self._release(job)
        if isinstance(operation, frames.Remove):
            released = await self._release(job)
            await in_thread(lambda: sandbox.remove(job.session.root))
            await self.journal.saved()
            await in_thread(lambda: self.journal.shrink(operation.jobs))
            return released
        if isinstance(operation, frames.Output):
            return await files.output(job.session, job.id, operation)
        environment = Environment(job.session, sandbox, self._store, frame, job.stop)
        await environment.open()
        if frame.hatch:
            self.bridges.open(frame.session)
        access = Files(job.session, sandbox.inside(job.session.root), job.id)
        if isinstance(operation, frames.Read):
            return await access.read(operation)
        if isinstance(operation, frames.Search):
            return await access.search(operation)
        if isinstance(operation, frames.Fetch):
            return await access.fetch(operation)
        if isinstance(operation, frames.Diff):
            return await access.diff(operation)
        job.session.access.forget()  # the session may have been given secrets, or a project, since its last command
        if isinstance(operation, frames.Prepare):
            await environment.prepare(operation, lambda: self._end_sandbox(job.session))
            return frames.Result(job.id, "exited", 0)
        return await self._change(job, frame, operation, sandbox, access, environment)

    async def _change(
        self,
        job: Job,
        frame: frames.Run,
        operation: frames.Command | frames.Write | frames.Edit | frames.Restore,
        sandbox: Sandbox,
        access: Files,
        environment: Environment,
    ) -> frames.Result | Process | None:
        session = job.session
        script = _script(operation) if isinstance(operation, frames.Command) else b""
        await environment.make_ready()
        prelude = environment.prelude
        if isinstance(operation, frames.Command):
            await session.forward(sandbox, frame.forwards)
            script = await _preface(job, environment) + prelude + _exports(job, frame.secrets, sandbox) + script
            return await self._spawn(job, frame, script, operation.timeout_seconds)
        script = await access.writing_script(operation)
        if isinstance(operation, frames.Restore) and operation.first:
            return await self._spawn(job, frame, prelude + script, CHECKOUT_SECONDS)
        return await self._spawn(job, frame, script, files.TIME_LIMIT_SECONDS)

    def _permit(self, frame: frames.Run) -> Sandbox:
        """Return the sandbox for the job, or refuse it. Every job passes here before it touches anything."""
        if isinstance(self._sandbox, str):
            raise RefusedError(self._sandbox)
        if frame.public and not self._sandbox.isolated:
            raise RefusedError("Work for a public thread needs a sandbox, and this machine runs without one.")
        return self._sandbox

    async def _spawn(self, job: Job, frame: frames.Run, script: bytes, seconds: float | None) -> Process | None:
        if self._closing:
            await asyncio.Event().wait()
        if job.cancelled:
            return None
        job.begun = True
        job.session.stage(job.id, script)
        deadline = None if seconds is None else time.time() + min(seconds, LONGEST_TIMEOUT_SECONDS)
        start = Start(job.id, frame.session, deadline, isinstance(frame.operation, frames.Command))
        self._starting.add(job.id)
        try:
            await self.journal.start(start)
            job.spawned = True
            return await job.session.spawn(job.id, deadline)
        finally:
            self._starting.remove(job.id)

    async def _recover(self, job: Job, start: Start) -> frames.Result:
        async with job.session.turn:
            process = await job.session.adopt(job.id, start.deadline)
            if not start.background:
                return await self._wait_for_write(job, process)
        return await self._wait_for_command(job, process)

    async def _wait_for_command(self, job: Job, process: Process) -> frames.Result:
        result = await job.session.wait(process, job.stop)
        self.network_access.report()  # so that the record is whole when the result comes
        if self.gate:
            result = missing_programs.explained(result, in_container=isinstance(self._sandbox, Docker))
        return replace(result, refusals=job.session.access.refusals_since(job.admitted))

    async def _wait_for_write(self, job: Job, process: Process) -> frames.Result:
        """Wait for a file operation. A Stop does not interrupt it, since that could leave half a file."""
        result = await job.session.wait(process, asyncio.Event())
        await job.session.discard(*(f"{job.id}.{part}" for part in ("sh", "old", "new")))
        return replace(result, exit_code=1) if result.exit_code else result

    async def _release(self, job: Job) -> frames.Result:
        job.begun = True
        await self._end_sandbox(job.session)
        return frames.Result(job.id, "exited", 0)

    async def _release_stray(self, session: Session) -> None:
        async with session.turn:
            await self._end_sandbox(session)

    async def _end_sandbox(self, session: Session) -> None:
        running = [other for other in self._active.values() if other.session is session and other.spawned]
        for other in running:
            other.stop.set()
        for other in running:
            await other.ended.wait()
        await session.release()
        self.bridges.close(session.id)

    async def _end_leftovers(self, frame: frames.Stop) -> None:
        await self._session(frame.session).end_leftovers(frame.job)
        self.on_result(frame.job)

    async def _settle(self, job: Job, work: Coroutine[None, None, frames.Result | None]) -> None:
        try:
            result = await work
        except OperationError as error:
            result = frames.Result(job.id, "exited", 1, output=str(error)[: frames.MAX_OUTPUT_CHARS])
        except Exception as error:
            if not isinstance(error, RefusedError | OSError):
                log.exception("Job %s of session %s failed", job.id, job.session.id)
            cause = str(error).encode(errors="replace").decode()[: frames.MAX_OUTPUT_CHARS]
            result = frames.Result(job.id, "unknown", output=cause)
            if not job.spawned:
                result = replace(result, state="exited", exit_code=frames.REFUSED)
        if result and not job.cancelled:
            job.begun = True
            await self._finish(job, await disk.explained(result, self._folder.parent, job.session.site))

    async def _finish(self, job: Job, result: frames.Result) -> None:
        may_hold_a_secret = secret_logs.are_given(job.session.root)
        if may_hold_a_secret and job.spawned:
            await job.session.mask_logs()
            self._background(self._mask_later(job.session))
        if may_hold_a_secret:
            await job.session.discard(f"{job.id}.env")
        saving = self.journal.finish(result, secret=may_hold_a_secret)
        if not job.spawned:  # for one that was, its start keeps it from running again, and its result need not wait
            await saving
        if self.gate and job.spawned:
            self.gate.ended(result)
        if job.spawned and job.stop.is_set() and result.state == "exited":  # the Stop came as it ended
            await job.session.end_leftovers(job.id)
        del self._active[job.id]
        if job.session.dormant and all(other.session is not job.session for other in self._active.values()):
            self._sessions.pop(job.session.id, None)
        job.ended.set()
        self.on_result(job.id)

    async def _mask_later(self, session: Session) -> None:
        """Keep masking secrets in the session's logs while processes that a job left behind may write to them."""
        if session in self._masked_later:
            return
        self._masked_later.add(session)
        while session.busy:
            await asyncio.sleep(MASK_SECONDS)
            await session.mask_logs()
        self._masked_later.remove(session)

    def _admit(self, job: frames.Id, session: frames.Id) -> Job:
        self._active[job] = Job(job, self._session(session))
        return self._active[job]

    def _session(self, name: frames.Id) -> Session:
        if name not in self._sessions:
            self._sessions[name] = Session(self._folder / name, self._machine)
        return self._sessions[name]

    def _with_a_sandbox(self) -> Iterator[Session]:
        return (self._session(frames.Id(record.parent.name)) for record in self._folder.glob("*/sandbox.json"))

    def _background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _preface(job: Job, environment: Environment) -> bytes:
    """Return shell text that prints news of the environment and any warnings about limits before a command."""
    warnings, must_free_disk = await job.session.warnings()
    notes = filter(None, [await environment.notes(), *warnings])
    text = "".join(f"printf '%s\\n' {shlex.quote(note)}\n" for note in notes)
    return (text + ("ulimit -f 1024; " if must_free_disk else "")).encode()


def _secrets_of(job: Job) -> secret_logs.Secrets:
    """Return the secrets that an earlier daemon gave to the job."""
    try:
        words = shlex.split((job.session.folders.control / f"{job.id}.env").read_bytes().decode())
    except (OSError, ValueError):
        return set()
    return {(name, value) for name, _, value in (word.partition("=") for word in words[1::2])}


def _exports(job: Job, secrets: dict[str, str], sandbox: Sandbox) -> bytes:
    """Write the job's secrets to a file that is deleted when it ends, and return shell text that loads them."""
    if not secrets or job.cancelled:
        return b""
    if not all(re.fullmatch("[A-Z][A-Z0-9_]*", name) for name in secrets):
        raise RefusedError("A secret's name must be capital letters, digits and underscores.")
    lines = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in secrets.items())
    content = files.utf8(lines, "secret")
    secret_logs.note_given(job.session.root)
    job.session.secrets |= secrets.items()
    job.session.put(f"{job.id}.env", content)
    return os.fsencode(f". {shlex.quote(str(sandbox.inside(job.session.root).control / f'{job.id}.env'))}; ")


def _script(command: frames.Command) -> bytes:
    if command.timeout_seconds is not None and not command.timeout_seconds > 0:
        raise RefusedError("The timeout must be more than 0 seconds.")
    try:
        return files.utf8(command.command, "command")
    except OperationError as error:
        raise RefusedError(error) from None
