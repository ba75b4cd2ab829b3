"""Has `nightdesk purge --resume` finish what a crash has cut short. In this process, it would slow every request."""

import asyncio
import logging
import os
import sys
from pathlib import Path

from sqlalchemy import func, select

from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Purge
from nightdesk.shared.db.schema.upkeep import ERASING
from nightdesk.shared.settings.main import PREFIX, Settings

log = logging.getLogger(__name__)

_LOOK_LEASES = 4  # how long it may take to notice a purge that began and died since the last look


async def keep_finishing(store: Store, settings: Settings, data: Path) -> float:
    """Finish any purge whose process has gone silent, and return the seconds until the next look."""
    wait, left = _LOOK_LEASES * settings.watchdog.lease_seconds, await store.read(_seconds_left)
    if left is not None and left <= 0:
        log.warning("Finishing a purge that was cut short")
        await _resume(settings, data)
    return min(wait, left) if left and left > 0 else wait


async def rewrite_file(store: Store, settings: Settings, data: Path) -> None:
    """Before `up` serves anyone, rewrite a SQLite file that a purge has left to it."""
    stages = await store.read(lambda tx: set(tx.scalars(select(Purge.stage))))
    if stages and stages.isdisjoint(ERASING):
        log.warning("Clearing the store's file after a purge")
        await _resume(settings, data)


def _seconds_left(tx: Tx) -> float | None:
    until = tx.scalar(select(func.max(Purge.lease_until)).where(Purge.stage != "later"))
    return None if until is None else until - tx.now


async def _resume(settings: Settings, data: Path) -> None:
    command = [sys.executable, "-P", "-m", "nightdesk.cli", "purge", "--resume", f"--data={data}"]
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith(PREFIX)}
    environment[f"{PREFIX}WATCHDOG__LEASE_SECONDS"] = str(settings.watchdog.lease_seconds)
    if settings.database_url:
        environment[f"{PREFIX}DATABASE_URL"] = settings.database_url.get_secret_value()
    quiet, pipe = asyncio.subprocess.DEVNULL, asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *command, f"--config={os.devnull}", stdin=quiet, stdout=quiet, stderr=pipe, env=environment
    )
    try:
        _, complaint = await child.communicate()
    finally:
        if child.returncode is None:  # the service is stopping, and its next start goes on from here
            child.kill()
            await child.wait()
    if child.returncode:
        cause = headline(complaint.decode(errors="replace").strip().rpartition("\n")[2], 300)
        log.warning("The purge could not be finished, and will be tried again: %s", cause or child.returncode)
    else:
        log.warning("The purge is finished")
