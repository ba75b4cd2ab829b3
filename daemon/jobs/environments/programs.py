"""Finds the main programs in this machine's sandbox, so that a Worker needs no command to learn what it has."""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import secrets
import time
from pathlib import Path

from nightdesk.daemon.isolation import SYSTEM_PATH, OperationError, RefusedError, Sandbox
from nightdesk.daemon.jobs.environments.steps import Steps
from nightdesk.daemon.jobs.session import Machine, Session
from nightdesk.daemon.protocol.frames import Programs
from nightdesk.daemon.sandboxes.docker.sandbox import Docker
from nightdesk.daemon.system import discard, in_thread
from nightdesk.daemon.workspace import working_copy
from nightdesk.daemon.workspace.project import Project

log = logging.getLogger(__name__)

KEPT_SECONDS = 86400
_IMAGE_SECONDS = 20  # between looks for a Docker image, which the first session builds
_VERSIONED = "git python3 node go cargo java ruby php dotnet gcc"
_NAMED = "uv pip npm pnpm yarn mvn gradle make cmake rg jq curl psql sqlite3 screenshot"
# On macOS, running a program that is only a stub opens a window that offers to install it.
_SCRIPT = f"""\
date +%Z
for name in {_VERSIONED}; do
    command -v $name >/dev/null || continue
    case $(uname)-$name in Darwin-*) ask= ;; *-go) ask=version ;; *-java) ask=-version ;; *) ask=--version ;; esac
    if [ -z "$ask" ]; then echo $name; elif said=$($name $ask 2>&1); then echo $name $(echo "$said" | head -n 1); fi
done
for name in {_NAMED}; do command -v $name >/dev/null && echo $name; done
exit 0
"""


async def find(folder: Path, sandbox: Sandbox, machine: Machine) -> Programs | None:
    """Ask in a throwaway sandbox under `folder`, unless a recent answer is cached. Return None if none starts."""
    exposure = machine.exposure
    try:
        image = Project.read(exposure.workspace, exposure.folders).image if exposure.workspace else None
        kept = _cache(sandbox, machine, image)
        with contextlib.suppress(OSError):
            if 0 <= time.time() - kept.stat().st_mtime < KEPT_SECONDS:
                return _parsed(kept.read_text())
        while isinstance(sandbox, Docker) and not await in_thread(sandbox.has_image):  # noqa: ASYNC110 (no event)
            await asyncio.sleep(_IMAGE_SECONDS)
        said = await _ask(folder, sandbox, machine, image)
    except (OperationError, RefusedError, OSError) as error:
        log.info("The sandbox's programs are not known: %s", error)
        return None
    with contextlib.suppress(OSError):
        kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        discard(*(old for old in kept.parent.glob("programs-*") if time.time() - old.stat().st_mtime > KEPT_SECONDS))
        (new := kept.with_suffix(f".{os.getpid()}")).write_text(said)
        new.replace(kept)
    return _parsed(said)


async def _ask(folder: Path, sandbox: Sandbox, machine: Machine, image: str | None) -> str:
    async def remove(session: Session) -> None:
        await session.release()
        await in_thread(lambda: sandbox.remove(session.root))

    for left in await in_thread(lambda: list(folder.glob("*"))):
        await remove(Session(left, machine))
    session = Session(folder / f"survey-{secrets.token_hex(4)}", machine)
    try:
        await in_thread(lambda: working_copy.create(session.root, None, machine.exposure))
        Project(image=image).save(session.root)
        await session.open(sandbox, public=False)
        result = await Steps(session, asyncio.Event()).run(_SCRIPT)
    finally:
        await remove(session)
    if result.exit_code != 0:
        raise RefusedError(result.output)
    return result.output


def _parsed(said: str) -> Programs:
    zone, *lines = said.strip().split("\n")
    named = (line.partition(" ") for line in lines)
    versions = ((name, re.findall(r"(?<![\d.+~-])\d+\.\d+", re.sub(r"\(.*?\)", "", rest))) for name, _, rest in named)
    return Programs(", ".join(" ".join([name, *found[:1]]) for name, found in versions), zone)


def _cache(sandbox: Sandbox, machine: Machine, image: str | None) -> Path:
    """Return the file for the answer. Its name changes when a program is installed in a folder of the `PATH`."""
    exposure = machine.exposure
    folders = [*SYSTEM_PATH.split(":"), *(str(mount / "bin") for mount in exposure.mounts)]
    changed = [(folder, os.stat(folder).st_ctime_ns) for folder in folders if os.path.isdir(folder)]
    key = ascii((_SCRIPT, sandbox.kind, image or exposure.container.image, changed))
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nightdesk")
    return home / f"programs-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
