"""Keeps background work going: an error is logged, and ends neither its loop nor the process."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sqlalchemy.exc import DBAPIError

from nightdesk.shared.base.broker import Signal
from nightdesk.shared.db.outage import OutageError

log = logging.getLogger(__name__)

Work = Coroutine[None, None, None]

_RETRY_SECONDS = 1
_REPEAT_SECONDS = 300

_told: dict[tuple[str, type], float] = {}


@contextmanager
def surviving(what: str) -> Iterator[None]:
    """Log an error in place of raising it. The same error is logged again only after some minutes."""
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


async def periodic(
    name: str,
    tick: Callable[[], Coroutine[None, None, float | None]],
    seconds: float = math.inf,
    subscription: AbstractContextManager[Signal] | None = None,
) -> None:
    """Run `tick` now, and again after `seconds`, or sooner if it returns a shorter wait or the subscription fires.

    A tick that fails is logged and soon run again. So a tick that never returns is a task that is kept alive.
    """
    with subscription or nullcontext(Signal()) as wakeup:
        while True:
            wait: float | None = _RETRY_SECONDS
            with surviving(name):
                wait = await asyncio.create_task(tick())
            if (task := asyncio.current_task()) and task.cancelling():  # it failed as it was being stopped
                raise asyncio.CancelledError
            await wakeup.next(seconds if wait is None else min(wait, seconds))
