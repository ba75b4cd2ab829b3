"""Drops what old jobs have left on the machine, where no removal of a workspace will."""

import asyncio
import logging
import time
from pathlib import Path

from nightdesk.daemon.isolation import Folders
from nightdesk.daemon.jobs.journal import Journal
from nightdesk.daemon.sandboxes.docker.volume import site_of
from nightdesk.daemon.system import discard, in_thread

log = logging.getLogger(__name__)

DAY_SECONDS = 86400
_AT_ONCE = 500
_SPOOLED = ("0", "exit", "mark", "halted")


async def keep_dropping(journal: Journal, sessions: Path, days: int) -> None:
    while True:
        try:
            await _drop(journal, sessions, time.time() - days * DAY_SECONDS)
        except OSError as error:
            log.warning("Old jobs' files could not be deleted: %s", error)
        await asyncio.sleep(DAY_SECONDS)


async def _drop(journal: Journal, sessions: Path, before: float) -> None:
    old = sorted(await in_thread(lambda: journal.older_than(before)))
    for fifo in await in_thread(lambda: [*sessions.glob("*/control/calls")]) if old else ():
        await _drop_runs(fifo.parent.parent, set(old))
    await in_thread(lambda: journal.shrink(old))


async def _drop_runs(root: Path, old: set[str]) -> None:
    """Delete a thinker's scripts and logs, of which it gets one for each step, in a sandbox that it keeps for good."""
    folders, site = Folders.under(root), site_of(root)
    scripts = await in_thread(lambda: [path for path in folders.control.glob("j*.sh") if path.stem in old])
    for at in range(0, len(scripts), _AT_ONCE):
        some = scripts[at : at + _AT_ONCE]
        await site.run(discard, *(folders.spool / f"{path.stem}.{part}" for path in some for part in _SPOOLED))
        discard(*some)
