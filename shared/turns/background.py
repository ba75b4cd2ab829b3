"""Keeps background work going: an error is logged, and ends neither its loop nor the process."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import ParamSpec

from sqlalchemy.exc import DBAPIError

from nightdesk.shared.db.outage import OutageError

log = logging.getLogger(__name__)

P = ParamSpec("P")

_RESTART_SECONDS = 1
_REPEAT_SECONDS = 300

_told: dict[tuple[str, type], float] = {}


@contextmanager
def surviving(what: str) -> Iterator[None]:
    """Logs an error in place of raising it. The same one is logged again only after some minutes."""
    try:
        yield
    except* OutageError:
        pass  # the store has logged it
    except* Exception as errors:
        error, now = errors.exceptions[0], time.monotonic()
        for old in [key for key, when in _told.items() if now - when > _REPEAT_SECONDS]:
            del _told[old]
        if (what, type(error)) not in _told:
            _told[what, type(error)] = now
            if isinstance(error, DBAPIError):
                log.warning("%s failed in the database, and will be tried again: %s", what, error.orig)
            else:
                log.error("%s failed, and will be tried again", what, exc_info=error)


async def keep_going(loop: Callable[P, Coroutine[None, None, None]], *args: P.args, **kwargs: P.kwargs) -> None:
    """Runs a loop, and starts it again whenever it fails."""
    while True:
        with surviving(f"{loop.__module__}.{loop.__name__}"):
            return await asyncio.create_task(loop(*args, **kwargs))
        if (task := asyncio.current_task()) and task.cancelling():  # it failed as it was being stopped
            raise asyncio.CancelledError
        await asyncio.sleep(_RESTART_SECONDS)
