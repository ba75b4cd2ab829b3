"""A model's reply, in the form in which it is stored."""

import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nightdesk.shared.base.text import clean
from nightdesk.shared.model import inner_text, loose_arguments

# What providers want handed back unchanged, by litellm's names.
_REASONING = ("reasoning_content", "thinking_blocks", "reasoning_items", "provider_specific_fields")
_CUT_OFF = "this call was cut off at your output limit, and was not run. Send less at a time."
_NOT_FOR_PEOPLE = "`text` holds reasoning tags or a tool call, and people would see it. Put quoted tags in backticks."
INNER_TEXT = "inner_text"  # in a reply's `reasoning`: its whole text, where some of that was not meant for people


@dataclass(frozen=True)
class Call:
    """`name` and `arguments` are always fit to send back to a provider; `error` says if the model's weren't."""

    id: str
    name: str
    arguments: str
    error: str | None = None
    reasoning: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    text: str
    calls: list[Call]
    model: str
    cut_off: bool = False
    reasoning: dict[str, Any] = field(default_factory=dict)
    usage: dict[str, int] = field(default_factory=dict)
    cost_usd: float = 0  # 0 when the price is unknown
    wrote_a_call: bool = False  # as text, so it was not run
    context: str | None = None  # a digest of the request. Its reasoning holds only after that very request


def calls_of(data: Mapping[str, Any]) -> list[Call]:
    return [Call(**call) for call in data["calls"]]


def parse(completion: Mapping[str, Any], model: str, tools: list[str], used_ids: set[str]) -> Reply:
    """Read a chat completion. Call ids that are missing, or in `used_ids` already, are replaced."""
    message, cut_off = completion["choices"][0]["message"], is_cut_off(completion)
    raw_calls, calls, seen = message.get("tool_calls") or [], [], set(used_ids)
    for raw in raw_calls:
        call_id = clean(raw.get("id") or "")
        if not call_id or call_id in seen:
            call_id = secrets.token_hex(5)[:9]
        seen.add(call_id)
        calls.append(_parse_call(raw, call_id, tools, cut_off and raw is raw_calls[-1]))
    written = inner_text.without_end_marks(clean(message.get("content") or "")).strip()
    text = inner_text.without_thoughts(written)
    wrote_a_call = bool(tools) and inner_text.holds_a_call(text, tools)
    text = "" if wrote_a_call else text
    reasoning = _reasoning(message) | ({INNER_TEXT: written} if text != written else {})
    return Reply(text, calls, model, cut_off, reasoning, wrote_a_call=wrote_a_call)


def is_cut_off(completion: Mapping[str, Any]) -> bool:
    return bool(completion["choices"][0].get("finish_reason") == "length")


def usage_of(completion: Mapping[str, Any]) -> dict[str, int]:
    usage = completion.get("usage") or {}
    return {
        "input_tokens": usage.get("prompt_tokens") or 0,
        "cached_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        "output_tokens": usage.get("completion_tokens") or 0,
    }


def _parse_call(raw: Mapping[str, Any], call_id: str, tools: list[str], cut_off: bool) -> Call:
    function = raw.get("function") or {}
    # Some models put a namespace before the name, or a token of their chat format after it.
    name = re.sub(r"^(functions|default_api)[.:]|<\|.*", "", (function.get("name") or "").strip()) or "unnamed"
    name = re.sub(r"[^A-Za-z0-9_-]", "_", name.lower() if name.lower() in tools else name)[:64]
    arguments, error = _arguments(clean(function.get("arguments") or "").strip() or "{}")
    if name not in tools:
        error = f"there is no tool {name}. The tools are {', '.join(tools)}."
    elif cut_off:
        error = _CUT_OFF
    return Call(call_id, name, "{}" if error else arguments, error, _reasoning(raw))


def _arguments(written: str) -> tuple[str, str | None]:
    """Return the arguments as JSON that any provider takes back, and what is wrong with them, if anything."""
    try:
        value = loose_arguments.decode(written)
    except (ValueError, RecursionError) as error:
        return written, f"the arguments are not valid JSON: {error}"
    if not isinstance(value, dict):
        return written, "the arguments must be a JSON object."
    text = value["text"].strip() if isinstance(value.get("text"), str) else ""
    if inner_text.without_thoughts(text) != text or inner_text.has_call_marks(text):
        return written, _NOT_FOR_PEOPLE
    with suppress(ValueError):
        if json.loads(written) == value:
            return written, None
    return clean(json.dumps(value, ensure_ascii=False)), None


def _reasoning(part: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: part[key] for key in _REASONING if part.get(key)}
    if not any(kept.get("provider_specific_fields", {}).values()):
        kept.pop("provider_specific_fields", None)
    if isinstance(text := kept.get("reasoning_content"), str):
        kept["reasoning_content"] = clean(text)
    return kept
