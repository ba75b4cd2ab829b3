"""Moves thinkers on whenever something they wait for may have happened.

A thinker needs no lease: any router moves its cursor and creates its next job in one transaction.
"""

import asyncio

from nightdesk.router.agent_files.thinkers import state
from nightdesk.shared.base.broker import Broker
from nightdesk.shared.db.database import Store
from nightdesk.shared.db.writer import CHANGES
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import agent_files
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state

_LOOK_SECONDS = 2  # no signal comes when a machine goes online
_CHANGES_SECONDS = 0.25  # a busy service has many, and most are no news to a thinker


async def run_thinkers(store: Store, broker: Broker, settings: Settings) -> None:
    """Return once there is no thinker. Only an edit of the agent files can then bring one."""

    async def relay(topic: str, pause: float) -> None:
        with broker.subscribe(topic) as woken:
            while await woken.wait():
                woken.clear()
                wakeup.set()
                await asyncio.sleep(pause)

    with broker.subscribe(agent_files.TOPIC) as wakeup:
        async with asyncio.TaskGroup() as tasks:
            topics = (stream.TOPIC, 0), (halt_state.TOPIC, 0), (CHANGES, _CHANGES_SECONDS)
            relays = [tasks.create_task(relay(topic, pause)) for topic, pause in topics]
            while (left := await store.read(state.seconds_left, settings.thinkers)) is not None:
                if left <= 0:
                    await store.write(state.advance, settings.thinkers)
                await wakeup.next(min(max(left, 0), _LOOK_SECONDS))
            for task in relays:
                task.cancel()
