"""Runs a workspace's `setup` command, at most once a session, and tells the first command how it went."""

import asyncio
import contextlib
import json
import shlex
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from .isolation import Folders
from .project import NAME, Project
from .protocol import Id, Result
from .session import Session
from .system import in_thread, write_durably

PROCESS = "workspace.setup"  # no job's id has a dot
TIME_LIMIT_SECONDS = 900
SHOWN_OF_SUCCESS, SHOWN_OF_FAILURE = 500, 4000  # characters of output


@dataclass
class Progress:
    """Saved before the command starts, so that a later daemon waits for it and never starts it again."""

    deadline: float
    report: str | None = None
    told: str | None = None  # the job that was to print the report


async def run_once(session: Session, inside: Folders, job: Id, stop: asyncio.Event, prelude: bytes) -> bytes:
    """Call in the session's turn. Returns shell text to put before the job's command. Stopping the job stops setup."""
    command, record = Project.of(session.root).setup, session.root / "setup.json"
    if command is None or stop.is_set():
        return b""
    if record.exists():
        progress = Progress(**json.loads(record.read_text()))
        if progress.told not in (None, job) and (session.folders.control / f"{progress.told}.sh").exists():
            return b""
        process = await session.adopt(PROCESS, progress.deadline) if progress.report is None else None
    else:
        progress = Progress(time.time() + TIME_LIMIT_SECONDS)
        session.stage(PROCESS, prelude + _script(session, inside, command))
        await _save(record, progress)
        process = await session.spawn(PROCESS, progress.deadline)
    if process:
        progress.report = _report(await session.wait(process, stop))
    progress.told = job
    with contextlib.suppress(OSError):  # on a full disk the next command is told again
        await _save(record, progress)
    return f"printf '%s\\n' {shlex.quote(progress.report or '')}\n".encode()


async def _save(record: Path, progress: Progress) -> None:
    await in_thread(lambda: write_durably(record, json.dumps(asdict(progress))))


def _script(session: Session, inside: Folders, command: str) -> bytes:
    arguments = shlex.join([str(inside.spool / "made-by-setup"), session.excludes(), command])
    library = shlex.quote(str(inside.control / "operations.sh"))
    return f". {library}\nset_up {arguments}\n".encode(errors="surrogateescape")


def _report(result: Result) -> str:
    outcome = {
        "exited": f"failed with exit code {result.exit_code}" if result.exit_code else "succeeded",
        "stopped": "was stopped",
        "timed_out": f"was ended after {TIME_LIMIT_SECONDS} seconds",
        "unknown": "was lost with its sandbox",
    }[result.state]
    output = result.output.rstrip()[-(SHOWN_OF_SUCCESS if result.exit_code == 0 else SHOWN_OF_FAILURE) :]
    opening = f"[The setup command in {NAME} {outcome}, and will not run again."
    return f"{opening} Its output ended:]\n{output}\n[End of setup.]" if output else f"{opening}]"
