"""Asks a role's model, then its fallbacks, with a context that fits each.

Nothing here waits and tries again. A failed call parks its owner in SQL (see `model_retries`), which frees the slot and
outlasts a restart.
"""

import asyncio
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nightdesk.shared.base import metrics
from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.base.text import tokens
from nightdesk.shared.model import context, outcomes, replies
from nightdesk.shared.model.images import UnreadableError
from nightdesk.shared.model.provider import Bill, ModelError, Provider, reply_tokens
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings.roles import Chains, Role, choice_key
from nightdesk.shared.tracing import model_calls, spans

log = logging.getLogger(__name__)

RESERVED_REPLY_TOKENS = 4000
_SMALLEST_BUDGET = 500
_SHRINKS = 4
_ABOUT_IMAGES = re.compile(r"\b(image|vision|multi-?modal)", re.IGNORECASE)

Summaries = Callable[[int, int], Awaitable[str]]  # of the steps before an id, in so many tokens
ImageUrls = Callable[[str], Awaitable[str]]  # by file


@dataclass(frozen=True)
class Prompt:
    """The fixed start of a role's requests."""

    role: Role
    system: str
    tools: list[dict[str, Any]]
    most_tokens: int  # caps a large window, since every call pays for all of its context
    choice: str | None = None  # one of models.choices, in place of the role's own model

    @property
    def chain(self) -> str:
        return choice_key(self.choice) if self.choice else self.role

    @cached_property
    def preamble(self) -> str:
        return self.system + json.dumps(self.tools)


@dataclass(frozen=True)
class Estimate:
    tokens: int
    usd: float | None  # None when the model's price is unknown


@dataclass(frozen=True)
class CostEstimator:
    """How large a role's requests may be, and what they will cost."""

    room: int  # the tokens that its first model has for history and events
    fixed: int = 0
    input_usd: float = 0  # a token; 0 when unknown
    output_usd: float = 0
    choices: Mapping[str, "CostEstimator"] = field(default_factory=dict)

    def of(self, choice: str | None) -> "CostEstimator":
        return self.choices.get(choice or "", self)

    def estimate(self, history: context.History, events: str) -> Estimate:
        """Return what a call could cost if nothing were cached and the reply were a long one."""
        sent = self.fixed + min(self.room, sum(map(context.weight, history.steps)) + context.weight_of(events))
        usd = sent * self.input_usd + RESERVED_REPLY_TOKENS * self.output_usd
        return Estimate(sent + RESERVED_REPLY_TOKENS, usd or None)


@dataclass(frozen=True)
class Answer:
    reply: Reply
    rebuilt: context.Window | None
    afresh: bool = False


@dataclass(frozen=True)
class Question:
    """What a model is asked, before it has been fitted to a window."""

    prompt: Prompt
    history: context.History
    events: str
    summaries: Summaries | None = None
    images: ImageUrls | None = None
    stream: bool = False  # the last try timed out, so the reply may just be slow
    probe: bool = True  # if the call fails, find out whether the model answers other requests
    share: float = 1  # of the context that it may fill before that is rebuilt
    afresh: bool = False  # show no history, since the model refuses something in it
    messages: list[context.ChatMessage] | None = None  # to send as they are, in place of the history and events


