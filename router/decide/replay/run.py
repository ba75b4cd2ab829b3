"""One replay: rules for every trigger, then the sift and the latest batches, if the model or its prompt changes."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence

from sqlalchemy import select

from nightdesk.router.decide import batch as batches
from nightdesk.router.decide import loop
from nightdesk.router.decide.replay import acts, recorded, under_rules
from nightdesk.router.decide.replay.report import Difference, Progress, Report, Trial
from nightdesk.router.decide.sift import call as sift_call
from nightdesk.router.intake.filtering import rule_files
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Halt, Trigger
from nightdesk.shared.domain.calls import metered
from nightdesk.shared.domain.team import persona
from nightdesk.shared.domain.team.persona import Changes
from nightdesk.shared.domain.work.budgets import Payer, Refusal
from nightdesk.shared.model.context import NO_HISTORY, ChatMessage, History
from nightdesk.shared.model.models import Models, Prompt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Call, Reply
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Model, Settings
from nightdesk.shared.settings.rules import Rule

_PAGE = 250


def bears_on_router(path: str) -> bool:
    return rule_files.is_rules(path) or path in persona.FILES["router"]


def check(changes: Changes) -> None:
    for path, text in changes.items():
        if rule_files.is_rules(path) and (doubts := rule_files.parse(path, text or "").faults):
            raise UserError("; ".join(doubts))
        if fault := persona.fault(path, text or ""):
            raise UserError(fault)


class _StoppedError(Exception):
    """No more calls can be made."""


class Replay:
    def __init__(self, store: Store, settings: Settings, trial: Trial, payer: int | None = None) -> None:
        """`store` shows what the caller may see. `payer` is the session whose budget it counts against too."""
        check(trial.files)
        self._store, self._settings, self._trial, self._payer = store, settings, trial, payer
        self._prompts = {path: text for path, text in trial.files.items() if path in persona.FILES["router"]}
        self._chain = _chain(settings, trial.model) if trial.calls and (trial.model or self._prompts) else []
        self._heard: dict[str, str] = {}  # the space of each trigger that the changed rules let through
        self._dropped: set[str] = set()
        self._passed: dict[str, str] = {}  # the changed sift's reasons
        self.report = Report()

    async def run(self) -> AsyncIterator[Progress]:
        """Run the replay, yielding its progress and filling in `report`."""
        async for progress in self._rules():
            yield progress
        if self._chain:
            async for progress in self._model():
                yield progress
        self.report.differences.sort(key=lambda difference: difference.rank)

    async def _rules(self) -> AsyncIterator[Progress]:
        trial = self._trial
        present, changed = await self._store.read(lambda tx: [rule_files.current(tx, c) for c in ({}, trial.files)])
        numbers = await self._store.read(_latest, trial)
        for start in range(0, len(numbers), _PAGE):
            page = await self._store.read(_load, numbers[start : start + _PAGE])
            await asyncio.to_thread(under_rules.check_speed, [rule for rule in changed if rule not in present], page)
            await asyncio.to_thread(self._rule_on, page, changed, present)
            self.report.triggers += len(page)
            yield Progress(stage="triggers", done=self.report.triggers, total=len(numbers))

    def _rule_on(self, page: list[Trigger], changed: list[Rule], present: list[Rule]) -> None:
        for trigger in page:
            after, now = (
                under_rules.dropped_by(trigger, self._settings.rules, from_files) for from_files in (changed, present)
            )
            if difference := under_rules.difference(trigger, after, now):
                self.report.differences.append(difference)
            if after:
                self._dropped.add(trigger.ref)
            elif self._trial.model or not spaces.is_public(trigger.space):  # no prompt file reaches a public space
                self._heard[trigger.ref] = trigger.space

    async def _model(self) -> AsyncIterator[Progress]:
        models = await Models.load({"router": self._chain})
        try:
            async for progress in self._sift(models):
                yield progress
            async for progress in self._router(models):
                yield progress
        except _StoppedError as error:
            self.report.stopped = str(error)

    async def _sift(self, models: Models) -> AsyncIterator[Progress]:
        """Sift the latest talk again. What only now gets through was in no call, and is decided with no history."""
        builder, left = sift_call.prompt_builder(models, self._settings), self._trial.calls
        talk = await self._store.read(recorded.sifted, self._heard, left * sift_call.MOST_MESSAGES)
        for space, numbers in talk.items():
            own = self._store.seen_by(Audience.of_prompts(space))
            prompt, estimator = await own.read(builder.read, self._prompts_in(space))
            for part, triggers in (await own.read(_parts, numbers, estimator.room, self._settings.name))[:left]:
                yield Progress(stage="sift calls", done=self._trial.calls - left, total=self._trial.calls)
                left -= 1
                passed = sift_call.verdicts(part, await self._ask(models, space, prompt, part.request)).passed
                self._passed |= {trigger.ref: passed[trigger.id] for trigger in triggers if trigger.id in passed}
                self.report.asked += sum(trigger.sifted == "passed" for trigger in triggers)
                if through := [t for t in triggers if t.sifted == "passed" and t.id not in passed]:
                    router, _ = await own.read(
                        loop.prompt_builder(models, self._settings).read, self._prompts_in(space)
                    )
                    events = await own.read(batches.alone, [trigger.id for trigger in through], self._settings)
                    reply = await self._ask(models, space, router, events)
                    for trigger in through:
                        self._compare(trigger, acts.IGNORE, *acts.decision(trigger, reply.calls))

    async def _router(self, models: Models) -> AsyncIterator[Progress]:
        calls = await self._store.read(recorded.latest, self._heard, set(self._heard.values()), self._trial.calls)
        for done, (space, number) in enumerate(calls):
            yield Progress(stage="model calls", done=done, total=len(calls))
            own = self._store.seen_by(Audience.of_prompts(space))
            request = await own.read(recorded.request, number, self._dropped)
            if not (triggers := [each for each in request.triggers if self._heard.pop(each.ref, None)]):
                continue  # a look-up, or a correction
            answered: Sequence[Call] = ()
            if any(trigger.ref not in self._passed for trigger in triggers):
                prompt, _ = await own.read(loop.prompt_builder(models, self._settings).read, self._prompts_in(space))
                events = recorded.without(request.events, self._passed)
                answered = (await self._ask(models, space, prompt, events, request.history)).calls
            for trigger in triggers:
                reason = self._passed.get(trigger.ref)
                after = (acts.IGNORE, reason) if reason else acts.decision(trigger, answered)
                self._compare(trigger, acts.decision(trigger, request.calls)[0], *after)
            self.report.asked += len(triggers)
        yield Progress(stage="model calls", done=len(calls), total=len(calls))

    def _prompts_in(self, space: str) -> Changes:
        return {} if spaces.is_public(space) else self._prompts

    async def _ask(
        self,
        models: Models,
        space: str,
        prompt: Prompt,
        request: str | list[ChatMessage],
        history: History = NO_HISTORY,
    ) -> Reply:
        own, report = self._store.seen_by(Audience.of_prompts(space)), self.report
        payer = Payer("replay", "replay", space, session_id=self._payer, unasked=True)
        reply = await metered.ask(own, models, self._settings.budget, payer, prompt, request, history)
        if not isinstance(reply, Reply):
            raise _StoppedError(_why_stopped(reply))
        report.calls, report.usd = report.calls + 1, report.usd + reply.cost_usd
        report.tokens += reply.usage["input_tokens"] + reply.usage["output_tokens"]
        return reply

    def _compare(self, trigger: Trigger, before: str, after: str, words: str | None) -> None:
        if before != after:
            self.report.differences.append(Difference.of(trigger, before, after, words=words))


def _parts(tx: Tx, numbers: list[int], room: int, name: str) -> list[tuple[sift_call.Part, list[Trigger]]]:
    talk = {trigger.id: trigger for trigger in _load(tx, numbers)}
    parts = sift_call.parts(tx, list(talk.values()), room, name) if talk else ()
    return [(part, [talk[number] for number in part.triggers]) for part in parts]


def _why_stopped(outcome: ModelError | Refusal | Halt) -> str:
    if isinstance(outcome, Refusal):
        return f"its share of the {outcome.cap.replace('_', ' ')} budget is spent"
    return "all work is halted" if isinstance(outcome, Halt) else f"the model failed: {headline(str(outcome), 300)}"


def _chain(settings: Settings, name: str | None) -> list[Model]:
    """Return the models to ask: the one that is named, or else the Router's and its fallbacks."""
    own = [] if name else roles.choose(settings.models, os.environ).get("router")
    return own or [roles.on_trial(settings.models, os.environ, "router", name)]


def _latest(tx: Tx, trial: Trial) -> list[int]:
    query = select(Trigger.id).where(*([Trigger.space == trial.space] if trial.space else []))
    return list(tx.scalars(query.order_by(Trigger.id.desc()).limit(trial.last)))


def _load(tx: Tx, numbers: list[int]) -> list[Trigger]:
    return list(tx.scalars(select(Trigger).where(Trigger.id.in_(numbers))))
