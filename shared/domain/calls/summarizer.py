"""Makes the summaries that a rebuild needs. What it can't make in time is shown as excerpts, and tried at the next."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files

from nightdesk.shared.base.text import clip
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session
from nightdesk.shared.domain.calls import metered
from nightdesk.shared.domain.history import summaries
from nightdesk.shared.domain.work.budgets import Payer
from nightdesk.shared.model import tiers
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
        material, payer = await turn.write(self._begin, block)
        reply = await metered.ask(turn, self._models, self._caps, payer, self._prompt, material)
        if isinstance(reply, ModelError):
            log.warning("%s: no summary was made: %s", turn.lease.owner, reply)
        if text := reply.text if isinstance(reply, Reply) else "":
            await turn.write(summaries.save, block, clip(text, _LONGEST_CHARS))
        return bool(text)

    def _begin(self, tx: Tx, owner: Owner, block: Block) -> tuple[str, Payer]:
        payer = replace(Payer.of(owner, tx.find(Session, owner.id)), role="summary")
        return summaries.material(tx, owner, block, self._estimator.room * 2), payer
