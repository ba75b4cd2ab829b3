"""Finds what a model meant for its server and not for people: its reasoning, and tool calls written as text.

Both reach a reply's text when a server has no parser for the model's format. Anything in code marks is a quotation.
"""

import json
import re
from collections.abc import Collection

_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_TAGS = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_THOUGHT_ENDS = re.compile(
    rf"</{_TAGS}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<channel\|>|<\|channel\|>final<\|message\|>|assistantfinal"
)
_THOUGHT_BEGINS = re.compile(rf"<{_TAGS}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|?>")
_BAR = "[|\uff5c]"  # DeepSeek's is the full-width one
_CALL = re.compile(
    r"</?(?:\w+:)?(?:tool_calls?|function_calls?|tool_use|tool_code)>|<function[= ]|<(?:\w+:)?invoke name="
    rf"|\[TOOL_(?:CALLS|REQUEST)\]|</?{_BAR}+(?:tool.call|python_tag|DSML)|\bto=functions\.|\bdefault_api[.:]\w+[({{]"
)
_END_OF_TURN = re.compile(rf"(?:\s*(?:<{_BAR}(?:im_end|eot_id|end|return|end.of.sentence){_BAR}>|<end_of_turn>))+\Z")
_FENCED = re.compile(r"```(\w*)\n(.*)```", re.DOTALL)


def without_thoughts(text: str) -> str:
    """What follows the reasoning. The tag that opens it is often missing, since it was the prompt's last word."""
    bare = _without_code(text)
    start = max((end.end() for end in _THOUGHT_ENDS.finditer(bare)), default=0)
    unclosed = _THOUGHT_BEGINS.search(bare, start)
    return text[start : unclosed.start() if unclosed else None].strip()


def without_end_marks(text: str) -> str:
    return text[: end.start()] if (end := _END_OF_TURN.search(text, max(len(text) - 200, 0))) else text


def holds_a_call(text: str, tools: Collection[str]) -> bool:
    if _CALL.search(_without_code(text)):
        return True
    fenced = _FENCED.fullmatch(text)
    body = fenced[2].strip() if fenced else text
    if fenced and (fenced[1] in ("tool_code", "tool_call") or _CALL.match(body)):
        return True
    if (called := re.match(r"\[?(\w+)(\(\w+=|\s?\{\")", body)) and called[1] in tools:
        return True
    return any(_names_a_tool(candidate, tools) for candidate in (body, body.rpartition("\n")[2]))


def _names_a_tool(text: str, tools: Collection[str]) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    call = value[0] if isinstance(value, list) and value else value
    if not isinstance(call, dict):
        return False
    call = call["function"] if isinstance(call.get("function"), dict) else call
    named = str(call.get("name") or call.get("tool") or call.get("function")) in tools
    return "tool_calls" in call or (named and bool(call.keys() & {"arguments", "parameters", "args", "input"}))


def _without_code(text: str) -> str:
    """Of the same length, so that a place in it is a place in the text."""
    return _CODE.sub(lambda code: " " * len(code[0]), text)
