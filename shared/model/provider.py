"""One call to one model through litellm."""

import asyncio
import json
import os
import re
import ssl
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from nightdesk.shared.base.text import clean, headline, tokens
from nightdesk.shared.model import completions, dialects, provider_errors, replies
from nightdesk.shared.model.context import ChatMessage, size
from nightdesk.shared.model.provider_errors import Cause, Failure
from nightdesk.shared.settings import endpoints
from nightdesk.shared.settings.main import Model

DEFAULT_TIMEOUT_SECONDS = 300
UNKNOWN_CONTEXT_TOKENS = 32_000
REPLY_TOKENS = 16_000
LONG_REPLY_TOKENS = 64_000
TOKENS_A_SECOND = 35  # what Anthropic's own client reckons with, to tell whether a call needs streaming
PROBE = "This is a check that you can be reached. Answer with the one word OK, and call no tool."
_SHORTEST_REPLY_TOKENS = 256
_PROBE_SHARE = 0.4  # of the time-out
_STREAM_SECONDS = 3600
_LIMITS = ("max_tokens", "max_completion_tokens")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")  # in an address, such as that of a proxy
_ABOUT_THE_LIMIT = re.compile(r"max_(completion_|output_|new_)?tokens|in the completion")

Tools = list[dict[str, Any]]


@dataclass
class Bill:
    """What all the tries for one answer used, including those that were thrown away or given up on."""

    usage: Counter[str] = field(default_factory=Counter)
    cost_usd: float = 0


@dataclass(eq=False)
class ModelError(Exception):
    failure: Failure
    detail: str
    retry_after: float = 0
    cause: Cause | None = None  # of "refused"
    busy: bool = False  # the provider says that it is overloaded, or limits our rate
    timed_out: bool = False
    isolated: bool | None = False  # the model answers a harmless request, so this one may be at fault. None: not tried
    abandoned: bool = False  # the caller stopped waiting, so all that was reserved for the call counts as spent
    usage: dict[str, int] = field(default_factory=dict)  # as in a reply: a call that failed may still be billed
    cost_usd: float = 0

    def __str__(self) -> str:
        return self.detail