class Models:
    def __init__(self, providers: dict[str, list[Provider]]) -> None:
        self._providers = providers

    @classmethod
    async def load(cls, chains: Chains) -> "Models":
        litellm = await asyncio.to_thread(load_litellm)
        return cls({role: [Provider(litellm, model) for model in chain] for role, chain in chains.items()})

    def names(self) -> dict[str, list[str]]:
        """Return each role's model, and then its fallbacks."""
        return {role: [provider.name for provider in chain] for role, chain in self._providers.items()}

    def first(self, prompt: Prompt) -> Provider:
        return self._providers[prompt.chain][0]

    def estimator(self, prompt: Prompt) -> CostEstimator:
        dearest = max(provider.prices for provider in self._providers[prompt.chain])
        return CostEstimator(_budget(self.first(prompt), prompt), tokens(prompt.preamble), dearest[0], dearest[1])

    async def ask(
        self, prompt: Prompt, request: str | list[context.ChatMessage], history: context.History
    ) -> Reply | ModelError:
        """Ask once, for a caller that does not try again. `request` is event lines, or messages to send as they are."""
        events, messages = (request, None) if isinstance(request, str) else ("", request)
        question = Question(prompt, history, events, messages=messages)
        try:
            return (await self._first(question, Bill(), may_probe=False)).reply
        except ModelError as error:
            return error

    async def answer(self, question: Question, bill: Bill | None = None) -> Answer:
        """Ask the model, for a caller that tries again. An error says whether the provider fails only this request.

        What is on `bill` already is counted with this call's usage.
        """
        return await self._first(question, bill or Bill(), may_probe=True)

    async def _first(self, question: Question, bill: Bill, *, may_probe: bool) -> Answer:
        """Return the first answer that a model of the chain gives, or raise the error that matters most."""
        prompt = question.prompt
        errors, before = dict[Provider, ModelError](), Bill(bill.usage.copy(), bill.cost_usd)
        try:
            for provider in self._providers[prompt.chain]:
                try:
                    answer = await _ask(question, provider, bill)
                    return replace(answer, reply=replace(answer.reply, usage=dict(bill.usage), cost_usd=bill.cost_usd))
                except ModelError as error:
                    errors[provider] = error
            provider, chosen = _decisive(errors)
            if may_probe and chosen.failure == "unavailable" and not (chosen.busy and chosen.retry_after):
                chosen.isolated = await _answers(provider, prompt, bill) if question.probe or chosen.timed_out else None
            chosen.usage, chosen.cost_usd = dict(bill.usage), bill.cost_usd
            raise chosen
        finally:
            metrics.COST.labels(prompt.role).inc(bill.cost_usd - before.cost_usd)
            for kind in ("input", "cached", "output"):
                metrics.TOKENS.labels(prompt.role, kind).inc((bill.usage - before.usage)[f"{kind}_tokens"])


async def _answers(provider: Provider, prompt: Prompt, bill: Bill) -> bool:
    """Return whether the provider answers a harmless request now."""
    try:
        await provider.probe(prompt.system, prompt.tools, bill)
    except ModelError:
        return False
    return True


def _decisive(errors: dict[Provider, ModelError]) -> tuple[Provider, ModelError]:
    """Pick the error to raise. The request is at fault only if the first model says so, or any declines to answer."""
    first = next(iter(errors.items()))
    if first[1].failure in ("too_long", "rejected", "declined"):
        return first
    order = ("declined", "unavailable", "refused", "too_long", "rejected")
    return min(errors.items(), key=lambda failed: order.index(failed[1].failure))


