"""Runs a workspace's `setup`, once a session and before any change, and tells the first command how it went."""

import asyncio
import contextlib
import json
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from nightdesk.daemon.isolation import Folders
from nightdesk.daemon.jobs.files import library_call
from nightdesk.daemon.jobs.session import Session
from nightdesk.daemon.protocol.frames import Id, Result
from nightdesk.daemon.system import in_thread, write_durably
from nightdesk.daemon.workspace import working_copy
from nightdesk.daemon.workspace.project import NAME, Project

PROCESS = "workspace.setup"  # no job's id has a dot
TIME_LIMIT_SECONDS = 900
SHOWN_OF_SUCCESS, SHOWN_OF_FAILURE = 500, 4000  # characters of output


@dataclass
class Progress:
    """How far the setup has got. It is saved before the command starts, so that no later daemon starts that again."""

    deadline: float
    report: str | None = None
    told: str | None = None  # the job that was to print the report


async def run_once(session: Session, inside: Folders, stop: asyncio.Event, prelude: bytes) -> None:
    """Run the setup unless it has run. Call it in the session's turn before any change; stopping that job stops it."""
    command, record = Project.of(session.root).setup, _record(session)
    if command is None or stop.is_set():
        return
    progress = _progress(session)
    if progress and progress.report is not None:
        return
    # A job could have changed any file that the command runs or reads.
    is_clean = working_copy.untouched(session.root).exists()
    with session.access.setting_up("") if is_clean else contextlib.nullcontext():
        if progress:
            process = await session.adopt(PROCESS, progress.deadline)
        else:
            progress = Progress(time.time() + TIME_LIMIT_SECONDS)
            script = library_call(inside, "set_up", inside.spool / "made-by-setup", session.excludes(), command)
            session.stage(PROCESS, prelude + script)
            await _save(record, progress)
            process = await session.spawn(PROCESS, progress.deadline)
        progress.report = _report(await session.wait(process, stop))
    session.machine.network_access.report()
    with contextlib.suppress(OSError):  # on a full disk the next job reads the outcome again
        await _save(record, progress)


async def report(session: Session, job: Id) -> str:
    """Return how the setup went, or "" if an earlier command has printed that."""
    if not (progress := _progress(session)) or progress.report is None:
        return ""
    if progress.told not in (None, job) and (session.folders.control / f"{progress.told}.sh").exists():
        return ""
    with contextlib.suppress(OSError):  # on a full disk the next command is told again
        await _save(_record(session), replace(progress, told=job))
    return progress.report


def _record(session: Session) -> Path:
    return session.root / "setup.json"


def _progress(session: Session) -> Progress | None:
    return Progress(**json.loads(_record(session).read_text())) if _record(session).exists() else None


async def _save(record: Path, progress: Progress) -> None:
    await in_thread(lambda: write_durably(record, json.dumps(asdict(progress))))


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
