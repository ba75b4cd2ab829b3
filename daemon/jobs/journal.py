"""The durable record of which jobs have started and how they ended. No sandbox can see it.

`open/JOB.start` is written before a job can have any effect, and `open/JOB.result` when it ends.
An acknowledged result moves to `done/JOB`, so that starting up reads only unsettled jobs. If `open/JOB.secret`
says that its output may hold a secret, the result moves without its output. In the end only the job's id is left,
as a line of a file in `ended/`. That stays for good, so that not even a restored store can run the job again.
"""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

from nightdesk.daemon.protocol.frames import Id, ProtocolError, Result, encode, from_machine, ref_in
from nightdesk.daemon.system import discard, in_thread, write_durably

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    job: Id
    session: Id
    deadline: float | None  # Unix time
    background: bool  # whether the session's next job may start before this one ends


class Journal:
    def __init__(self, folder: Path) -> None:
        self._open, self._done, self._ended = folder / "open", folder / "done", folder / "ended"
        self._shrinking = threading.Lock()
        self._unsaved: dict[Id, str] = {}
        self._saving: dict[Id, asyncio.Task[None]] = {}
        self._open.mkdir(parents=True, exist_ok=True)
        self._done.mkdir(exist_ok=True)
        self._ended.mkdir(exist_ok=True)
        if not (folder / "id").exists():
            write_durably(folder / "id", secrets.token_hex(16))
        self.id = (folder / "id").read_text()

    async def start(self, start: Start) -> None:
        await in_thread(lambda: write_durably(self._open / f"{start.job}.start", json.dumps(asdict(start))))

    def finish(self, result: Result, *, secret: bool = False) -> asyncio.Task[None]:
        """Record a job's result, and return the task that saves it. Until then, or on a full disk, it is in memory."""
        self._unsaved[result.job] = encode(result)
        saving = self._saving[result.job] = asyncio.create_task(self._save(result.job, secret=secret))
        return saving

    async def _save(self, job: Id, *, secret: bool) -> None:
        try:
            if secret:
                (self._open / f"{job}.secret").touch()
            await in_thread(lambda: write_durably(self._open / f"{job}.result", self._unsaved[job]))
            del self._unsaved[job]
        except OSError as error:
            log.warning("The result of job %s could not be saved: %s", job, error)
        finally:
            del self._saving[job]

    async def saved(self) -> None:
        """Wait until the results so far are where they belong."""
        if self._saving:
            await asyncio.wait(self._saving.values())

    def acknowledge(self, job: Id) -> None:
        if saving := self._saving.get(job):
            saving.add_done_callback(lambda _: self.acknowledge(job))
            return
        result, secret = self._open / f"{job}.result", self._open / f"{job}.secret"
        try:
            if secret.exists():
                write_durably(result, _without_output(job, result.read_text()))
            result.replace(self._done / job)
        except OSError:
            return
        discard(self._open / f"{job}.start", secret)

    def drop_output(self) -> None:
        """Drop the output of every result so far, each as soon as it is acknowledged."""
        for job in self.unacknowledged():
            (self._open / f"{job}.secret").touch()
        for path in self._done.iterdir():
            path.write_text(_without_output(Id(path.name), path.read_text()))
        discard(*self._open.glob("*.draft"))

    def shrink(self, jobs: list[Id]) -> None:
        """Keep only the ids of these jobs, if they are acknowledged. An id is on disk before its result goes."""
        by_file: dict[Path, list[Id]] = {}
        for job in jobs:
            if (self._done / job).exists():
                by_file.setdefault(self._list_for(job), []).append(job)
        for path, listed in by_file.items():
            with self._shrinking:
                write_durably(path, (_read(path) or "\n") + "".join(f"{job}\n" for job in listed))
            discard(*(self._done / job for job in listed))

    def older_than(self, moment: float) -> list[Id]:
        """Return the acknowledged jobs that ended before this time."""
        found = []
        for entry in os.scandir(self._done):
            with contextlib.suppress(FileNotFoundError):
                found += [Id(entry.name)] if entry.stat().st_mtime < moment else []
        return found

    def has_ended(self, job: Id) -> bool:
        has_result = job in self._unsaved or any(path.exists() for path in self._results(job))
        return has_result or f"\n{job}\n" in _read(self._list_for(job))

    def result_frame(self, job: Id) -> str:
        found = self._unsaved.get(job) or next(filter(None, map(_read, self._results(job))), None)
        return found or encode(Result(job, "unknown", output="This job ended long ago."))

    def unacknowledged(self) -> list[Id]:
        saved = sorted(self._open.glob("*.result"), key=lambda path: path.stat().st_mtime_ns)
        return [*(Id(path.stem) for path in saved), *self._unsaved]

    def unfinished(self) -> list[Start]:
        starts = (Start(**json.loads(path.read_text())) for path in self._open.glob("*.start"))
        return [start for start in starts if not self.has_ended(start.job)]

    def _results(self, job: Id) -> tuple[Path, Path]:
        return self._open / f"{job}.result", self._done / job

    def _list_for(self, job: Id) -> Path:
        """Jobs with numbers close together share a file, so that one is small and a session has few."""
        return self._ended / f"{ref_in(job)[:-3]}___"


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def _without_output(job: Id, frame: str) -> str:
    """Return the result frame without its output. Only a store restored from a backup asks for it again."""
    note = "[Its output may have held a secret, and is no longer kept.]"
    with contextlib.suppress(ProtocolError):
        if isinstance(result := from_machine(frame), Result) and not result.files:
            return encode(Result(job, result.state, result.exit_code, result.signal, note))
    return encode(Result(job, "unknown", output=note))
