"""Moves thinkers on whenever something they wait for may have happened."""

import asyncio

from nightdesk.router.agent_files.thinkers import state
from nightdesk.shared.base.broker import Broker, Signal
from nightdesk.shared.db.database import Store
from nightdesk.shared.db.writer import CHANGES
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import agent_files
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state

_LOOK_SECONDS = 2  # no signal comes when a machine goes online
_CHANGES_SECONDS = 0.25  # a busy service has many, and most are no news to a thinker


async def keep_thinking(store: Store, broker: Broker, settings: Settings) -> None:
    wakeup, wanted = Signal(), asyncio.Event()

    async def relay(topic: str, pause: float) -> None:
        with broker.subscribe(topic) as woken:
            while True:
                await wanted.wait()
                await woken.wait()
                woken.clear()
                wakeup.set()
                await asyncio.sleep(pause)

    async def watch_folder() -> None:
        with broker.subscribe(agent_files.TOPIC) as edited:
            while True:
                await edited.next(settings.watchdog.lease_seconds)
                wakeup.set()

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(watch_folder())
        for topic, pause in ((stream.TOPIC, 0), (halt_state.TOPIC, 0), (CHANGES, _CHANGES_SECONDS)):
            tasks.create_task(relay(topic, pause))
        while True:
            wait = settings.watchdog.lease_seconds
            left = await store.read(state.seconds_left, settings.thinkers)
            if left is None:
                wanted.clear()
            else:
                wanted.set()
                wait = min(max(left, 0), _LOOK_SECONDS)
                if left <= 0:
                    await store.write(state.advance, settings.thinkers)
            await wakeup.next(wait)
