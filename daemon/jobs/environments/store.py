"""The prepared environments of a machine. Each is the folders of a sandbox that ran a setup and then ended for good.

A folder counts only once it has its record, so whatever a crash leaves half made is removed at the next start.
"""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nightdesk.daemon.isolation import RefusedError, Sandbox
from nightdesk.daemon.jobs.session import Machine, Session
from nightdesk.daemon.system import discard, in_thread, write_durably

log = logging.getLogger(__name__)

SUCCESS_SECONDS = 7 * 86400  # by then the machine's programs, or packages that no file pins, may have changed
FAILURE_SECONDS = 600
_RECORD = "kept.json"


@dataclass
class Kept:
    """How a setup went, and where its files are."""

    key: str
    name: str  # of its folder
    report: str
    succeeded: bool
    has_files: bool
    size: int = 0
    made: float = field(default_factory=time.time)
    used: float = field(default_factory=time.time)

    @property
    def is_stale(self) -> bool:
        return time.time() - self.made > (SUCCESS_SECONDS if self.succeeded else FAILURE_SECONDS)


class Store:
    def __init__(self, folder: Path, sandbox: Sandbox, machine: Machine) -> None:
        self.folder, self._sandbox, self._machine = folder, sandbox, machine
        self._kept: dict[str, Kept] = {}  # by name
        self._users: Counter[str] = Counter()  # by key: the sessions that wait for it or are copying it
        self._making: dict[str, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        for root in folder.glob("*"):
            try:
                self._kept[root.name] = Kept(**json.loads((root / _RECORD).read_text()))
                self._kept[root.name].used = (root / _RECORD).stat().st_mtime
            except (OSError, ValueError, TypeError):
                self._later(self._remove(root))
        self._evict()

    @contextlib.asynccontextmanager
    async def lend(
        self, key: str, session: Session, stop: asyncio.Event, make: Callable[[Session], Awaitable[Kept]]
    ) -> AsyncIterator[Kept | None]:
        """Yield the environment with this key, or None if `stop` ends the wait for another session that makes it.

        If there is none, `make` is given a new session to make it in. Nothing is evicted while it is lent.
        """
        self._users[key] += 1
        try:
            while (making := self._making.get(key)) and not stop.is_set():
                await _either(making, stop)
            yield None if stop.is_set() else self._find(key) or await self._make(key, session, stop, make)
        finally:
            self._users -= Counter([key])
            self._evict()

    def _find(self, key: str) -> Kept | None:
        if kept := next((each for each in self._kept.values() if each.key == key and not each.is_stale), None):
            kept.used = time.time()
            with contextlib.suppress(OSError):
                os.utime(self.folder / kept.name / _RECORD)
        return kept

    async def _make(
        self, key: str, session: Session, stop: asyncio.Event, make: Callable[[Session], Awaitable[Kept]]
    ) -> Kept:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        # The part of the name before the dot is the session for which its proxy asks the service.
        clean = Session(self.folder / f"{session.id}.{secrets.token_hex(4)}", self._machine)
        self._making[key] = asyncio.Event()
        try:
            kept = await make(clean)
            await clean.release()
            if kept.has_files:
                kept.size = await in_thread(lambda: self._sandbox.size(clean.root))
            if kept.has_files or not stop.is_set():
                self._kept[kept.name] = kept
            if kept.has_files:
                self._later(self._record(kept))
            return kept
        finally:
            self._making.pop(key).set()
            if not (clean.id in self._kept and self._kept[clean.id].has_files):
                await clean.release()
                await self._remove(clean.root)

    async def _record(self, kept: Kept) -> None:
        await in_thread(os.sync)  # or after a power cut the record could stand for files that are empty
        if kept.name in self._kept:
            with contextlib.suppress(OSError):
                write_durably(self.folder / kept.name / _RECORD, json.dumps(asdict(kept)))

    def _evict(self) -> None:
        """Remove what is stale or can never fit, and then the least recently used until the rest fit under the cap."""
        cap = self._machine.exposure.environments_mb * 2**20
        for kept in sorted(self._kept.values(), key=lambda each: (not each.is_stale and each.size <= cap, each.used)):
            is_full = sum(each.size for each in self._kept.values() if each.size <= cap or each is kept) > cap
            if (kept.is_stale or (is_full and kept.size)) and not self._users[kept.key]:
                if kept.size > cap:
                    log.warning("An environment of %d MB is over sandbox.environments_mb", kept.size // 2**20)
                del self._kept[kept.name]
                discard(self.folder / kept.name / _RECORD)
                self._later(self._remove(self.folder / kept.name))

    async def _remove(self, root: Path) -> None:
        try:
            await Session(root, self._machine).release()
            await in_thread(lambda: self._sandbox.remove(root))
        except (OSError, RefusedError) as error:
            log.warning("%s is left for the next start to remove: %s", root, error)

    def _later(self, work: Awaitable[None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)


async def _either(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
