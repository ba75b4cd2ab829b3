"""Checks of this machine: the sandbox, git and the data folder."""

import asyncio
import contextlib
import os
import secrets
import shlex
import shutil
import stat
import tempfile
from pathlib import Path

from nightdesk.cli import folder
from nightdesk.cli.serve import child
from nightdesk.cli.serve.up import HOST_ANSWER, HOST_WARNING
from nightdesk.cli.setup.checks.checking import Check, FaultError, State, check, secrets_in
from nightdesk.daemon import options
from nightdesk.daemon.isolation import Exposure, RefusedError, Sandbox
from nightdesk.daemon.jobs.journal import Journal
from nightdesk.daemon.jobs.runner import Jobs
from nightdesk.daemon.link import FatalError
from nightdesk.daemon.protocol.frames import Command, Id, Result, Run, from_machine
from nightdesk.daemon.sandboxes import sandbox_kinds
from nightdesk.daemon.sandboxes.docker import volume
from nightdesk.daemon.sandboxes.docker.sandbox import Docker
from nightdesk.daemon.system import in_thread, remove_tree
from nightdesk.shared.settings.main import Settings

_GIT = (2, 31)  # the first that takes its configuration from the environment


@check("sandbox", "Put that right, or choose another sandbox.kind. See docs/reference/sandboxes.md.")
async def sandbox(settings: Settings, data: Path) -> str:
    scratch = await in_thread(Path(tempfile.mkdtemp(prefix="nightdesk-check-")).resolve)
    try:
        return await _try_sandbox(settings, data, scratch)
    finally:
        with contextlib.suppress(RefusedError, OSError):
            await in_thread(lambda: volume.abandon(scratch))
        remove_tree(scratch)


async def _try_sandbox(settings: Settings, data: Path, scratch: Path) -> str:
    flags = [f"--data={scratch}", f"--hide={data}", *child.sandbox_flags(settings.sandbox)]
    try:
        exposure = options.exposure(options.parse([f"--sandbox={settings.sandbox.kind}", *flags]))
        chosen = await in_thread(lambda: _choose(settings.sandbox.kind, exposure, data))
    except FatalError as error:
        raise FaultError(str(error), "Correct it under [sandbox] in the settings.") from None
    except RefusedError as error:
        state: State = "warning" if settings.daemon.pool_token else "fault"
        others = " Other machines of the pool may." if settings.daemon.pool_token else ""
        raise FaultError(f"This machine can't run commands.{others}", str(error), state=state) from None
    if isinstance(chosen, Docker) and not await in_thread(chosen.has_image):
        detail = "Docker answers, but no command was tried: the sandbox's image is not here yet."
        raise FaultError(detail, "The first session builds or pulls it, which takes minutes.", state="warning")
    word = secrets.token_hex(8)
    result = await _run_job(chosen, exposure, scratch, f"echo {word} > check && cat check")
    if result.exit_code != 0 or word not in result.output:
        raise FaultError(f"A command failed in {chosen.kind} ({result.state}): {result.output}")
    if not chosen.isolated:
        remedy = "Install Docker or bubblewrap, and set sandbox.kind to auto."
        raise FaultError(f"A command ran. {HOST_WARNING}", remedy, state="warning")
    return f"A command ran in {chosen.kind}."


def _choose(kind: str, exposure: Exposure, data: Path) -> Sandbox:
    try:
        return sandbox_kinds.choose(kind, exposure)
    except RefusedError:
        if kind == "auto" and folder.read(data, HOST_ANSWER) == "yes":
            return sandbox_kinds.choose("host", exposure)
        raise


async def _run_job(chosen: Sandbox, exposure: Exposure, scratch: Path, command: str) -> Result:
    """Run a command by the same code as a session's job, and return its result."""
    (scratch / "sessions").mkdir()
    job, ended = Id("j1"), asyncio.Event()
    jobs = Jobs(Journal(scratch / "journal"), scratch / "sessions", chosen, exposure)
    jobs.on_result = lambda job: ended.set()
    try:
        jobs.run(Run(job, Id("check"), Command(command)))
        await ended.wait()
        result = from_machine(jobs.journal.result_frame(job))
        assert isinstance(result, Result)
        return result
    finally:
        await jobs.end_all()


@check("git", f"Install git {_GIT[0]}.{_GIT[1]} or newer.")
async def git() -> str:
    if not shutil.which("git"):
        raise FaultError("git is not on PATH. Workspaces, diffs and pull requests need it.")
    process = await asyncio.create_subprocess_exec("git", "--version", stdout=asyncio.subprocess.PIPE)
    said = (await process.communicate())[0].decode(errors="replace").strip()
    if process.returncode or not said.startswith("git version "):
        raise FaultError("`git --version` failed.")
    if tuple(map(int, said.split()[2].split(".")[:2])) < _GIT:
        raise FaultError(f"{said} is too old.")
    return said


def settings_file(config: Path, settings: Settings) -> Check:
    return check("settings", f"Run: chmod 600 {shlex.quote(str(config))}")(_settings_file)(config, settings)


def _settings_file(config: Path, settings: Settings) -> str:
    if not config.exists():
        return f"There is no {config}, so the environment and the defaults apply."
    text = config.read_text("utf-8-sig")
    reachable = all(parent.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for parent in config.resolve().parents)
    if reachable and config.stat().st_mode & stat.S_IROTH and any(each in text for each in secrets_in(settings)):
        raise FaultError(f"{config} holds secrets, and other users can read it.", state="warning")
    return f"{config} is valid."


@check("data folder", "Give this user the folder, or pass another --data.")
def data_folder(data: Path) -> str:
    nearest = next(path for path in (data, *data.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise FaultError(f"This user can't write in {nearest}.")
    free = shutil.disk_usage(nearest).free / 2**30
    if free < 1:
        raise FaultError(f"Only {free:.2f} GiB is free for {data}.", "Make room on that disk.", state="warning")
    return f"{data} {'is writable' if nearest == data else 'can be made'}, with {free:,.0f} GiB free."
