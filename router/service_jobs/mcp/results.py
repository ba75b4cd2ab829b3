"""Turns an MCP server's answers into text for the model."""

import json
from contextlib import suppress

from mcp import types

from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS
from nightdesk.router.service_jobs.mcp.outcome import Outcome
from nightdesk.shared.base.text import clip, headline, json_line, json_lines

_INSTRUCTIONS_CHARS = 2000
_ABRIDGED = "These are too many to show in full. Give `tool` to see one's arguments."


def of_call(result: types.CallToolResult) -> Outcome:
    parts = [_text(block) for block in result.content]
    if result.structured_content is not None and not any(_repeats(part, result.structured_content) for part in parts):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return Outcome("exited", "\n".join(parts) or "(no content)", 1 if result.is_error else 0)


def _repeats(text: str, structured: object) -> bool:
    """Return whether the text repeats the structured content, which the SDK may have wrapped as `result`."""
    values: list[object] = [text]
    with suppress(ValueError, RecursionError):
        values.append(json.loads(text))
    return any(structured in (value, {"result": value}) for value in values)


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
        case types.EmbeddedResource():
            return f"[{block.resource.uri} is not text, and is not shown]"
        case _:
            return f"[{block.mime_type} is not text, and is not shown]"


def listing(tools: list[types.Tool], instructions: str | None, only: str | None, allowed: list[str] | None) -> Outcome:
    """List one tool a line, in the fullest form that fits. With `allowed`, list only those tools."""
    tools = [tool for tool in tools if allowed is None or tool.name in allowed]
    names = ", ".join(tool.name for tool in tools) or "none"
    if not (tools := [tool for tool in tools if only in (None, tool.name)]):
        return Outcome("exited", f"The server offers you no such tool. It offers: {names}.", 1)
    lines = [json_line({"instructions": clip(instructions, _INSTRUCTIONS_CHARS)})] if instructions and not only else []
    full = json_lines({"tool": t.name, "description": t.description or "", "arguments": t.input_schema} for t in tools)
    brief = json_lines({"tool": t.name, "description": headline(t.description or "")} for t in tools)
    forms = [[full]] if only else [[full], [_ABRIDGED, brief], [_ABRIDGED, names]]
    texts = ["\n".join(lines + form) for form in forms]
    return Outcome("exited", next((text for text in texts if len(text) <= MAX_OUTPUT_CHARS), texts[-1]), 0)