async def _ask(question: Question, provider: Provider, bill: Bill) -> Answer:
    """Ask one provider. A request that is too long is halved and sent again, as our count of tokens is an estimate.

    A request whose images or reasoning are refused is rebuilt without them, so that later ones go without them too.
    """
    if question.messages is not None:
        return await _complete(question, context.Projection(question.messages, 0, None), provider, bill)
    prompt, history, events = question.prompt, question.history, question.events
    reader = context.Reader(
        provider.name, prompt.preamble, context.ImageSupport(provider.sees) if question.images else None
    )
    if question.afresh:
        return replace(await _complete(question, context.afresh(history, events, reader), provider, bill), afresh=True)

    async def fitted(budget: int) -> context.Projection:
        projection = context.project(history, events, reader, budget)
        if not (question.summaries and projection.rebuilt and projection.rebuilt.omits):
            return projection
        lines = await question.summaries(projection.rebuilt.start, context.summary_room(projection, budget))
        return context.rebuilt(history, events, reader, replace(projection.rebuilt, summaries=lines))

    projection = await fitted(int(_budget(provider, prompt) * question.share))
    for _ in range(_SHRINKS):
        try:
            return await _complete(question, projection, provider, bill)
        except ModelError as error:
            if error.failure == "rejected" and any(map(context.has_reasoning, projection.messages)):
                projection = context.without_reasoning(history, events, reader)
                continue
            if projection.images and _blames_images(error):
                log.warning("Asking again without images: %s", error)
                reader = replace(reader, image_support=context.ImageSupport(provider.sees, most=0))
                projection = await fitted(_budget(provider, prompt))
                continue
            if error.failure not in ("too_long", "rejected"):
                raise
            smaller = await fitted(projection.tokens // 2)
            # Some servers reject a long request without saying why. On that guess drop old steps, but clip no text.
            clips = smaller.rebuilt is not None and smaller.rebuilt.clip is not None
            if smaller.tokens >= projection.tokens or (clips and error.failure == "rejected"):
                raise
            projection = smaller
    return await _complete(question, projection, provider, bill)


def _blames_images(error: ModelError) -> bool:
    """Return whether images may have caused the error. Some servers say that they take none with a 404 or a 500.

    The error's first word is skipped: it is the model's name, which may itself say "vision".
    """
    named = _ABOUT_IMAGES.search(str(error).partition(" ")[2])
    return error.failure == "rejected" or (bool(named) and not error.retry_after)


async def _filled(message: context.ChatMessage, images: ImageUrls | None) -> context.ChatMessage:
    if images is None or not isinstance(message["content"], list):
        return message
    parts = []
    for part in message["content"]:
        try:
            if part["type"] == "image":
                part = {"type": "image_url", "image_url": {"url": await images(part["file"])}}
        except UnreadableError as error:
            part = {"type": "text", "text": context.unseen(part["path"], str(error))}
        parts.append(part)
    return message | {"content": parts}


async def _complete(question: Question, projection: context.Projection, provider: Provider, bill: Bill) -> Answer:
    prompt = question.prompt
    used_ids = {message["tool_call_id"] for message in projection.messages if message["role"] == "tool"}
    messages = [{"role": "system", "content": prompt.system}] if prompt.system else []
    messages += [await _filled(message, question.images) for message in projection.messages]
    started = time.monotonic()
    try:
        completion = await _traced(question, messages, provider, bill)
    except ModelError as error:
        outcomes.note(prompt.role, provider.name, error)
        raise
    outcomes.note(prompt.role, provider.name)
    metrics.CALL_SECONDS.labels(prompt.role).observe(time.monotonic() - started)
    reply = replies.parse(completion, provider.name, [tool["function"]["name"] for tool in prompt.tools], used_ids)
    if reply.reasoning or any(call.reasoning for call in reply.calls):
        reply = replace(
            reply, context=context.Digest(context.Reader(provider.name, prompt.preamble)).of(projection.messages)
        )
    return Answer(reply, projection.rebuilt)


async def _traced(
    question: Question, messages: list[context.ChatMessage], provider: Provider, bill: Bill
) -> dict[str, Any]:
    completing = provider.complete(messages, question.prompt.tools, bill, stream=question.stream)
    if not spans.is_on():
        return await completing
    began_at, before = time.time(), Bill(bill.usage.copy(), bill.cost_usd)
    outcome: dict[str, Any] | str = "cancelled"
    try:
        outcome = await completing
        return outcome
    except ModelError as error:
        outcome = error.failure
        raise
    finally:
        used = bill.usage - before.usage, bill.cost_usd - before.cost_usd
        model_calls.report(question.prompt.role, provider.name, began_at, messages, outcome, *used)


def _budget(provider: Provider, prompt: Prompt) -> int:
    window = provider.context_tokens or min(provider.known_context_tokens, prompt.most_tokens)
    return max(window - reply_tokens(window) - tokens(prompt.preamble), _SMALLEST_BUDGET)
