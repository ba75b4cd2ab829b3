"""What real providers refuse. A history has to suit all of them, so any one's rule applies here."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nightdesk.bench.exchange import Json, images_in, json_object, text_of

CHARACTERS_PER_TOKEN = 4
IMAGE_TOKENS = 1500
MAX_IMAGE_CHARS = 5 * 2**20
IMAGE_URL = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/]+={0,2}")
FUNCTION_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
SURROGATE = re.compile(r"[\ud800-\udfff]")
ROLES = ("system", "developer", "user", "assistant", "tool")


def count_tokens(value: Any) -> int:
    return -(-len(json.dumps(value, ensure_ascii=False)) // CHARACTERS_PER_TOKEN)


def prompt_tokens(body: Json) -> int:
    images = sum(IMAGE_TOKENS - count_tokens(url) for url in images_in(body["messages"]))
    return count_tokens([*body["messages"], *(body.get("tools") or [])]) + images


def find_fault(body: Json) -> str | None:
    """Return the first reason, other than its size, for which a provider would refuse this request, or None."""
    try:
        return next(_faults(body), None)
    except (AttributeError, KeyError, TypeError) as error:
        return f"The request has a missing or mistyped field: {error!r}."


def _faults(body: Json) -> Iterator[str]:
    # The JSON decoder has joined every valid pair, so any surrogate left is a lone one.
    if SURROGATE.search(json.dumps(body, ensure_ascii=False)):
        yield "The request body is not valid JSON: it holds a lone surrogate."
    if not body.get("model"):
        yield "You must provide a model parameter."
    if body.get("stream"):
        yield "This server does not stream."
    if not body.get("messages"):
        yield "'messages' must not be empty."
    for index, tool in enumerate(body.get("tools") or []):
        yield from _name_faults(f"tools[{index}]", tool["function"]["name"])
    for index, message in enumerate(body["messages"]):
        yield from _message_faults(f"messages[{index}]", message)
    yield from _pairing_faults(body["messages"])
    if body["messages"][-1]["role"] == "assistant":
        yield "The conversation must not end with an assistant message."


def _name_faults(where: str, name: str) -> Iterator[str]:
    if not FUNCTION_NAME.fullmatch(name):
        yield f"{where}: invalid function name {name!r}; it must match {FUNCTION_NAME.pattern}."


def _message_faults(where: str, message: Json) -> Iterator[str]:
    role, calls = message["role"], message.get("tool_calls")
    if role not in ROLES:
        yield f"{where}: unknown role {role!r}."
    if not isinstance(message.get("content"), str | list | None):
        yield f"{where}: content must be a string or a list of parts."
    for url in images_in([message]):
        if role != "user" or len(url) > MAX_IMAGE_CHARS or not IMAGE_URL.fullmatch(url):
            yield f"{where}: an image must be a user's, in a data URL of a known type and of at most 5 MiB."
    if calls == []:
        yield f"{where}: 'tool_calls' must not be an empty list."
    if not text_of(message).strip() and role in ("user", "assistant") and not calls:
        yield f"{where}: {role} messages must not be empty."
    for made in calls or []:
        yield from _name_faults(where, made["function"]["name"])
        if not made["id"]:
            yield f"{where}: a tool call has no id."
        if json_object(made["function"]["arguments"]) is None:
            yield f"{where}: the arguments of tool call {made['id']!r} are not a JSON object."


def _pairing_faults(messages: list[Json]) -> Iterator[str]:
    seen: set[str] = set()
    waiting: list[str] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            if message["tool_call_id"] in waiting:
                waiting.remove(message["tool_call_id"])
            else:
                yield f"messages[{index}]: tool result {message['tool_call_id']!r} answers no open tool call."
            continue
        if waiting:
            yield f"messages[{index}]: it comes between tool calls {waiting} and their results."
        for made in message.get("tool_calls") or []:
            if made["id"] in seen:
                yield f"messages[{index}]: duplicate tool call id {made['id']!r}."
            seen.add(made["id"])
            waiting.append(made["id"])
    if waiting:
        yield f"Tool calls {waiting} have no results."
