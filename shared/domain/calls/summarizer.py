"""Makes the summaries that a rebuild needs. What it can't make in time is shown as excerpts, and tried at the next."""

import asyncio
import logging
from contextlib import suppress
from importlib.resources import files

from nightdesk.shared.base.text import clip
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session
from nightdesk.shared.domain.history import summaries
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.model import tiers
from nightdesk.shared.model.context import NO_HISTORY
from nightdesk.shared.model.models import Models, Prompt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.model.tiers import Block
from nightdesk.shared.settings.main import Budget
from nightdesk.shared.turns.runner import Turn

log = logging.getLogger(__name__)

CONTEXT_TOKENS = 24_000
_AT_ONCE = 8
_ROUNDS = 5
_LONGEST_CHARS = 3000


def prompt() -> Prompt:
    return Prompt("summary", files(__package__).joinpath("summary.md").read_text("utf-8"), [], CONTEXT_TOKENS)


class Summarizer:
    def __init__(self, models: Models, caps: Budget, seconds: float) -> None:
        self._models, self._caps, self._seconds = models, caps, seconds
        self._prompt = prompt()
        self._estimator = models.estimator(self._prompt)

    async def lines(self, turn: Turn, start: int, tokens: int) -> str:
        """Return event lines, of at most `tokens`, that summarise all of the owner's steps before the id `start`."""
        blocks = tiers.cover(await turn.write(summaries.omitted, start), tokens)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                for _ in range(_ROUNDS):
                    wanted = await turn.write(summaries.next_to_make, blocks, _AT_ONCE)
                    if not wanted or not all(await asyncio.gather(*(self._make(turn, block) for block in wanted))):
                        break
        return tiers.render(await turn.write(summaries.lines, blocks), tokens)

    async def _make(self, turn: Turn, block: Block) -> bool:
        if not (begun := await turn.write(self._begin, block)):
            return False
        reply: Reply | ModelError
        try:
            reply = (await self._models.ask(self._prompt, NO_HISTORY, begun[0])).reply
        except ModelError as error:
            reply = error
            log.warning("%s: no summary was made: %s", turn.lease.owner, error)
        return await turn.write(_end, block, begun[1], reply)

    def _begin(self, tx: Tx, owner: Owner, block: Block) -> tuple[str, int] | None:
        material = summaries.material(tx, owner, block, self._estimator.room * 2)
        session = tx.find(Session, owner.id)
        estimate = self._estimator.estimate(NO_HISTORY, material)
        granted = budgets.reserve(
            tx, owner, self._caps, estimate, session, unasked=bool(session and session.speculative)
        )
        if isinstance(granted, budgets.Refusal):
            return None
        granted.role = "summary"
        return material, granted.id


def _end(tx: Tx, owner: Owner, block: Block, usage: int, reply: Reply | ModelError) -> bool:
    budgets.settle(tx, usage, reply)
    if text := reply.text if isinstance(reply, Reply) else "":
        summaries.save(tx, owner, block, clip(text, _LONGEST_CHARS))
    return bool(text)
