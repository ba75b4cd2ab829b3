"""Gets a completion from litellm, whole or streamed, and puts back what litellm drops from the provider's answer.

That is a refusal in OpenAI's Responses API, Claude's reason for one, and the provider's own word for how a reply ended.
"""

import asyncio
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any

Json = dict[str, Any]

_answers: ContextVar[list[object]] = ContextVar("answers")  # of the call under way, as they came


async def whole(litellm: ModuleType, request: Json) -> Json:
    _listen(litellm)
    _answers.set(answers := list[object]())
    completion = _plain(await litellm.acompletion(**request))
    if answers and isinstance(text := answers[-1], str) and ('"refusal"' in text or '"done"' in text):
        with suppress(ValueError):
            _restore_refusal(completion, answer := json.loads(text))
            if answer.get("done") is False:  # Ollama's, when its model dies in mid-reply
                completion["choices"][0]["provider_specific_fields"] = {"native_finish_reason": "aborted"}
    return completion


async def streamed(litellm: ModuleType, request: Json, silence_seconds: float) -> Json:
    """Return a completion put together from a stream. Raise TimeoutError when nothing comes for `silence_seconds`."""
    chunks, events, loop = [], list[Json](), asyncio.get_running_loop()
    async with asyncio.timeout(silence_seconds) as silence:
        stream = await litellm.acompletion(**request, stream=True, stream_options={"include_usage": True})
        if parse := getattr(stream.completion_stream, "chunk_parser", None):

            def recording(chunk: Json) -> object:
                events.append(chunk)
                return parse(chunk)

            stream.completion_stream.chunk_parser = recording
        try:
            async for chunk in stream:
                chunks.append(chunk)
                silence.reschedule(loop.time() + silence_seconds)
        finally:
            await stream.aclose()
    completion = _plain(await asyncio.to_thread(litellm.stream_chunk_builder, chunks, request["messages"]))
    _restore_stream(completion, [event for event in events if isinstance(event, dict)], chunks)
    return completion


def _plain(response: Any) -> Json:
    completion: Json = response.model_dump(warnings=False)
    return completion | {"cost_usd": response._hidden_params.get("response_cost") or 0}


def _restore_refusal(completion: Json, answer: Mapping[str, Any]) -> None:
    parts = (part for item in answer.get("output") or [] for part in item.get("content") or [])
    details = answer.get("stop_details") or {} if answer.get("stop_reason") == "refusal" else {}
    words = next((part["refusal"] for part in parts if part.get("type") == "refusal"), None)
    if words := words or details.get("explanation") or details.get("category"):
        completion["choices"][0]["message"]["refusal"] = words


def _restore_stream(completion: Json, events: list[Json], chunks: Iterable[Any]) -> None:
    choice = completion["choices"][0]
    natives = [each for event in events for each in event.get("choices") or []]
    fields = (getattr(each, "provider_specific_fields", None) or {} for chunk in chunks for each in chunk.choices)
    reasons = [*(each.get("native_finish_reason") for each in fields), *(each.get("finish_reason") for each in natives)]
    choice["provider_specific_fields"] = {"native_finish_reason": next(filter(None, reversed(reasons)), None)}
    if details := [each for native in natives for each in (native.get("delta") or {}).get("reasoning_details") or []]:
        choice["message"]["provider_specific_fields"] = {"reasoning_details": details}
    for event in events:
        if event.get("type") in ("response.completed", "message_delta"):
            _restore_refusal(completion, event.get("response") or event["delta"])


@cache
def _listen(litellm: Any) -> None:
    class Listener(litellm.integrations.custom_logger.CustomLogger):  # type: ignore[misc]
        def log_post_api_call(self, kwargs: Mapping[str, Any], **_: object) -> None:
            _answers.get([]).append(kwargs.get("original_response"))

    litellm.input_callback.append(Listener())
