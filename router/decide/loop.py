"""A space's Router turn: decide all that is pending, a batch to a model call.

There is one call at a time, unless one is slow while the model answers others. A slow call about several triggers is
given up, and they are tried apart. A slow call about one goes on beside the next.

Overheard talk is sifted first, by calls that run beside all others. So does a call about nothing but such talk.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.resources import files
from typing import Any, Concatenate

from sqlalchemy.exc import DBAPIError

from nightdesk.router.decide import related, state
from nightdesk.router.decide.batch import TALK_SHARE, Batch, has_talk, is_awaited
from nightdesk.router.decide.sift import call as sift_call
from nightdesk.router.decide.sift import state as sift
from nightdesk.router.decide.sift.call import Part
from nightdesk.router.decide.tools.catalog import TOOLS, find_places, look_up
from nightdesk.router.search.meaning.finder import Finder
from nightdesk.shared.base.broker import Lane, Queue
from nightdesk.shared.db.database import P, Tx
from nightdesk.shared.db.schema import Owner
from nightdesk.shared.domain.calls.summarizer import Summarizer
from nightdesk.shared.domain.team.persona import PromptBuilder
from nightdesk.shared.domain.team.places import FindPlace
from nightdesk.shared.model.context import NO_HISTORY
from nightdesk.shared.model.models import Answer, Models, Prompt, Question
from nightdesk.shared.model.provider import Bill, ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.tracing import spans
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import GAVE_UP, Turn

CONTEXT_TOKENS = 40_000
SLOTS = 20
SLOW = 1 / 20  # of the model's time-out: 15 s by default
_ORDER_SECONDS = 60  # how long a slow call keeps later triggers of its thread waiting
_SHORTEST_SLOW_SECONDS = 5
_MOST_SLOW_CALLS = 8
_SIFT_SHARE = 1 / 5  # of the model's time-out, after which the Router gets the talk
_LOOK_SECONDS = 1
_LAST_SECONDS = 3  # for the other calls to end, once one fails the turn. One that is cut off stays charged for
_PEEK_SECONDS = 0.05  # each overheard message wakes the turn, so in a flood it looks for a request only this often


@dataclass(eq=False)
class _Call:
    batch: Batch
    bill: Bill = field(default_factory=Bill)


def prompt(settings: Settings) -> Prompt:
    system = files(__package__).joinpath("prompt.md").read_text("utf-8")
    return Prompt("router", system, TOOLS.offered(settings), CONTEXT_TOKENS)


def prompt_builder(models: Models, settings: Settings) -> PromptBuilder:
    return PromptBuilder(models, prompt(settings), settings.name)


class RouterLoop:
    queue: Queue = "router"

    def __init__(self, models: Models, settings: Settings, find_place: FindPlace, finder: Finder | None = None) -> None:
        self._models, self._settings, self._find_place, self._finder = models, settings, find_place, finder
        self._prompt_builder = prompt_builder(models, settings)
        self._sift_builder = sift_call.prompt_builder(models, settings)
        self._summarizer = Summarizer(models, settings.budget, settings.models.summary_seconds)

    async def run(self, turn: Turn) -> None:
        calls: dict[asyncio.Task[Answer | ModelError], _Call] = {}
        sifts: dict[asyncio.Task[Reply | ModelError], Part] = {}
        space, crowded = turn.lease.owner.removeprefix(owners.ROUTER.name("")), False
        try:
            while True:
                if not crowded and await _peek(turn, sift.is_due, space, self._settings, list(sifts.values())):
                    prompt, parts = await turn.write(self._next_talk, list(sifts.values()))
                    sifts |= {asyncio.create_task(self._sift(prompt, part, space)): part for part in parts}
                while await _may_call(turn, space, calls.values(), crowded=crowded):
                    under_way = [call.batch for call in calls.values()]
                    close = await related.to_pending(turn.store, self._finder, space, under_way)
                    prompt, batch, parked = await turn.write(self._next, under_way, close, bool(sifts))
                    if parked:
                        return
                    if not batch:
                        break
                    call = _Call(batch)
                    calls[asyncio.create_task(self._watched(turn, prompt, call))] = call
                await _wait(turn, space, [*calls, *sifts], calls.values(), crowded=crowded)
                if any(task.done() and state.ends_turn(call.batch, task.result()) for task, call in calls.items()):
                    await asyncio.wait([*calls, *sifts], timeout=_LAST_SECONDS)
                if sifted := [(sifts.pop(task), task.result()) for task in list(sifts) if task.done()]:
                    await turn.write(sift.commit, sifted)
                ended = [(calls.pop(task).batch, task.result()) for task in list(calls) if task.done()]
                if not await self._conclude_all(turn, ended):
                    return
                if (crowded := turn.crowded(Lane.ASKED)) and not (calls or sifts):
                    await turn.write(lambda tx, owner: owners.park(tx, owner, tx.now))
                    return
        finally:
            for unfinished in (*calls, *sifts):
                unfinished.cancel()

    def give_up(self, tx: Tx, owner: Owner) -> None:
        state.abandon(tx, owner, GAVE_UP)

    def _next(
        self, tx: Tx, owner: Owner, slow: list[Batch], close: related.Related, sifting: bool
    ) -> tuple[Prompt, Batch | None, bool]:
        related.note(tx, close)
        prompt, estimator = self._prompt_builder.read(tx)
        batch = state.next_batch(tx, owner, self._settings, estimator, slow, sifting=sifting)
        return prompt, batch, owner.lease_until is None

    def _next_talk(self, tx: Tx, owner: Owner, under_way: list[Part]) -> tuple[Prompt, list[Part]]:
        prompt, estimator = self._sift_builder.read(tx)
        return prompt, sift.take(tx, owner, self._settings, estimator, under_way)

    async def _sift(self, prompt: Prompt, part: Part, space: str) -> Reply | ModelError:
        spans.scope.set(spans.Scope(part.traces, space))
        seconds = max(self._models.first(prompt).timeout * _SIFT_SHARE, _SHORTEST_SLOW_SECONDS)
        try:
            async with asyncio.timeout(seconds):
                return await self._models.ask(prompt, part.request, NO_HISTORY)
        except TimeoutError:
            return ModelError("unavailable", f"it gave no answer in {seconds:g} s", timed_out=True, abandoned=True)

    async def _conclude_all(self, turn: Turn, ended: list[tuple[Batch, Answer | ModelError]]) -> bool:
        """A failure that ends the turn goes last, and only once, so that no answer is lost and no reservation kept."""
        fatal = [each for each in ended if state.ends_turn(*each)]
        for batch, outcome in fatal[1:]:
            assert isinstance(outcome, ModelError)
            await turn.write(state.settle, batch, outcome)
        for batch, outcome in [*(each for each in ended if not state.ends_turn(*each)), *fatal[:1]]:
            if not await self._conclude(turn, batch, outcome):
                return False
        return True

    async def _conclude(self, turn: Turn, batch: Batch, outcome: Answer | ModelError) -> bool:
        """Commit the call's answer or failure, and return whether the turn goes on."""
        if isinstance(outcome, ModelError):
            return await turn.write(state.model_failed, batch, outcome, self._settings)
        found = await look_up(turn.store, batch.space, outcome.reply.calls, self._finder)
        if close := await related.to_dispatches(turn.store, self._finder, batch, outcome.reply.calls):
            await turn.write(lambda tx, _: related.note(tx, close))
        places = await find_places(turn.store, batch.triggers, outcome.reply.calls, self._find_place)
        planned = turn.planned(state.plan_for_commit(batch, outcome))
        await planned.write(state.commit, batch, outcome, self._settings, found, places)
        return True

    async def _watched(self, turn: Turn, prompt: Prompt, call: _Call) -> Answer | ModelError:
        asking, stuck = (
            asyncio.create_task(self._ask(turn, prompt, call.batch, call.bill)),
            asyncio.create_task(self._until_stuck(turn, prompt, call)),
        )
        try:
            await asyncio.wait([asking, stuck], return_when=asyncio.FIRST_COMPLETED)
            return (asking if asking.done() else stuck).result()
        finally:
            asking.cancel()
            stuck.cancel()

    async def _ask(self, turn: Turn, prompt: Prompt, batch: Batch, bill: Bill) -> Answer | ModelError:
        """Call the model. If it refuses a lone trigger, ask once more without the history, which may be the cause."""
        spans.scope.set(spans.Scope(batch.traces, batch.space))
        summaries = partial(self._summarizer.lines, turn)
        share = TALK_SHARE if batch.lane == "talk" else 1
        question = Question(prompt, batch.history, batch.events, summaries, probe=batch.probe, share=share)
        try:
            return await self._models.answer(question, bill)
        except ModelError as error:
            if error.failure != "declined" or len(batch.triggers) > 1:
                return error
        try:
            return await self._models.answer(replace(question, events=batch.bare, afresh=True), bill)
        except ModelError as error:
            return error

    async def _until_stuck(self, turn: Turn, prompt: Prompt, call: _Call) -> ModelError:
        """Return an error once a call about several triggers is slow while the model answers others promptly.

        A slow call about one trigger is only marked as slow. A model that is slow for every request is waited for.
        """
        provider = self._models.first(prompt)
        patience = max(provider.timeout * SLOW, _SHORTEST_SLOW_SECONDS)
        while True:
            await asyncio.sleep(_SHORTEST_SLOW_SECONDS if call.batch.suspect else patience)
            asked = time.monotonic()
            try:
                await provider.probe(prompt.system, prompt.tools, call.bill)
            except ModelError as error:
                if error.timed_out:
                    await turn.write(state.pause_for_provider, error)
                continue
            if time.monotonic() - asked <= patience:
                break
        if len(call.batch.triggers) == 1:
            call.batch = replace(call.batch, lane="slow")
            await asyncio.sleep(_ORDER_SECONDS)
            call.batch = replace(call.batch, threads=())
            await asyncio.Event().wait()
        detail = f"{provider.name} is slow to answer this batch, though it answers other requests"
        return ModelError("unavailable", detail, timed_out=True, isolated=True, abandoned=True)


