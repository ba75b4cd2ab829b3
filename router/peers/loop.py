"""Runs the turns of sessions that other agents carry out. Between two looks at a task, no slot is held."""

from collections import Counter
from typing import TYPE_CHECKING

from nightdesk.router.peers import handed
from nightdesk.router.peers.exchange import AgentError
from nightdesk.shared.base.broker import Queue
from nightdesk.shared.base.imports import uncollected
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import Turn

if TYPE_CHECKING:
    from nightdesk.router.peers.client import Connection

SLOTS_PER_AGENT = 16


class DelegationLoop:
    queue: Queue = "agent"

    def __init__(self, settings: Settings) -> None:
        self._settings, self._busy = settings, Counter[str]()
        # The extra slot keeps the queue moving while every agent is full, and fails the tasks of unknown agents.
        self.slots = SLOTS_PER_AGENT * len(settings.agents) + 1
        if settings.agents:
            with uncollected():
                from nightdesk.router.peers.client import Remote
            self._remotes = {name: Remote(agent) for name, agent in settings.agents.items()}

    async def run(self, turn: Turn) -> None:
        if not (call := await turn.write(handed.next_call, self._settings)):
            return
        if self._busy[call.agent] >= SLOTS_PER_AGENT:
            await turn.write(lambda tx, owner: owners.park(tx, owner, tx.now + 1))
            return
        self._busy[call.agent] += 1
        try:
            await self._make(turn, call, await self._remotes[call.agent].connect())
        except AgentError as error:
            await turn.write(handed.failed, error, self._settings.agents[call.agent], sending=False)
        finally:
            self._busy[call.agent] -= 1

    def give_up(self, tx: Tx, owner: Owner) -> None:
        handed.abandon(tx, owner, "could not be followed, as I was interrupted again and again")

    async def _make(self, turn: Turn, call: handed.Call, connection: "Connection") -> None:
        agent = self._settings.agents[call.agent]
        if call.kind == "search":
            news = await connection.search(call.message_id, call.task)
            await (turn.write(handed.arrived, news, agent) if news else turn.write(handed.not_found))
            return
        if call.kind == "cancel" and call.task:
            await connection.cancel(call.task)
            await turn.write(handed.cancelled)
            return
        if call.task and not await turn.write(handed.heard, await connection.look(call.task), agent):
            return
        if letter := await turn.write(handed.begin_sending):
            try:
                news = await connection.send(*letter)
            except AgentError as error:
                await turn.write(handed.failed, error, agent, sending=True)
            else:
                await turn.write(handed.arrived, news, agent)
