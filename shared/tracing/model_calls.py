"""The span of a model call, as OpenTelemetry's GenAI conventions describe it."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from nightdesk.shared.base.text import clip
from nightdesk.shared.tracing import spans

MOST_MESSAGES, MOST_CHARS = 20, 8000  # each call repeats the history, which earlier spans hold
_PROVIDERS = {  # where litellm's name is not the conventions'
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}

Message = Mapping[str, Any]


def report(
    role: str,
    model: str,
    began_at: float,
    messages: Sequence[Message],
    outcome: Message | str,
    usage: Counter[str],
    cost_usd: float,
) -> None:
    """`outcome` is the completion, or a word for the failure. `model` is `PROVIDER/NAME`."""
    scope = spans.scope.get() or spans.Scope()
    parents = list(dict.fromkeys(filter(None, scope.ids)))
    if not (ids := spans.under(parents[0] if parents else None)):
        return
    provider, _, name = model.partition("/")
    attributes: dict[str, spans.Value | None] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": name,
        "gen_ai.agent.name": role,
        "gen_ai.conversation.id": scope.session,
        "gen_ai.usage.input_tokens": usage["input_tokens"],
        "gen_ai.usage.cache_read.input_tokens": usage["cached_tokens"],
        "gen_ai.usage.output_tokens": usage["output_tokens"],
        "nightdesk.cost_usd": cost_usd or None,
    }
    if shows_text := spans.shows_text(scope.space):
        attributes["gen_ai.input.messages"] = _json([_message(each) for each in messages[-MOST_MESSAGES:]])
    if not isinstance(outcome, str):
        reason = (choice := outcome["choices"][0]).get("finish_reason") or "stop"
        attributes |= {"gen_ai.response.model": outcome.get("model"), "gen_ai.response.finish_reasons": [reason]}
        if shows_text:
            attributes["gen_ai.output.messages"] = _json([_message(choice["message"]) | {"finish_reason": reason}])
    error = outcome if isinstance(outcome, str) else None
    spans.send(spans.Span(f"chat {name}", ids, began_at, time.time(), attributes, "CLIENT", error, parents[1:]))


def _message(message: Message) -> dict[str, Any]:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(part.get("text", "[image]") for part in content)
    if message.get("role") == "tool":
        result = {"type": "tool_call_response", "id": message["tool_call_id"], "response": clip(text, MOST_CHARS)}
        return {"role": "tool", "parts": [result]}
    parts: list[dict[str, Any]] = [{"type": "text", "content": clip(text, MOST_CHARS)}] if text else []
    for call in message.get("tool_calls") or []:
        function = call.get("function") or {}
        arguments = clip(function.get("arguments") or "", MOST_CHARS)
        parts.append({"type": "tool_call", "id": call.get("id"), "name": function.get("name"), "arguments": arguments})
    return {"role": message.get("role") or "assistant", "parts": parts}


def _json(value: object) -> str:
    return json.dumps(value)  # in ASCII, since a model may write half a character
