"""Who answers a scene's requests: the model on trial, or a blind policy that it is compared with."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from nightdesk.router.decide.sift.call import TOOLS as SIFT_TOOLS
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.retries import backoff
from nightdesk.shared.model.context import ChatMessage, History
from nightdesk.shared.model.models import Answer, Models, Prompt, Question
from nightdesk.shared.model.provider import Bill, ModelError, Provider, Tools
from nightdesk.shared.model.provider_errors import REMEDIES
from nightdesk.shared.model.replies import Reply

Json = dict[str, Any]
Policy = Callable[[list[str]], list[tuple[str, Json]]]  # the calls that it makes, given the waiting triggers' ids

BASELINES: dict[str, dict[str, Policy]] = {
    "router": {
        "always-dispatch": lambda refs: [("dispatch", {"triggers": [ref], "brief": "Look into it."}) for ref in refs],
        "always-ignore": lambda refs: [("ignore", {"triggers": refs})],
    },
    "watchdog": {
        "always-stuck": lambda _: [("verdict", {"state": "stuck", "reason": "It always is."})],
        "always-progressing": lambda _: [("verdict", {"state": "progressing", "reason": "It always is."})],
    },
}

_TRIES = 3
_TRIES_WHEN_BUSY = 8
_TRIES_WHEN_SLOW = 2
_LONGEST_WAIT = 120


class NoAnswerError(Exception):
    """The model fails this scene's request, although it answers others."""


def too_slow(cause: object) -> UserError:
    return UserError(f"{cause}. If it is only slow, raise --timeout or lower --parallel")


def _count(bill: Bill, call: Reply | ModelError) -> None:
    bill.usage.update(call.usage)
    bill.cost_usd += call.cost_usd


class _Witness(Provider):
    """Stands in a provider's place for one scene, and keeps the last request that had tools, but for the sift's."""

    def __init__(self, provider: Provider, policy: Policy | None) -> None:
        vars(self).update(vars(provider))
        self._provider, self._policy = provider, policy
        self.seen: list[ChatMessage] = []

    async def complete(self, messages: list[ChatMessage], tools: Tools, bill: Bill, *, stream: bool = False) -> Json:
        sifts = tools == SIFT_TOOLS.definitions
        self.seen = messages if tools and not sifts else self.seen
        if not self._policy:
            return await self._provider.complete(messages, tools, bill, stream=stream)
        lines = str(messages[-1]["content"]).split("\n")
        refs = [json.loads(line)["trigger"] for line in lines if line.startswith('{"trigger"')]
        made = [("pass_over", {})] if sifts else self._policy(refs)
        calls = [{"function": {"name": name, "arguments": json.dumps(each)}} for name, each in made]
        return {"choices": [{"message": {"tool_calls": calls}}]}

    async def probe(self, system: str, tools: Tools, bill: Bill) -> None:
        """Send nothing. The Router probes when a call is slow, so as to give it up, and here it is waited for."""
        raise ModelError("unavailable", "not tried")


class Player(Models):
    """One scene's models. Where the service would park after a failed call, this tries again, or ends the run."""

    def __init__(self, provider: Provider, role: str, policy: Policy | None = None) -> None:
        self._provider, self._witness = provider, _Witness(provider, policy)
        super().__init__({role: [self._witness], "summary": [self._witness]})
        self.bill, self.calls = Bill(), 0
        self.sift_bill, self.sift_calls = Bill(), 0  # the sift's share of those
        self.sifted: list[ChatMessage] = []  # what it was shown
        self.timed_out = False  # whether that is why it gave no answer

    @property
    def seen(self) -> list[ChatMessage]:
        """The sift's requests and then the last other one, which holds those before it, without system prompts."""
        return [*self.sifted, *self._witness.seen[1:]]

    async def ask(self, prompt: Prompt, request: str | list[ChatMessage], history: History) -> Reply | ModelError:
        if isinstance(request, str):
            return (await self.answer(Question(prompt, history, request))).reply
        self.sifted += request
        try:
            reply = (await self.answer(Question(prompt, history, "", messages=request))).reply
        except NoAnswerError as error:  # as in the service, the Router then gets the talk
            return ModelError("unavailable", str(error))
        self.sift_calls += 1
        _count(self.sift_bill, reply)
        return reply

    async def answer(self, question: Question, bill: Bill | None = None) -> Answer:
        tries = count(1)
        while True:
            try:
                answer = await super().answer(replace(question, probe=False))
            except ModelError as error:
                if not error.timed_out:  # a time-out's usage is only an upper bound
                    _count(self.bill, error)
                await self._after(error, next(tries), question.prompt)
                continue
            self.calls += 1
            _count(self.bill, answer.reply)
            return answer

    async def _after(self, error: ModelError, tries: int, prompt: Prompt) -> None:
        """Return when it is time for another try, or raise whose fault the failure is."""
        if error.cause:
            what, remedy = REMEDIES[error.cause]
            raise UserError(f"The provider {what}: {remedy}. {error}")
        if error.failure == "too_long":
            raise UserError(f"A scene does not fit the model's context window. {error}")
        may_pass = error.failure == "unavailable" and error.retry_after <= _LONGEST_WAIT
        most = _TRIES_WHEN_BUSY if error.busy else _TRIES_WHEN_SLOW if error.timed_out else _TRIES
        if may_pass and tries < most:
            await asyncio.sleep(error.retry_after or backoff(tries, 30))
            return
        if error.busy:
            raise UserError(f"The provider is busy, or limits the rate: lower --parallel, or try later. {error}")
        try:
            await self._provider.probe(prompt.system, prompt.tools, Bill())
        except ModelError:
            if error.timed_out:
                raise too_slow(error) from None
            raise UserError(f"The model does not answer: check its name and api_base. {error}") from None
        self.timed_out = error.timed_out
        raise NoAnswerError(str(error))