def reply_tokens(window: int) -> int:
    """Return how much of a context window is left free for the reply."""
    return min(window // 4, REPLY_TOKENS)


class Provider:
    def __init__(self, litellm: ModuleType, model: Model) -> None:
        self._litellm = litellm
        self._model = model
        self.name, self.api_base = model.name, model.api_base
        prefix, _, bare = self.name.replace("/responses/", "/").partition("/")
        if model.api_base and prefix not in litellm.provider_list:
            self.name = f"openai/{self.name}"
        self.keyless = endpoints.is_keyless(model, os.environ, self.name)
        _keep_openais_key(litellm)
        known = litellm.model_cost.get(f"{prefix}/{bare}") or litellm.model_cost.get(bare or prefix) or {}
        self.known_context_tokens: int = known.get("max_input_tokens") or UNKNOWN_CONTEXT_TOKENS
        self.context_tokens = model.context_tokens
        if self.name.startswith("ollama"):  # it has the window that we ask for, and reloads if roles ask for others
            self.context_tokens = self.context_tokens or model.options.get("num_ctx")
            self.context_tokens = self.context_tokens or min(self.known_context_tokens, UNKNOWN_CONTEXT_TOKENS)
        # A model that litellm does not know is tried. If it refuses an image, the call is made again without.
        self.sees: bool = known.get("supports_vision", not known) if model.vision is None else model.vision
        self.prices: list[float] = [
            (known | model.options).get(f"{way}_cost_per_token") or 0 for way in ("input", "output")
        ]
        self.retires: str | None = known.get("deprecation_date")
        self.timeout = model.timeout_seconds or DEFAULT_TIMEOUT_SECONDS
        self._in_time = max(int(self.timeout * TOKENS_A_SECOND), _SHORTEST_REPLY_TOKENS)
        window = self.context_tokens or self.known_context_tokens
        longest = min(window // 4, known.get("max_output_tokens") or LONG_REPLY_TOKENS, LONG_REPLY_TOKENS)
        own = next((model.options[key] for key in _LIMITS if model.options.get(key)), None)
        self._longest: int | None = own or longest  # None once the server has refused to be given a limit
        self._usual: int = own or min(longest, REPLY_TOKENS, self._in_time)

    async def complete(
        self, messages: list[ChatMessage], tools: Tools, bill: Bill, *, stream: bool = False
    ) -> dict[str, Any]:
        """Asks for a reply that is short enough to come in time. One that turns out longer is asked again, streamed.

        Streaming has no such time limit, but litellm spends processor time on each chunk.
        """
        longest, usual = self._longest, self._usual
        try:
            if not (stream or longest is None or usual > self._in_time):
                completion = await self._call(messages, tools, bill, usual, self.timeout)
                ran_out = replies.is_cut_off(completion) and replies.usage_of(completion)["output_tokens"] > usual * 0.9
                if not ran_out or longest == usual:
                    return completion
            return await self._call(messages, tools, bill, longest, None)
        except ModelError as error:
            # A server whose window is smaller than we think, or a thinking budget that is over our limit.
            ours = longest and not any(key in self._model.options for key in _LIMITS)
            possible = error.failure in ("too_long", "rejected") or error.cause == "options"
            if not (ours and possible and _ABOUT_THE_LIMIT.search(error.detail)):
                raise
        completion = await self._call(messages, tools, bill, None, None)
        self._longest = None
        return completion

    async def probe(self, system: str, tools: Tools, bill: Bill) -> None:
        """Sends a harmless request with the role's own prompt and tools. Raises ModelError if that fails too."""
        messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": PROBE}]
        await self._call(messages, tools, bill, self._longest and self._usual, self.timeout * _PROBE_SHARE)

    async def _call(
        self, messages: list[ChatMessage], tools: Tools, bill: Bill, limit: int | None, seconds: float | None
    ) -> dict[str, Any]:
        """Make one call. With no `seconds` it is streamed, and the time-out applies to each silence."""
        request, probing = self._request(messages, tools, limit), messages[-1]["content"] == PROBE
        try:
            # litellm's own time-out restarts with every byte that trickles in.
            async with asyncio.timeout(seconds or max(self.timeout, _STREAM_SECONDS)):
                if seconds:
                    completion = await completions.whole(self._litellm, request)
                else:
                    completion = await completions.streamed(self._litellm, request, self.timeout)
        except (TimeoutError, self._litellm.Timeout) as error:
            if (reading := provider_errors.read(error)).status:  # the server's time-out, not ours
                raise self._explain(error, reading) from None
            if not probing:  # the provider may go on writing to the end, and bill for it
                read, written = size(messages) + tokens(json.dumps(tools)), limit or self._usual
                bill.usage.update(input_tokens=read, output_tokens=written)
                bill.cost_usd += read * self.prices[0] + written * self.prices[1]
            detail = f"{self.name} gave no answer in {seconds or self.timeout:g} s"
            raise ModelError("unavailable", detail, timed_out=True) from None
        except Exception as error:  # litellm's errors share no base class
            reading = provider_errors.read(error)
            failure = self._explain(error, reading)
            # A 403 may be about the key, or a filter's word on this one request. And an error may quote the request.
            forbidden, quoted = reading.status == 403, reading.sign and reading.sign in json.dumps(messages)
            if failure.failure == "refused" and (forbidden or quoted) and not probing:
                await self.probe(messages[0]["content"] if messages[0]["role"] == "system" else "", tools, bill)
                failure.failure, failure.cause = "declined" if forbidden else "rejected", None
            raise failure from None
        bill.usage.update(replies.usage_of(completion))
        bill.cost_usd += completion["cost_usd"]
        if fault := provider_errors.unfinished(completion):
            raise ModelError(fault[0], f"{self.name}: {headline(clean(fault[1]), 400)}")
        return completion

    async def embed(self, texts: Sequence[str], bill: Bill) -> list[object]:
        """Return what an embedding model gives for each text."""
        fixed = {"model": self.name, "input": list(texts), "timeout": self.timeout, "num_retries": 0, "max_retries": 0}
        request = self._endpoint() | self._model.options | fixed
        try:
            async with asyncio.timeout(self.timeout):
                response = await self._litellm.aembedding(**request)
            items = sorted(map(dict, response.data), key=lambda item: item.get("index") or 0)
        except (TimeoutError, self._litellm.Timeout):
            detail = f"{self.name} gave no answer in {self.timeout:g} s"
            raise ModelError("unavailable", detail, timed_out=True) from None
        except Exception as error:  # litellm's errors share no base class
            raise self._explain(error, provider_errors.read(error)) from None
        read = getattr(response.usage, "prompt_tokens", 0) or sum(map(tokens, texts))
        bill.usage.update(input_tokens=read)
        bill.cost_usd += response._hidden_params.get("response_cost") or read * self.prices[0]
        if len(items) != len(texts):
            raise ModelError("rejected", f"{self.name} gave {len(items)} vectors for {len(texts)} texts")
        return [item.get("embedding") for item in items]

    def _endpoint(self) -> dict[str, Any]:
        """Return the address and the key for a call."""
        model = self._model
        request: dict[str, Any] = {"api_base": model.api_base, "api_key": None}
        if model.api_key:
            request["api_key"] = model.api_key.get_secret_value()
        elif self.keyless:
            if (provider := endpoints.provider_of(self.name)) in endpoints.FIND_THEIR_OWN:
                detail = f"{self.name}: this machine's credentials for {provider} are not sent to its api_base"
                raise ModelError("refused", f"{detail}. Export that as {provider.upper()}_API_BASE too", cause="key")
            request["api_key"] = "none"  # or litellm would send one from the environment
        elif endpoints.provider_of(self.name) == "openai":
            request["api_key"] = os.environ.get("OPENAI_API_KEY")
        return request

    def _request(self, messages: list[ChatMessage], tools: Tools, limit: int | None) -> dict[str, Any]:
        model, request = self._model, self._endpoint()
        if limit and not any(key in model.options for key in _LIMITS):
            request["max_tokens"] = limit
        request |= dialects.options(self.name, self.context_tokens)
        fixed = {
            "model": self.name,
            "messages": dialects.messages(f"{self.name} {model.api_base}", messages),
            "tools": dialects.tools(tools) or None,
            "timeout": self.timeout,
        }
        return request | model.options | fixed | {"num_retries": 0, "max_retries": 0}

    def _explain(self, error: Exception, reading: provider_errors.Reading) -> ModelError:
        text = re.sub(r"^(litellm\.\w+: )+", "", clean(str(error)))
        if (cause := _connection_cause(error)) not in text:
            text += f" {cause}"
        if self._model.api_key:
            text = text.replace(self._model.api_key.get_secret_value(), "[key]")
        detail = f"{self.name}: {headline(_CREDENTIALS.sub('', text), 400)}"
        if self.keyless and reading.cause == "key":
            detail += " (No key was sent: an exported one goes only to its provider. Set api_key beside api_base.)"
        return ModelError(reading.failure, detail, reading.retry_after, reading.cause, reading.busy)


def _keep_openais_key(litellm: Any) -> None:
    """Keep OpenAI's key and custom headers from going to other providers.

    litellm gives that key to some forty providers that have none, unless `openai_key` is set, and OpenAI's client adds
    the headers to a call to any of them.
    """
    litellm.openai_key = "none" if os.environ.get("OPENAI_API_KEY") else None
    os.environ.pop("OPENAI_CUSTOM_HEADERS", None)


def _connection_cause(error: BaseException) -> str:
    """Return what a proxy or a certificate check said, if anything. OpenAI's client calls both a connection error."""
    inner: BaseException | None = error
    for _ in range(20):
        if isinstance(inner, ssl.SSLCertVerificationError) or "Proxy" in type(inner).__name__:
            return str(inner)
        inner = inner and (inner.__context__ or inner.__cause__)
    return ""