def _has_room(calls: Collection[_Call], *, crowded: bool) -> bool:
    """Return whether a request's call may begin. A turn that is to give up its slot lets its calls run out."""
    beside = ("slow",) if crowded else ("slow", "talk")
    return len(calls) < _MOST_SLOW_CALLS and all(call.batch.lane in beside for call in calls)


async def _may_call(turn: Turn, space: str, calls: Collection[_Call], *, crowded: bool) -> bool:
    if _has_room(calls, crowded=crowded):
        return True
    is_full = crowded or len(calls) >= _MOST_SLOW_CALLS or any(call.batch.lane == "talk" for call in calls)
    return not is_full and await _peek(turn, has_talk, space)


async def _wait(
    turn: Turn, space: str, tasks: list[asyncio.Task[Any]], calls: Collection[_Call], *, crowded: bool
) -> None:
    """Return when a task is done, when someone waits for a call that could begin, or when it is time to look anyway."""
    deadline, under_way = time.monotonic() + _LOOK_SECONDS, [call.batch for call in calls]
    listens = _has_room(calls, crowded=crowded)
    while time.monotonic() < deadline:
        seconds = _PEEK_SECONDS if listens else _LOOK_SECONDS
        if (await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))[0]:
            return
        if listens and turn.wakeup.is_set():
            turn.wakeup.clear()
            if await _peek(turn, is_awaited, space, under_way):
                return


async def _peek(turn: Turn, ask: Callable[Concatenate[Tx, P], bool], *args: P.args, **kwargs: P.kwargs) -> bool:
    """Ask the store without taking the write lock. If it is down, the calls under way go on, and a write waits."""
    try:
        return await turn.store.read(ask, *args, **kwargs)
    except DBAPIError:
        return False
