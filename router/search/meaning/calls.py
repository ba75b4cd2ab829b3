"""Calls to the embedding model: within the budgets, not during a halt, and not for a while after it has failed."""

import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from cachetools import LRUCache

from nightdesk.router.search.meaning import embedders
from nightdesk.shared.base import metrics
from nightdesk.shared.base.retries import backoff
from nightdesk.shared.base.text import clean, tokens
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Usage
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.domain.work.budgets import Payer
from nightdesk.shared.model import outcomes
from nightdesk.shared.model.models import Estimate
from nightdesk.shared.model.provider import Bill, ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings.main import Budget, Model
from nightdesk.shared.turns import halt_state

log = logging.getLogger(__name__)

ROLE = "embedding"
_AT_ONCE = 64  # texts
_LONGEST_PAUSE = 300
_BACKLOG_SHARE = 0.5  # of what unasked work may spend in a day

Cache = LRUCache[bytes, bytes]  # vectors, by their texts' digests


class UnavailableError(Exception):
    """No vectors can be had just now."""


def new_cache(megabytes: int) -> Cache:
    return LRUCache(megabytes * 2**20, lambda vector: len(vector) + 300)


class Calls:
    def __init__(self, store: Store, model: Model, caps: Budget, data: Path) -> None:
        self._store, self._caps, self._embedder = store, caps, embedders.of(model, data)
        self.name = self._embedder.name
        self._failures, self._resume_at = 0, 0.0

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._resume_at

    async def embed(
        self, texts: Sequence[str], payer: Payer, cache: Cache, *, backlog: bool = False
    ) -> list[bytes | None]:
        """Return each text's vector, or None for one that the model won't take. Raise UnavailableError."""
        keys = {text: hashlib.sha256(clean(text).encode()).digest() for text in texts}
        found = {text: cache.get(key) for text, key in keys.items()}
        missing = [text for text, vector in found.items() if vector is None and text.strip()]
        for start in range(0, len(missing), _AT_ONCE):
            some = missing[start : start + _AT_ONCE]
            found.update(zip(some, await self._call(list(map(clean, some)), payer, backlog), strict=True))
            cache.update({keys[text]: found[text] or b"" for text in some})
        return [found[text] or None for text in texts]

    async def _call(self, texts: list[str], payer: Payer, backlog: bool) -> list[bytes | None]:
        if self.paused:
            raise UnavailableError
        try:
            if isinstance(self._embedder, embedders.Local):
                found = await self._embedder.embed(texts)
            else:
                found = await self._metered(self._embedder, texts, payer, backlog)
        except ModelError as error:
            outcomes.note(ROLE, self.name, error)
            if not self._failures:
                log.warning("Searches use words alone until the embedding model works. %s", error)
            self._failures += 1
            self._resume_at = time.monotonic() + max(error.retry_after, backoff(self._failures + 2, _LONGEST_PAUSE))
            raise UnavailableError from None
        outcomes.note(ROLE, self.name)
        self._failures = 0
        return found

    async def _metered(
        self, embedder: embedders.Hosted, texts: list[str], payer: Payer, backlog: bool
    ) -> list[bytes | None]:
        """Reserve the likely cost, call the model, and record the real cost."""
        count, price = sum(map(tokens, texts)), (await embedder.provider()).prices[0]
        caps = _for_backlog(self._caps, priced=bool(price)) if backlog else self._caps

        def reserve(tx: Tx) -> object:
            return halt_state.current(tx) or budgets.reserve(tx, payer, caps, Estimate(count, count * price or None))

        if not isinstance(usage := await self._store.write(reserve), Usage):
            raise UnavailableError
        bill = Bill()
        try:
            found = await embedder.embed(texts, bill)
        except ModelError as error:
            error.usage, error.cost_usd, error.abandoned = dict(bill.usage), bill.cost_usd, error.timed_out
            await self._store.write(budgets.settle, usage.id, error)
            raise
        finally:
            metrics.COST.labels(ROLE).inc(bill.cost_usd)
            metrics.TOKENS.labels(ROLE, "input").inc(bill.usage["input_tokens"])
        spent = Reply("", [], self.name, usage=dict(bill.usage), cost_usd=bill.cost_usd)
        await self._store.write(budgets.settle, usage.id, spent)
        return found


def _for_backlog(caps: Budget, *, priced: bool) -> Budget:
    """Return lower caps, or months of backlog would leave the Router nothing for the day's overheard talk."""
    most = caps.daily_tokens if priced or caps.daily_tokens is not None else budgets.UNPRICED_TOKENS["daily"]
    lower = {"daily_usd": caps.daily_usd * _BACKLOG_SHARE, "daily_tokens": most and int(most * _BACKLOG_SHARE)}
    return caps.model_copy(update=lower)
