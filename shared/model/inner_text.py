"""Finds what a model meant for its server and not for people: its reasoning, and tool calls written as text.

Both reach a reply's text when a server has no parser for the model's format. A tag in code marks, or in the middle of
a sentence, is only spoken of.
"""

import json
import re
from collections.abc import Collection

_FENCE = r"^[ \t]*```(\w*)[^\n]*\n(.*?)^[ \t]*```[ \t]*$"
_QUOTED = re.compile(rf"{_FENCE}|`[^`\n]+`|(?<=[\w,] )[<\[][^\s<>]+[>\]](?= [a-z]|[.,;:)])", re.DOTALL | re.MULTILINE)
_TAGS = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_THOUGHT_ENDS = re.compile(
    rf"</{_TAGS}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<channel\|>|<\|channel\|>final<\|message\|>|assistantfinal"
)
_THOUGHT_BEGINS = re.compile(
    rf"^\s*(?:<{_TAGS}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|?>)", re.MULTILINE
)
_BAR = "[|\uff5c]"  # DeepSeek's is the full-width one
_CALL = re.compile(
    r"</?(?:\w+:)?(?:tool_calls?|function_calls?|tool_use|tool_code)>|<function(?:=| name=)|<(?:\w+:)?invoke name="
    rf"|\[TOOL_(?:CALLS|REQUEST)\]|</?{_BAR}+(?:tool.call|python_tag|DSML)|\bto=functions\.|\bdefault_api[.:]\w+[({{]"
)
_END_OF_TURN = re.compile(rf"(?:\s*(?:<{_BAR}(?:im_end|eot_id|end|return|end.of.sentence){_BAR}>|<end_of_turn>))+\Z")


def without_thoughts(text: str) -> str:
    """Return what follows the reasoning. Its opening tag is often missing, since that was the prompt's last word."""
    start = max((end.end() for end in _THOUGHT_ENDS.finditer(_unquoted(text))), default=0)
    unclosed = _THOUGHT_BEGINS.search(_unquoted(rest := text[start:]))
    return rest[: unclosed.start() if unclosed else None].strip()


def without_end_marks(text: str) -> str:
    return text[: end.start()] if (end := _END_OF_TURN.search(text, max(len(text) - 200, 0))) else text


def has_call_marks(text: str) -> bool:
    return bool(_CALL.search(_unquoted(text)))


def holds_a_call(text: str, tools: Collection[str]) -> bool:
    """Return whether the text holds a tool call. An unmarked one, or one in a code block, must end the text."""
    blocks = [block for block in re.finditer(_FENCE, text, re.DOTALL | re.MULTILINE) if block.end() == len(text)]
    body = blocks[0][2].strip() if blocks else text
    if has_call_marks(text) or (blocks and (blocks[0][1] in ("tool_code", "tool_call") or _CALL.match(body))):
        return True
    if (called := re.match(r"\[?(\w+)(\(\w+=|\s?\{\")", body)) and called[1] in tools:
        return True
    return any(_names_a_tool(body[start:], tools) for start in {0, body.rfind("\n{") + 1, body.rfind("\n[") + 1})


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


def _unquoted(text: str) -> str:
    """Return the text with its quoted parts replaced by dots, so that every position stays the same."""
    return _QUOTED.sub(lambda quoted: "." * len(quoted[0]), text)
