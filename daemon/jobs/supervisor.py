"""The daemon's side of a sandbox's supervisor. The supervisor's shell script documents the requests."""

import asyncio
import contextlib
import json
import logging
import math
import os
import resource
import secrets
import sys
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from nightdesk.daemon.isolation import PROXY_PORT, Container, Exposure, Folders, Sandbox
from nightdesk.daemon.network.access import NetworkAccess
from nightdesk.daemon.network.proxy.server import Proxy
from nightdesk.daemon.network.targets import Target
from nightdesk.daemon.protocol.frames import JobState
from nightdesk.daemon.sandboxes.limits.limiter import Guard
from nightdesk.daemon.sandboxes.limits.watch import Watch
from nightdesk.daemon.sandboxes.sandbox_kinds import KINDS
from nightdesk.daemon.system import discard, in_thread, remove_tree, script, write_durably

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 20  # a supervisor that takes longer to answer counts as lost
# kqueue does not report that a FIFO's last writer has gone, so macOS has to look.
RECHECK_SECONDS = 1 if sys.platform == "darwin" else None


@dataclass(frozen=True)
class Record:
    """What a later daemon needs in order to serve and end this sandbox."""

    kind: str
    handle: str
    prefix: str
    public: bool = False
    forwards: dict[str, int] = field(default_factory=dict)


