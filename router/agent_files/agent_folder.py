"""Copies the agent files from the data folder to the store whenever they change, so that edits need no restart."""

import asyncio
import logging
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from nightdesk.router.intake.filtering import rule_files
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Store
from nightdesk.shared.domain.team import agent_files, persona, skills
from nightdesk.shared.turns.background import periodic

log = logging.getLogger(__name__)

FOLDERS = ("prompts", "rules", "skills", "thinkers")
MAX_FILE_BYTES = 5 * 2**20
MAX_FILES = 2000
_LOOK_SECONDS = 1
LITTER = (".git", "__pycache__", "node_modules", ".venv", ".DS_Store")
STAGED = ".nightdesk-"  # begins the name of a file that a merge is still writing

Listing = dict[str, tuple[int, int, int]]  # each path's size, time of change and mode


async def keep_copying(store: Store, data: Path) -> None:
    """Copy the files at each change. A router whose data folder has none of the folders leaves that to others."""
    copied: Listing | None = None
    stopping = threading.Event()

    def next_change() -> Listing:
        """Look again and again. To wake the event loop for each look would cost several times as much as the look."""
        while True:
            listing = _list(data)
            is_news = listing != copied and (copied or any((data / name).is_dir() for name in FOLDERS))
            if is_news or stopping.wait(_LOOK_SECONDS):
                return listing

    async def tick() -> None:
        nonlocal copied
        listing = await asyncio.get_running_loop().run_in_executor(looking, next_change)
        await store.write(agent_files.replace, await asyncio.to_thread(_read, data, listing))
        copied = listing
        for skill in await store.read(skills.every, spaces.TEAM):
            if skill.state == "broken":
                log.warning("The skill %s is broken: %s", skill.name, skill.faults[0])
        for problem in await store.read(lambda tx: [*rule_files.problems(tx), *persona.problems(tx)]):
            log.warning("%s", problem)

    with ThreadPoolExecutor(1, "agent-files") as looking:
        try:
            await periodic("Copying the agent files", tick, _LOOK_SECONDS)
        finally:
            stopping.set()


def contents(data: Path) -> dict[str, tuple[bytes, bool]]:
    return _read(data, _list(data))


def _list(data: Path) -> Listing:
    """List the agent files. Links are followed only at the top, where people link in another repository's files."""
    listing: Listing = {}
    for top in (entry for name in FOLDERS for entry in sorted((data / name).glob("*"))):
        paths = [top]
        for folder, folders, names in os.walk(top):
            folders[:] = sorted(name for name in folders if name not in LITTER)
            paths += [Path(folder, name) for name in sorted(names) if name not in LITTER]
        for path in paths:
            with suppress(OSError):
                status = path.stat() if path is top and path.exists() else path.lstat()
                dangling = path is top and stat.S_ISLNK(status.st_mode)  # reading it says so
                if (stat.S_ISREG(status.st_mode) or dangling) and not path.name.startswith(STAGED):
                    listing[path.relative_to(data).as_posix()] = status.st_size, status.st_ctime_ns, status.st_mode
    return listing


def _read(data: Path, listing: Listing) -> dict[str, tuple[bytes, bool]]:
    contents: dict[str, tuple[bytes, bool]] = {}
    for path, (size, _, mode) in listing.items():
        if size > MAX_FILE_BYTES or len(contents) == MAX_FILES:
            log.warning("Left out %s: the limits are %d files of %d MiB each", path, MAX_FILES, MAX_FILE_BYTES // 2**20)
            continue
        try:
            contents[path] = (data / path).read_bytes(), bool(mode & stat.S_IXUSR)
        except OSError as error:
            log.warning("Left out %s: %s", path, error.strerror)
    return contents
