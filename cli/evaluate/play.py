"""Plays scenes through the Router's or the judge's real loop, and keeps the results as they come."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

from nightdesk.cli.evaluate import marking
from nightdesk.cli.evaluate.arrivals import CHAT, NOW, SETTINGS
from nightdesk.cli.evaluate.chat import Chat
from nightdesk.cli.evaluate.players import BASELINES, NoAnswerError, Player, too_slow
from nightdesk.cli.evaluate.scene import Scene
from nightdesk.cli.evaluate.scratch import Scratch
from nightdesk.cli.evaluate.stage import Stage
from nightdesk.router.decide.loop import RouterLoop
from nightdesk.router.decide.sift import call as sift_call
from nightdesk.router.outbox.address_book import AddressBook
from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Signal
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Trigger
from nightdesk.shared.model.context import NO_HISTORY, ChatMessage
from nightdesk.shared.model.provider import Bill, Provider
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import Turn
from nightdesk.watchdog.judge.loop import JudgeLoop

_MOST_TIME_OUTS = 3  # scenes. So many say that the time-out is too short, and not that the model is poor


@dataclass(frozen=True)
class Result:
    scene: Scene
    faults: list[str]
    saw: list[ChatMessage]
    did: list[str]
    wanted: list[str]
    calls: int
    bill: Bill
    sift_calls: int  # the sift's share of those
    sift_bill: Bill
    baselines: dict[str, bool] = field(default_factory=dict)  # whether each passes this scene

    @property
    def passed(self) -> bool:
        return not self.faults


async def play_all(
    scenes: Sequence[Scene], role: str, provider: Provider, at_once: int, keep: Callable[[Result], None]
) -> None:
    """Play the scenes. An error that is not one scene's own cancels the rest, and is raised."""
    room, late = asyncio.Semaphore(at_once), list[Scene]()

    async def play(scene: Scene) -> None:
        async with room:
            with closing((stage := Stage(scene)).store):
                blind = {name: Player(provider, role, policy) for name, policy in BASELINES[role].items()}
                baselines = {name: (await _play(stage, role, each)).passed for name, each in blind.items()}
                passed = await _sift_earlier(stage, player := Player(provider, role))
                with closing((heard := Stage(scene, passed)).store) if passed else nullcontext():
                    result = await _play(heard if passed else stage, role, player)
                if player.timed_out:
                    late.append(scene)
                    if len(late) >= _MOST_TIME_OUTS:
                        raise too_slow(
                            f"{provider.name} gave no answer in {provider.timeout:g} s to {len(late)} scenes"
                        )
                result.baselines.update(baselines)
                keep(result)

    try:
        async with asyncio.TaskGroup() as group:
            for scene in scenes:
                group.create_task(play(scene))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def _sift_earlier(stage: Stage, player: Player) -> dict[int, str]:
    """Return the earlier talk that the model passes over. The Router may miss it when the new lines come."""
    if not stage.overheard:
        return {}
    prompt, estimator = stage.store.run(sift_call.prompt_builder(player, SETTINGS).read)

    def parts(tx: Tx) -> list[sift_call.Part]:
        talk = tx.rows(Trigger, id=stage.overheard)
        by_space = [[each for each in talk if each.space == space] for space in sorted({each.space for each in talk})]
        return [part for own in by_space for part in sift_call.parts(tx, own, estimator.room, SETTINGS.name)]

    passed: dict[int, str] = {}
    for part in stage.store.run(parts):
        passed |= sift_call.verdicts(part, await player.ask(prompt, part.request, NO_HISTORY)).passed
    return passed


async def _play(stage: Stage, role: str, player: Player) -> Result:
    routing = role == "router"
    with closing(Scratch(NOW, stage.store)) as store:
        places = AddressBook(store, {CHAT: Chat(stage.scene)}, SETTINGS)
        loop = RouterLoop(player, SETTINGS, places.find) if routing else JudgeLoop(player, SETTINGS)
        owner = store.run(_claim, owners.ROUTER if routing else owners.WATCHDOG, stage.space or spaces.TEAM)
        since, failure = store.run(marking.Marks.now), []
        try:
            await loop.run(Turn(store, owners.Lease(owner.id, owner.generation), Signal(), lambda _: False, _nothing))
        except NoAnswerError as error:
            failure = [f"the call failed: {error}"]
        replies = store.run(marking.replies, owner.id, since)
        made = [each for _, calls in replies for each in calls]
        sifted = store.run(marking.sifted_out)
        if routing:
            faults = store.run(marking.router_faults, stage, made, since)
        else:
            faults = marking.judge_faults(stage.scene, made)
    did = sifted + [line for text, calls in replies for line in _describe(text, calls)]
    faults = failure or list(dict.fromkeys(faults))
    spent = player.calls, player.bill, player.sift_calls, player.sift_bill
    return Result(stage.scene, faults, player.seen, did, marking.wanted(stage), *spent)


def _claim(tx: Tx, kind: owners.OwnerKind[str], space: str) -> Owner:
    owners.wake(tx, owner := kind.of(tx, space))
    owners.claim(tx, owner.id, "eval", 1)
    return owner


def _nothing(tx: Tx) -> None:
    """Keep a lease alive, which needs nothing while the clock stands still."""


def _describe(text: str, calls: Sequence[marking.Made]) -> list[str]:
    lines = [f"{made.call.name}({made.call.arguments}) -> {made.result}" for made in calls]
    return [f"wrote, to nobody: {text}", *lines] if text else lines or ["called no tool"]
