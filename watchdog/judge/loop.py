"""The judge. Each space has its own turn and trajectory, so one space's work is never shown with another's."""

import asyncio
import logging
from importlib.resources import files
from itertools import islice

from nightdesk.shared.base.broker import Queue
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Owner
from nightdesk.shared.domain.calls import metered
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work.budgets import Payer
from nightdesk.shared.model.models import Models, Prompt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.model.tools import Toolbox
from nightdesk.shared.settings.main import Settings, Watchdog
from nightdesk.shared.tracing import spans
from nightdesk.shared.turns import heartbeats, owners
from nightdesk.shared.turns.runner import Turn
from nightdesk.watchdog.judge import cases
from nightdesk.watchdog.judge.cases import Case, Verdict

log = logging.getLogger(__name__)

CONTEXT_TOKENS = 16_000
SLOTS = 4
_AT_ONCE = 8

TOOLS = Toolbox(Verdict)


def prompt() -> Prompt:
    system = files(__package__).joinpath("prompt.md").read_text("utf-8")
    return Prompt("watchdog", system, TOOLS.definitions, CONTEXT_TOKENS)


async def wake_judges(store: Store, settings: Watchdog) -> None:
    """Wake the judge of each space that has a session to look at. A repeat changes nothing."""

    def wake(tx: Tx, spaces: list[str]) -> None:
        heartbeats.beat(tx, "watchdog")
        for space in spaces:
            owners.wake(tx, owners.WATCHDOG.of(tx, space))

    await store.write(wake, await store.read(cases.spaces_due, settings.judge_seconds))


class JudgeLoop:
    queue: Queue = "watchdog"

    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._period, self._caps = models, settings.watchdog.judge_seconds, settings.budget
        self._prompt = prompt()
        self._room = min(models.estimator(self._prompt).room, CONTEXT_TOKENS) * 3 // 4

    async def run(self, turn: Turn) -> None:
        """Judge a few sessions. If there may be more, go to the back of the queue."""
        opened, payer = await turn.write(self._open_cases)

        async def ask(case: Case) -> metered.Outcome:
            spans.scope.set(case.scope)
            return await metered.ask(turn, self._models, self._caps, payer, self._prompt, case.events)

        outcomes = await asyncio.gather(*map(ask, opened))
        await turn.write(_commit, list(zip(opened, outcomes, strict=True)))

    def give_up(self, tx: Tx, owner: Owner) -> None:
        owners.back_off(tx, owner, self._period)

    def _open_cases(self, tx: Tx, owner: Owner) -> tuple[list[Case], Payer]:
        due = islice(cases.due(tx, self._period, owner.space), _AT_ONCE)
        return [cases.open_case(tx, session, self._period, self._room) for session in due], Payer.of(owner)


def _commit(tx: Tx, owner: Owner, heard: list[tuple[Case, metered.Outcome]]) -> None:
    """Act on the verdicts. A case whose call failed, or had no budget, is passed over."""
    for case, reply in heard:
        if isinstance(reply, ModelError):
            log.warning("No verdict on %s: %s", case.ref, reply, extra={"ids": {"session": case.ref}})
            steps.note(tx, owner, f"No verdict on {case.ref}: {reply}")
        if not isinstance(reply, Reply):
            cases.apply_verdict(tx, case, None)
            continue
        steps.record_reply(tx, owner, case.events, reply, None)
        # Anything but one well-formed call counts as no verdict.
        verdict = TOOLS.parse_or_none(reply.calls[0]) if len(reply.calls) == 1 else None
        action = cases.apply_verdict(tx, case, verdict)
        for call in reply.calls:
            steps.record_result(tx, owner, call, f"Done about {case.ref}: {action}.")
    owners.reset_failures(owner)
    owners.park(tx, owner, tx.now if len(heard) == _AT_ONCE else None)
