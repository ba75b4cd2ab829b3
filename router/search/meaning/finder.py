"""A router's search by meaning. It keeps the vectors up to date, and finds the passages and memories near a text.

Nobody waits long for it, and nothing fails with it: work that is slow goes on in the background, and meanwhile the
caller makes do with words. Arithmetic runs on threads, and outside every write transaction.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from nightdesk.router.search.meaning import calls, vectors
from nightdesk.router.search.meaning.calls import Calls, UnavailableError
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Embedder
from nightdesk.shared.domain.work.budgets import Payer
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns.background import surviving

if TYPE_CHECKING:
    from nightdesk.shared.model.nearest import Index

T = TypeVar("T")

RELATED = 0.15  # the least closeness of two texts that have to do with each other
WAIT_SECONDS = 5
_SAMPLE = 1000  # vectors that make a good centre
_LOADED_AT_ONCE = 2000
_CLOSEST = 8  # memories for one text
_BUSY_SECONDS = 0.2


@dataclass(frozen=True)
class Near:
    """What is known of a query's meaning."""

    embedder: int
    shortlist: list[int]  # vectors' ids. The store has the last word on who may see them
    closeness: Callable[[Sequence[bytes]], list[float]]


def payer(space: str, person: str | None = None, *, session: int | None = None, unasked: bool = False) -> Payer:
    return Payer(calls.ROLE, calls.ROLE, space, session_id=session, person=person, unasked=unasked)


def of(store: Store, settings: Settings, data: Path) -> "Finder | None":
    model = roles.embedding(settings.models, os.environ)
    return Finder(store.seen_by(None), Calls(store.seen_by(None), model, settings.budget, data)) if model else None


