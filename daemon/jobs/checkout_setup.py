"""A checked-out repository's `setup`.

By then jobs have changed the session's sandbox, so it gets no open network there.
The service learns its hosts from a rehearsal in a new sandbox, which holds only the forge's default branch.
"""

import asyncio
import base64
import hashlib
import shlex
import time
from pathlib import Path

from nightdesk.daemon.isolation import OperationError, Sandbox
from nightdesk.daemon.jobs import variables
from nightdesk.daemon.jobs.environments.steps import TIME_LIMIT_SECONDS
from nightdesk.daemon.jobs.files import utf8
from nightdesk.daemon.jobs.session import Session
from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS, Id, Part, Result, Run, Setup
from nightdesk.daemon.protocol.project_files import SETTINGS as NAME
from nightdesk.daemon.system import in_thread, remove_tree
from nightdesk.daemon.workspace import working_copy
from nightdesk.daemon.workspace.project import Project

_PROCESS = "repository.setup"
_UNPACK = """(
set -e; mkdir -p "$HOME/"{folder} "$HOME/.forge"; cd "$HOME/"{folder}
cat {control}/part-* | tar -xof - -C "$HOME/.forge"
git init -q .; git fetch -q --update-shallow "$HOME/.forge" {ref}; git checkout -q -B {branch} FETCH_HEAD
rm -rf "$HOME/.forge"
) && cd "$HOME/"{folder} || exit
"""


def rehearsals(sessions: Path) -> Path:
    return sessions.with_name("rehearsals")


def keep(session: Session, part: Part) -> None:
    (folder := _parts(session) / part.checkout).mkdir(parents=True, exist_ok=True)
    (folder / f"part-{part.number:03}").write_bytes(base64.b64decode(part.content))


async def prepare(session: Session, sandbox: Sandbox, frame: Run, setup: Setup, stop: asyncio.Event) -> bytes | Result:
    """Return the script that runs the setup, or else the job's result. Call it while holding the session's turn.

    If there is no folder to run the setup in, the result holds the command, for the Worker to judge.
    """
    try:
        command, network = _command(setup), session.machine.exposure.network
        if command is None or not _is_first(session, setup.project, frame.job):
            return Result(frame.job, "exited")
        if sandbox.isolated and network.enabled and network.asks and not (network.allow_hosts or frame.public):
            await _rehearse(session, sandbox, frame, setup, command, stop)
        if setup.folder:
            return utf8(f'cd "$HOME/"{shlex.quote(setup.folder)} || exit; {command}', "setup")
        return Result(frame.job, "exited", output=command[:MAX_OUTPUT_CHARS])
    finally:
        await in_thread(lambda: remove_tree(_parts(session)))


def _command(setup: Setup) -> str | None:
    try:
        return Project.parse(NAME, base64.b64decode(setup.settings)).setup
    except (ValueError, RecursionError) as error:
        raise OperationError(f"{NAME} on {setup.branch} can't be used: {error}.") from None


def _is_first(session: Session, project: str, job: Id) -> bool:
    record = session.root / f"setup-{hashlib.sha256(ascii(project).encode()).hexdigest()[:16]}"
    if not record.exists():
        record.write_text(job)
    return record.read_text() == job


async def _rehearse(
    session: Session, sandbox: Sandbox, frame: Run, setup: Setup, command: str, stop: asyncio.Event
) -> None:
    root = rehearsals(session.root.parent) / f"{session.root.name}.setup"
    clean = Session(root, session.machine)
    try:
        await in_thread(lambda: working_copy.create(root, None, session.machine.exposure))
        Project(image=Project.of(session.root).image).save(root)
        await clean.open(sandbox, public=False)
        for part in (_parts(session) / setup.checkout).glob("part-*"):
            clean.put(part.name, await in_thread(part.read_bytes))
        names = {"folder": f"repos/{setup.project}", "branch": setup.branch, "ref": f"refs/heads/{setup.branch}"}
        names["control"] = str(sandbox.inside(root).control)
        script = utf8(_UNPACK.format_map({key: shlex.quote(name) for key, name in names.items()}) + command, "setup")
        clean.stage(_PROCESS, variables.prelude(clean, sandbox, frame, proxied=True) + script)
        with clean.access.setting_up(setup.project):
            await clean.wait(await clean.spawn(_PROCESS, time.time() + TIME_LIMIT_SECONDS), stop)
    finally:
        await clean.release()
        await in_thread(lambda: remove_tree(root))


def _parts(session: Session) -> Path:
    return session.root / "parts"
