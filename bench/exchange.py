"""What a script is shown, and what it may answer."""

import base64
import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

Json = dict[str, Any]

_ENDED = re.compile(
    r"(?P<job>j\d+) (?P<state>exited|stopped|timed_out|unknown)(?: with code (?P<code>-?\d+))?(,.*)?(\n|$)"
)
ROLE_BY_TOOL = {"dispatch": "router", "bash": "worker", "verdict": "watchdog", "pass_over": "sift"}


@dataclass(frozen=True)
class Call:
    """A tool call. Arguments given as a string are sent as they are, so they can be junk."""

    name: str
    arguments: Json | str
    id: str | None = None


def call(name: str, /, **arguments: Any) -> Call:
    return Call(name, arguments)


@dataclass(frozen=True)
class Reply:
    """A whole assistant message; `extra` adds fields to it, such as `reasoning_content`."""

    text: str | None = None
    calls: Sequence[Call] = ()
    finish_reason: str | None = None
    extra: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    """An HTTP error from the provider."""

    status: int
    message: str = "The scripted model failed on purpose."
    retry_after: float | str | None = None


def json_object(text: str | bytes) -> Json | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def text_of(message: Json) -> str:
    """A message's text, whether it is a string or the list of parts that cache markers need."""
    content = message.get("content") or ""
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if "text" in part)
    return str(content)


def job_in(result: str) -> Json | None:
    """Read the result of a command that ended in time, in the shape of a `job` event. Return None for any other."""
    if not (head := _ENDED.match(result)):
        return None
    job = {"job": head["job"], "state": head["state"], "exit_code": head["code"] and int(head["code"])}
    return {"kind": "job", **job, "output": result[head.end() :]}


def images_in(messages: list[Json]) -> list[str]:
    """Return the URLs of the messages' images."""
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def events_in(messages: list[Json]) -> list[Json]:
    # Not splitlines(): JSON strings may hold U+2028 and U+0085 unescaped.
    lines = (line for m in messages if m["role"] == "user" for line in text_of(m).split("\n"))
    return [event for line in lines if (event := json_object(line)) is not None]


@dataclass(frozen=True)
class Request:
    """One request for a completion, read in the terms of Nightdesk's prompts."""

    body: Json = field(repr=False)
    at: float = field(default_factory=time.monotonic)

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def messages(self) -> list[Json]:
        return list(self.body.get("messages", []))

    @property
    def role(self) -> str:
        tools = {tool["function"]["name"] for tool in self.body.get("tools") or []}
        return next((role for tool, role in ROLE_BY_TOOL.items() if tool in tools), "summary")

    @cached_property
    def events(self) -> list[Json]:
        return events_in(self.messages)

    @cached_property
    def fresh(self) -> list[Json]:
        """The events after the last assistant message."""
        return events_in(self._unanswered)

    @property
    def triggers(self) -> list[Json]:
        return [event for event in self.fresh if "trigger" in event]

    @property
    def talk(self) -> list[Json]:
        """The messages that the sift is shown."""
        return [event for event in self.fresh if "n" in event]

    @property
    def results(self) -> list[str]:
        """The tool results after the last assistant message."""
        return [text_of(message) for message in self._unanswered if message["role"] == "tool"]

    @cached_property
    def calls(self) -> list[Call]:
        """Every tool call in the history, oldest first."""
        calls = []
        for message in self.messages:
            for made in message.get("tool_calls") or []:
                raw = made["function"]["arguments"]
                parsed = json_object(raw)
                calls.append(Call(made["function"]["name"], raw if parsed is None else parsed, made["id"]))
        return calls

    @property
    def images(self) -> list[bytes]:
        return [base64.b64decode(url.partition(",")[2]) for url in images_in(self.messages)]

    @property
    def step(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def brief(self) -> str:
        return next((event["text"] for event in self.events if event.get("kind") == "brief"), "")

    @property
    def text(self) -> str:
        return "\n".join(text_of(message) for message in self.messages)

    @property
    def _unanswered(self) -> list[Json]:
        messages = self.messages
        last = max((i for i, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
        return messages[last + 1 :]


Answer = Reply | Call | list[Call] | str | Failure
Script = Callable[[Request], Answer]


def pass_over(request: Request, is_idle: Callable[[str], bool]) -> Call:
    """Answer the sift: pass over the messages whose text is idle talk."""
    return call("pass_over", small_talk=[event["n"] for event in request.talk if is_idle(event["text"])])
