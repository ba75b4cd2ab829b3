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
from nightdesk.daemon.sandboxes.docker.volume import site_of
from nightdesk.daemon.sandboxes.limits.limiter import Guard
from nightdesk.daemon.sandboxes.limits.watch import Watch
from nightdesk.daemon.sandboxes.sandbox_kinds import KINDS
from nightdesk.daemon.sandboxes.sites import Pipe, hold_open
from nightdesk.daemon.system import discard, in_thread, remove_tree, script, write_durably

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 20  # a supervisor that takes longer to answer counts as lost
TRIES = 3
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
        self._site = site_of(root)
        self._pipes: tuple[Pipe, Pipe] | None = None
        self._connecting = asyncio.Lock()
        self._breaks: int | None = None  # the site's, when the pipes were last opened
        self._ending: asyncio.Task[None] | None = None
        self._proxy: Proxy | None = None
        self._listened = self._swept = False
        self._network: tuple[Sandbox, NetworkAccess] | None = None
        self.guard: Guard | None = None
        self._watch: Watch | None = None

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
        discard(*(fifos := [folders.control / "requests", folders.control / "replies"]))
        await in_thread(lambda: sandbox.place(root))
        await (site := site_of(root)).run(discard, *fifos)  # a lost sandbox that still runs must not share them
        for fifo in fifos:
            os.mkfifo(fifo, 0o600)
        await site.deliver(folders.control)
        # With no writer, the new supervisor would take the daemon for gone.
        with await site.run(hold_open, folders.control / "requests"):
            record = Record(sandbox.kind, await in_thread(lambda: sandbox.start(root, prefix)), prefix, public)
            (root / "sandbox.json").write_text(json.dumps(asdict(record)))
            await (supervisor := cls(root, record))._connect()
            return supervisor

    async def limit(self, sandbox: Sandbox, limits: Container, watch: Watch, *, new: bool = False) -> None:
        """Start holding the sandbox to its limits. A repeat does nothing."""
        if self.guard or not (sandbox.isolated and sandbox.kind == self.kind and await self._connect()):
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
        self._network = sandbox, network_access
        is_needed = network_access.service or (network_access.network.enabled and sandbox.isolated)
        if not (is_needed and sandbox.kind == self.kind and await self._connect()) or self._listened:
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

    async def rejoin(self) -> None:
        """Serve the sandbox's network again, after the way to its site has broken."""
        if self._network:
            await self.serve_network(*self._network)

    async def run(self, job: str, deadline: float | None) -> bool:
        return await self._ask(f"run {job} {math.ceil(deadline or 0)}")

    async def halt(self, job: str, state: JobState) -> bool:
        return await self._ask(f"halt {job} {state}")

    async def quit(self) -> None:
        self._swept = await self._ask("quit")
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
        await in_thread(lambda: sandbox.end(self._record.handle, self._record.prefix, swept=self._swept))
        await in_thread(lambda: remove_tree(self._root / f"tmp-{self._record.prefix}"))
        discard(self._root / "sandbox.json")

    async def _connect(self) -> bool:
        """Open the pipes, unless the sandbox has closed them, and return whether they are open."""
        async with self._connecting:
            if self._breaks != self._site.breaks and not self._ending:
                self._disconnect()
                self._breaks, self._listened = self._site.breaks, False
                control = Folders.under(self._root).control
                with contextlib.suppress(OSError), contextlib.ExitStack() as opened:  # nobody is reading
                    requests = await self._site.open(control / "requests", os.O_WRONLY)
                    opened.callback(requests.close)
                    replies = await self._site.open(control / "replies", os.O_RDONLY)
                    opened.callback(replies.close)
                    if not self._ending:
                        opened.pop_all()
                        self._pipes = requests, replies
                        asyncio.get_running_loop().add_reader(replies, self._receive, replies.fileno())
        return self._pipes is not None

    async def _ask(self, request: str) -> bool:
        """Make a request. If there is no answer, end the sandbox, unless it was only the way to it that broke."""
        for _ in range(TRIES):
            breaks = self._site.breaks
            if await self._ask_once(request):
                return True
            if self._ending or breaks == self._site.breaks:
                break
            request = "ping" if request.startswith("run ") else request  # the job may have started
        await self.end()
        return False

    async def _ask_once(self, request: str) -> bool:
        await self._connect()
        token = secrets.token_hex(6).encode()
        answer = self._waiting[token] = asyncio.get_running_loop().create_future()
        try:
            if self._pipes:
                os.write(self._pipes[0].fileno(), b"%s %s\n" % (token, request.encode()))
                await asyncio.wait([answer], timeout=PATIENCE_SECONDS)
            if self._pipes and not answer.done():  # a stalled way to the site is not the supervisor's fault
                await self._site.run(os.getpid)
                await asyncio.wait([answer], timeout=1)
        except OSError:
            pass
        finally:
            del self._waiting[token]
        return answer.done() and answer.result()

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
                pipe.close()
            self._pipes = None
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(False)


async def read_pipe(pipe: Pipe, most: int) -> bytes:
    """Wait until something is written to a FIFO, or its last writer has gone."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    while True:
        with contextlib.suppress(BlockingIOError):
            return os.read(pipe.fileno(), most)
        readable.clear()
        loop.add_reader(pipe, readable.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_SECONDS):
                    await readable.wait()
        finally:
            loop.remove_reader(pipe)


def _new_prefix() -> str:
    """Return eleven random digits. A limit can only be lowered, so inside another daemon's job stay below its mark."""
    lowest, highest = 10**10, 10**11
    if sys.platform == "linux":
        inherited = resource.getrlimit(10)[1] // 10**7  # RLIMIT_LOCKS, which `resource` does not name
        highest = inherited if lowest < inherited < highest else highest
    return str(lowest + secrets.randbelow(highest - lowest))