class Supervisor:
    """One sandbox, from its start to its end. A request returns False if the sandbox is lost."""

    def __init__(self, root: Path, record: Record) -> None:
        self.kind = record.kind
        self._root, self._record = root, record
        self._waiting: dict[bytes, asyncio.Future[bool]] = {}
        self._unread = b""
        self._pipes: tuple[int, int] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._proxy: Proxy | None = None
        self._listened = False
        self.guard: Guard | None = None
        self._watch: Watch | None = None
        control = Folders.under(root).control
        try:
            requests = os.open(control / "requests", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:  # nobody is reading
            return
        replies = os.open(control / "replies", os.O_RDONLY | os.O_NONBLOCK)
        self._pipes = requests, replies
        asyncio.get_running_loop().add_reader(replies, self._receive, replies)

    @classmethod
    def find(cls, root: Path) -> "Supervisor | None":
        """Return the session's last sandbox, alive or not, or None if it was ended."""
        try:
            return cls(root, Record(**json.loads((root / "sandbox.json").read_text())))
        except (FileNotFoundError, ValueError):  # a record is cut short only before the first job
            return None

    @classmethod
    async def start(cls, root: Path, sandbox: Sandbox, *, public: bool = False) -> "Supervisor":
        folders, prefix = Folders.under(root), _new_prefix()
        for folder in (folders.home, folders.spool, folders.control):
            folder.mkdir(exist_ok=True)
        for name in ("supervisor.sh", "operations.sh"):
            discard(folders.control / name)
            (folders.control / name).write_text(script(name))
        for name in ("chromium", "screenshot"):
            discard(folders.control / name)
            (folders.control / name).write_text(script(f"{name}.sh"))
            (folders.control / name).chmod(0o755)
        for name in ("requests", "replies"):
            discard(folders.control / name)
            os.mkfifo(folders.control / name, 0o600)
        # With no writer, the new supervisor would take the daemon for gone.
        writer = os.open(folders.control / "requests", os.O_RDWR)
        try:
            record = Record(sandbox.kind, await in_thread(lambda: sandbox.start(root, prefix)), prefix, public)
            (root / "sandbox.json").write_text(json.dumps(asdict(record)))
            return cls(root, record)
        finally:
            os.close(writer)

    async def limit(self, sandbox: Sandbox, limits: Container, watch: Watch, *, new: bool = False) -> None:
        """Start holding the sandbox to its limits. A repeat does nothing."""
        if self.guard or not (sandbox.isolated and self._pipes and sandbox.kind == self.kind):
            return
        guard = Guard(self._root, sandbox, self._record.handle, limits, self.end)
        await in_thread(lambda: guard.attach(self._record.prefix, new=new))
        if self._pipes:
            self.guard, self._watch = guard, watch
            await watch.add(guard)

    async def serve_network(self, sandbox: Sandbox, network_access: NetworkAccess, *, public: bool = False) -> None:
        """Starts the sandbox's proxy. A repeat does nothing, but a sandbox that once had public work stays public."""
        if public and not self._record.public:
            await self._save(replace(self._record, public=True, forwards={}))
            self._listened = False
            if self._proxy:
                self._proxy.close()
                await self._proxy.closed()
        is_needed = network_access.service or (network_access.network.enabled and sandbox.isolated)
        if self._listened or not (is_needed and self._pipes and sandbox.kind == self.kind):
            return
        self._listened = True
        try:
            listener = await in_thread(lambda: sandbox.listen(self._root, self._record.handle, PROXY_PORT))
        except Exception as error:  # whatever the cause, jobs can still run
            if self._pipes:
                log.warning("Session %s has no network, as its proxy can't listen: %s", self._root.name, error)
            return
        if self._pipes:
            self._proxy = Proxy(listener, network_access.of(self._root.name), public=self._record.public)
            await self.forward(sandbox, self._record.forwards)
        elif listener:
            listener.close()

    async def forward(self, sandbox: Sandbox, granted: dict[str, int]) -> list[str]:
        """Make these the TCP destinations on the sandbox's loopback. Return a note for each that could not be."""
        if not (proxy := self._proxy) or self._record.public or not sandbox.isolated:
            return []
        if granted != self._record.forwards:
            await self._save(replace(self._record, forwards=granted))
        wanted, notes = {port: Target.parse(name) for name, port in granted.items()}, []
        for port, _ in proxy.forwards.items() - wanted.items():
            await proxy.withdraw(port)
        for port, target in wanted.items() - proxy.forwards.items():
            try:
                listener = await in_thread(partial(sandbox.listen, self._root, self._record.handle, port))
            except Exception as error:  # whatever the cause, jobs can still run
                notes.append(f"[{target} is not at 127.0.0.1:{port}, which can't be listened on: {error}]")
                continue
            if listener and self._pipes:
                proxy.forward(listener, port, target)
            elif listener:
                listener.close()
        return notes

    async def _save(self, record: Record) -> None:
        await in_thread(lambda: write_durably(self._root / "sandbox.json", json.dumps(asdict(record))))
        self._record = record

    async def ping(self) -> bool:
        """Check that the supervisor answers. If so, earlier requests are done, and it stays while the daemon does."""
        return await self._ask("ping")

    async def run(self, job: str, deadline: float | None) -> bool:
        return await self._ask(f"run {job} {math.ceil(deadline or 0)}")

    async def halt(self, job: str, state: JobState) -> bool:
        return await self._ask(f"halt {job} {state}")

    async def quit(self) -> None:
        await self._ask("quit")
        await self.end()

    async def end(self) -> None:
        """Kills the sandbox, and frees its /tmp. A repeat waits for the first call."""
        self._ending = self._ending or asyncio.create_task(self._end())
        await asyncio.shield(self._ending)

    async def _end(self) -> None:
        self._disconnect()
        if self._watch and self.guard:
            self._watch.remove(self.guard)
        sandbox = KINDS[self.kind](Exposure())
        await in_thread(lambda: sandbox.end(self._record.handle, self._record.prefix))
        await in_thread(lambda: remove_tree(self._root / f"tmp-{self._record.prefix}"))
        discard(self._root / "sandbox.json")

    async def _ask(self, request: str) -> bool:
        token = secrets.token_hex(6).encode()
        answer = self._waiting[token] = asyncio.get_running_loop().create_future()
        try:
            if self._pipes:
                os.write(self._pipes[0], b"%s %s\n" % (token, request.encode()))
                async with asyncio.timeout(PATIENCE_SECONDS):
                    if await answer:
                        return True
        except (OSError, TimeoutError):
            pass
        finally:
            del self._waiting[token]
        await self.end()
        return False

    def _receive(self, replies: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(replies, 4096)):
                self._disconnect()
            *tokens, self._unread = (self._unread[-64:] + data).split(b"\n")
            for token in tokens:
                if (answer := self._waiting.get(token)) and not answer.done():
                    answer.set_result(True)

    def _disconnect(self) -> None:
        if self._proxy:
            self._proxy.close()
        if self._pipes:
            asyncio.get_running_loop().remove_reader(self._pipes[1])
            for pipe in self._pipes:
                os.close(pipe)
            self._pipes = None
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(False)


async def read_exit_report(alive: int) -> bytes:
    """Waits on a job's FIFO until its runner reports the exit, or is gone."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    while True:
        with contextlib.suppress(BlockingIOError):
            return os.read(alive, 64)
        readable.clear()
        loop.add_reader(alive, readable.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_SECONDS):
                    await readable.wait()
        finally:
            loop.remove_reader(alive)


def _new_prefix() -> str:
    """Return eleven random digits. A limit can only be lowered, so inside another daemon's job stay below its mark."""
    lowest, highest = 10**10, 10**11
    if sys.platform == "linux":
        inherited = resource.getrlimit(10)[1] // 10**7  # RLIMIT_LOCKS, which `resource` does not name
        highest = inherited if lowest < inherited < highest else highest
    return str(lowest + secrets.randbelow(highest - lowest))