class Finder:
    def __init__(self, store: Store, model: Calls) -> None:
        self._store, self._model, self.model_name = store, model, model.name
        # Memories are few, and change in many ways, so their vectors are made again and never stored.
        self._recent, self._memories = calls.new_cache(4), calls.new_cache(32)
        self._index: tuple[int, Index] | None = None  # with its embedder's id
        self._embedding, self._reading_memories = asyncio.Lock(), asyncio.Lock()
        self._catching_up: asyncio.Task[bool | None] | None = None
        self._tasks: set[asyncio.Task[object]] = set()
        self._late: set[asyncio.Task[object]] = set()  # such as those that wait for the download
        self._size, self._retired = 0, False

    async def keep_up(self) -> float | None:
        """Do a little background work. Return the seconds until there is more, if there is."""
        embedder = await self._embedder()
        try:
            if await self._embed_batch(embedder.id, backlog=True):
                return _BUSY_SECONDS if self._store.busy else 0
        except UnavailableError:
            return None
        # Once for each start, or two routers with different settings would undo each other's work for ever.
        if not self._retired and await self._store.read(vectors.has_others, embedder.id):
            self._retired = not await self._store.write(vectors.retire_others, embedder.id)
            return _BUSY_SECONDS
        self._retired = True
        return None

    async def near(
        self, query: str, who: Payer, sees: Callable[[str], bool], place: str | None
    ) -> tuple[Near | None, bool]:
        """Return what is near the query, or None if that can't be told now; and whether all passages were covered."""
        if self._is_late():
            return None, False
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = self._start(self._catch_up())
        catching_up, asking = self._catching_up, self._start(self._embed([query], who, self._recent))
        found, caught_up = await asyncio.gather(self._wait(asking), self._wait(catching_up))
        (vector,), whole = found or [None], bool(caught_up)
        if vector is None:
            return None, whole
        if self._index is None or len(self._index[1].centre) != len(vector):
            return Near(0, [], lambda _: []), whole and self._index is None
        from nightdesk.shared.model import nearest

        number, index = self._index
        shortlist = await asyncio.to_thread(index.shortlist, vector, sees, place)
        return Near(number, shortlist, lambda found: nearest.closeness([vector], found, index.centre)[0]), whole

    async def closest(self, texts: Sequence[str], memories: Sequence[str], who: Payer) -> list[list[int]] | None:
        """Return for each text the places of the memories that are related to it, best first; or None if it can't."""

        async def rank() -> list[list[int]]:
            async with self._reading_memories:  # or each caller would pay for them again
                known = await self._embed(memories, who, self._memories)
            return await asyncio.to_thread(_closest, await self._embed(texts, who, self._recent), known)

        return None if self._is_late() else await self._wait(self._start(rank()))

    def _is_late(self) -> bool:
        """Return whether the model owes an answer that somebody gave up on. It is then asked for no other."""
        return bool(self._late - {self._catching_up})

    async def _wait(self, task: asyncio.Task[T | None]) -> T | None:
        """Return the task's result, or None if it is late. Nobody waits for a task that has been late once."""
        if task not in self._late and not (await asyncio.wait([task], timeout=WAIT_SECONDS))[0]:
            self._late.add(task)
            task.add_done_callback(self._late.discard)
        return task.result() if task.done() else None

    def _start(self, work: Coroutine[None, None, T]) -> asyncio.Task[T | None]:
        """Start work that goes on when nobody waits for it any more. If it fails, its result is None."""

        async def run() -> T | None:
            with surviving("Searching by meaning"), suppress(UnavailableError):
                return await work
            return None

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _embed(
        self, texts: Sequence[str], who: Payer, cache: calls.Cache, *, backlog: bool = False
    ) -> list[bytes | None]:
        """Embed the texts. If the server has put a model of another size behind the name, start afresh."""
        found = await self._model.embed(texts, who, cache, backlog=backlog)
        for vector in {len(vector): vector for vector in found if vector}.values():
            if len(vector) != self._size:
                changed, self._size = bool(self._size), len(vector)
                if not await self._store.write(_fits, self._model.name, vector) or changed:
                    self._recent.clear()
                    self._memories.clear()
                    self._retired = False
                    raise UnavailableError
        return found

    async def _embedder(self) -> Embedder:
        name = self._model.name
        return await self._store.read(vectors.find, name) or await self._store.write(vectors.register, name)

    async def _embed_batch(self, number: int, *, backlog: bool) -> bool:
        """Embed the next batch, and return whether there was one."""
        async with self._embedding:
            if not (batch := await self._store.read(vectors.next_batch, number, backlog=backlog)):
                return False
            if self._model.paused:
                raise UnavailableError
            if not await self._store.write(vectors.claim, batch):
                await asyncio.sleep(_BUSY_SECONDS)
                return True
            texts, who = [one.text for one in batch.wanted], payer(spaces.TEAM, unasked=True)
            try:
                found = await self._embed(texts, who, self._recent, backlog=not batch.fresh)
            except (UnavailableError, asyncio.CancelledError):
                await self._store.write(vectors.release, number)
                raise
            await self._store.write(vectors.add, batch, found)
            return True

    async def _catch_up(self) -> bool:
        """Embed new passages and bring the index up to date. Return whether every passage is in it."""
        number = (await self._embedder()).id
        await self._load(number)
        with suppress(UnavailableError):
            while await self._store.read(_is_behind, number, backlog=False):
                await self._embed_batch(number, backlog=False)
                await self._load(number)
        whole = not await self._store.read(_is_behind, number, backlog=True)
        await self._load(number)
        return whole

    async def _load(self, number: int) -> None:
        """Add the vectors that the index lacks. One that was begun with few is begun again, for a better centre."""
        if self._index and self._index[0] != number:
            self._index = None
        while await self._store.read(self._load_some, number):
            pass

    def _load_some(self, tx: Tx, number: int) -> bool:
        from nightdesk.shared.model import nearest

        index = self._index and self._index[1]
        after = index.last if index else vectors.before_the_newest(tx, nearest.MOST)
        if not (rows := vectors.since(tx, number, after, _LOADED_AT_ONCE)):
            return False
        if index and index.sample >= _SAMPLE:
            index.add(rows)
            return len(rows) == _LOADED_AT_ONCE
        self._index = number, nearest.Index(vectors.since(tx, number, 0, _LOADED_AT_ONCE) if index else rows)
        return True


def _is_behind(tx: Tx, number: int, *, backlog: bool) -> bool:
    if (embedder := tx.get(Embedder, number)) is None:
        raise UnavailableError  # a router with another model has retired it
    return vectors.is_behind(tx, embedder, backlog=backlog)


def _fits(tx: Tx, name: str, vector: bytes) -> bool:
    return vectors.fits(vectors.register(tx, name), vector)


def _closest(texts: Sequence[bytes | None], memories: Sequence[bytes | None]) -> list[list[int]]:
    from nightdesk.shared.model import nearest

    known = {place: vector for place, vector in enumerate(memories) if vector}
    if not (known and (asked := [vector for vector in texts if vector])):
        return [[] for _ in texts]
    rows = iter(nearest.closeness(asked, list(known.values()), nearest.centre_of(list(known.values()))))
    ranked = (sorted(zip(next(rows), known, strict=True), reverse=True) if vector else [] for vector in texts)
    return [[place for closeness, place in each[:_CLOSEST] if closeness >= RELATED] for each in ranked]
