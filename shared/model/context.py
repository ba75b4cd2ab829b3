"""Projects a trajectory into the messages of a model request. Pure: no store, clock or model.

Between rebuilds a projection only grows at its end, so provider caches hit. A rebuild keeps the brief and
the recent whole steps that fill half the budget, with summaries of all the others, which leaves room to grow again.
Of what those steps tell the Router again and again, such as how a session stands, it keeps only the last.
An image stays in the requests until a rebuild leaves it out.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nightdesk.shared.base.text import clip, json_line, new_event, tokens
from nightdesk.shared.db.schema import Step
from nightdesk.shared.model.replies import INNER_TEXT, Call, calls_of

ChatMessage = dict[str, Any]

IMAGE_TOKENS = 1600  # about what providers count for the largest image that we send
MOST_IMAGES = 16  # in a request
IMAGES_OF_TRIGGER = 8

_SHORTEST_CLIP = 200
_MESSAGE_TOKENS = 8  # what a provider wraps around each message
_AS_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_WITH_IMAGES = ('{"trigger"', '{"kind": "earlier"', '{"kind": "read"')  # how the lines that may name images begin
# What a line of overview is about: a session or a machine, or else all that it says.
_SUBJECT = re.compile(
    r'{"kind": "(session|machine)", "\1": "[^"]*"|{"kind": "(said|workers|repositories|schedule)", .*'
)
_PLAIN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "id", "type", "function"}
_OMITTED = json_line(new_event("omitted", text="Earlier steps are left out here to save space."))


@dataclass(frozen=True)
class Window:
    """What a rebuild chose: the first step to show, and how far to shorten the texts from before it."""

    start: int = 0
    clip: int | None = None
    omits: bool = False
    summaries: str = ""  # the event lines that stand for the omitted steps
    images: Sequence[str] = ()  # the files, of those from before it, that are still shown


@dataclass(frozen=True)
class ImageSupport:
    """Whether a Worker's model can see images, and how many. Other roles get none."""

    sees: bool
    most: int = MOST_IMAGES


@dataclass(frozen=True)
class Reader:
    """The model that a projection is for."""

    model: str
    preamble: str = ""  # the system text and tools that come before it
    image_support: ImageSupport | None = None


@dataclass(frozen=True)
class History:
    steps: Sequence[Step]  # the brief if there is one, then the window's steps; every call has its result
    has_brief: bool
    window: Window
    rebuilt_at: int  # the id of the step that recorded `window`


NO_HISTORY = History([], False, Window(), 0)


@dataclass(frozen=True)
class Projection:
    messages: list[ChatMessage]
    tokens: int
    rebuilt: Window | None  # to be recorded with the reply
    images: int = 0  # its parts of the type `image`, which name a file and have yet to be filled in


def project(history: History, events: str, reader: Reader, budget: int) -> Projection:
    """Return the request for `history` followed by new `events`: within the budget, or else as small as it gets."""
    brief, rest = _parts(history, events)
    projection = _measured(_render(brief, rest, history.window, history.rebuilt_at, reader), None)
    most = reader.image_support.most if reader.image_support else 0
    if projection.tokens <= budget and projection.images <= most:
        return projection
    shown = [(step, file) for step in (*brief, *rest) for file in _shown(step, history.window, history.rebuilt_at)]
    room = min(most // 2, budget // 2 // IMAGE_TOKENS)
    for window in _smaller_windows(brief, rest, budget, history.window.omits):
        within = [file for step, file in shown if step in brief or step.id >= window.start]
        newest = within[-room:] if room and window.clip != _SHORTEST_CLIP else []
        projection = rebuilt(history, events, reader, replace(window, images=newest))
        if projection.tokens <= budget - (budget // 10 if window.omits else 0):
            break
    return projection


def summary_room(projection: Projection, budget: int) -> int:
    return min(budget // 5, budget - projection.tokens)


def rebuilt(history: History, events: str, reader: Reader, window: Window) -> Projection:
    """Return the request that begins this window."""
    brief, rest = _parts(history, events)
    kept = [step for step in rest if step.id >= window.start]
    return _measured(_render(brief, kept, window, (rest or brief)[-1].id + 1, reader), window)


def without_reasoning(history: History, events: str, reader: Reader) -> Projection:
    """Return a rebuilt request that keeps every step, and so drops only the reasoning."""
    brief, rest = _parts(history, events)
    shown = [file for step in (*brief, *rest) for file in _shown(step, history.window, history.rebuilt_at)]
    return rebuilt(history, events, reader, replace(history.window, images=shown))


def afresh(history: History, events: str, reader: Reader) -> Projection:
    """Return a rebuilt request that keeps only the brief and the new events."""
    return rebuilt(history, events, reader, Window(_parts(history, events)[1][-1].id, omits=True))


def has_reasoning(message: ChatMessage) -> bool:
    calls = message.get("tool_calls") or []
    return bool(message.keys() - _PLAIN_KEYS) or any(call.keys() - _PLAIN_KEYS for call in calls)


class Digest:
    """A running hash of a request. Claude refuses a thinking block if anything before it has changed."""

    def __init__(self, reader: Reader) -> None:
        self._hash, self._count = hashlib.sha256(f"{reader.model}\n{reader.preamble}".encode()), 0

    def of(self, messages: Sequence[ChatMessage]) -> str:
        """Return the hash of the messages, which must begin with those of the previous call."""
        for message in messages[self._count :]:
            self._hash.update(_AS_JSON(message).encode())
        self._count = len(messages)
        return self._hash.hexdigest()[:16]


def _measured(messages: list[ChatMessage], window: Window | None) -> Projection:
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    images = sum(part["type"] == "image" for part in parts)
    return Projection(messages, size(messages) + images * IMAGE_TOKENS, window, images)


def _parts(history: History, events: str) -> tuple[list[Step], list[Step]]:
    steps = list(history.steps)
    if events:
        steps.append(Step(id=max(history.rebuilt_at, steps[-1].id if steps else 0) + 1, type="events"))
        steps[-1].content = events
    return (steps[:1], steps[1:]) if history.has_brief else ([], steps)


def _smaller_windows(brief: list[Step], rest: list[Step], budget: int, omits: bool) -> Iterator[Window]:
    """Yield ever smaller windows: recent whole steps, then their texts shortened, then new events alone."""
    groups = _groups(rest)
    unanswered = 1 if rest and rest[-1].type == "events" else 0
    # A Worker has yet to read its last results. The Router's only say that its calls were carried out,
    # unless it recalled something.
    unread = bool(brief) or any(step.source == "recall" for group in groups[-2:] for step in group)
    keep = min(len(groups), max(1, unanswered + unread))
    room = budget // 2 - sum(weight(step) for group in (brief, *groups[len(groups) - keep :]) for step in group)
    while keep < len(groups) and (room := room - sum(map(weight, groups[-keep - 1]))) >= 0:
        keep += 1

    def window(count: int, limit: int | None) -> Window:
        start = groups[-count][0].id if count else (rest or brief)[-1].id + bool(rest)
        return Window(start, limit, omits or count < len(groups))

    yield window(keep, None)
    limit = budget * 3
    while limit > _SHORTEST_CLIP:
        limit = max(limit * 2 // 3, _SHORTEST_CLIP)
        yield window(keep, limit)
    yield window(unanswered, _SHORTEST_CLIP)


def _groups(steps: list[Step]) -> list[list[Step]]:
    """Group each reply with the events before it and the results after it. A group is kept or left out whole."""
    groups: list[list[Step]] = []
    for step in steps:
        follows_events = step.type == "reply" and groups and groups[-1][-1].type == "events"
        if step.type == "result" or follows_events:
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def _render(brief: list[Step], rest: list[Step], window: Window, rebuilt_at: int, reader: Reader) -> list[ChatMessage]:
    messages: list[ChatMessage] = []
    call_ids: Iterator[str] = iter(())
    image_support, digest, used_ids = reader.image_support, Digest(reader), set[str]()
    current = _without_repeats([step for step in rest if step.type == "events" and step.id < rebuilt_at])

    def is_native(reply: Step) -> bool:
        """Return whether a reply's reasoning and call ids still hold: only for the same model and context."""
        data, ids = reply.data, {call["id"] for call in reply.data["calls"]}
        if reply.id < rebuilt_at or data["model"] != reader.model or ids & used_ids:
            return False
        used_ids.update(ids)
        reasons = data["reasoning"].keys() - {INNER_TEXT} or any(call["reasoning"] for call in data["calls"])
        return not reasons or data.get("context") == digest.of(messages)

    def say(lines: str) -> None:
        if not messages or messages[-1]["role"] != "user":  # some providers refuse two in a row
            messages.append({"role": "user", "content": lines})
        elif isinstance(messages[-1]["content"], list):
            messages[-1]["content"].append({"type": "text", "text": lines})
        else:
            messages[-1]["content"] += "\n" + lines

    def tell(step: Step, limit: int | None) -> None:
        say(_clip_lines(current.get(step.id, step.content), limit))
        shown, sees = _shown(step, window, rebuilt_at), image_support and image_support.sees
        for path, file in (image for images in _images(step.content) if image_support for image in images):
            if not (sees and file in shown):
                say(unseen(path, "it is left out here" if sees else "you can't see images"))
                continue
            say(json_line(new_event("image", file=path)))
            if isinstance(text := messages[-1]["content"], str):
                messages[-1]["content"] = [{"type": "text", "text": text}]
            messages[-1]["content"].append({"type": "image", "file": file, "path": path})

    for step in brief:
        tell(step, window.clip)
    if window.omits:
        say(window.summaries or _OMITTED)
    for step in rest:
        old = step.id < rebuilt_at
        limit = window.clip if old else None
        if step.type == "events":
            tell(step, limit)
        elif step.type == "reply":
            messages.append(_assistant(step, limit, native=is_native(step)))
            call_ids = iter([call["id"] for call in messages[-1].get("tool_calls", [])])
        else:
            content = _clip_json(step.content, limit) or "(empty)"
            messages.append({"role": "tool", "tool_call_id": next(call_ids), "content": content})
    return messages


def _without_repeats(steps: list[Step]) -> dict[int, str]:
    """Return each step's events, less the Router's lines of overview that a later step repeats or brings up to date."""
    texts, later = {}, set[str]()
    for step in reversed(steps):
        lines = step.content.split("\n")
        subjects = [found[0] if (found := _SUBJECT.match(line)) else None for line in lines]
        texts[step.id] = "\n".join(line for line, subject in zip(lines, subjects, strict=True) if subject not in later)
        later.update(filter(None, subjects))
    return texts


def unseen(path: str, cause: str) -> str:
    return json_line(new_event("image", file=path, text=f"Not shown: {cause}. If it matters, say so."))


def _images(lines: str) -> list[list[tuple[str, str]]]:
    """Return the path and file of each trigger's images. Users' text can't match, since its quotes are escaped."""
    events = (json.loads(line) for line in lines.split("\n") if line.startswith(_WITH_IMAGES) and '"images": {' in line)
    return [list(event.get("images", {}).items()) for event in events]


def _showable(lines: str) -> list[str]:
    return [file for images in _images(lines) for _, file in images[:IMAGES_OF_TRIGGER]]


def _shown(step: Step, window: Window, rebuilt_at: int) -> list[str]:
    files = _showable(step.content) if step.type == "events" else []
    return [file for file in files if step.id >= rebuilt_at or file in window.images]


def _assistant(step: Step, limit: int | None, *, native: bool) -> ChatMessage:
    def tool_call(index: int, call: Call) -> dict[str, Any]:
        function = {"name": call.name, "arguments": _clip_json(call.arguments, limit)}
        plain_id = f"{(step.id * 4096 + index) % 16**9:09x}"  # nine letters and digits suit every provider
        reasoning = call.reasoning if native else {}
        return {"id": call.id if native else plain_id, "type": "function", "function": function, **reasoning}

    text = clip(step.content, limit) if limit else step.content
    calls = [tool_call(index, call) for index, call in enumerate(calls_of(step.data))]
    body = {"content": text or None, "tool_calls": calls} if calls else {"content": text or "(no reply)"}
    reasoning = {key: value for key, value in step.data["reasoning"].items() if native and key != INNER_TEXT}
    return {"role": "assistant", **body, **reasoning}


def _clip_lines(lines: str, limit: int | None) -> str:
    return lines if limit is None else "\n".join(_clip_json(line, limit) for line in lines.split("\n"))


def _clip_json(text: str, limit: int | None) -> str:
    """Shorten a text; of a JSON object, shorten the values, so that it stays one."""
    if limit is None or len(text) <= limit:
        return text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        return clip(text, limit)
    return json_line({key: clip(item, limit) if isinstance(item, str) else item for key, item in value.items()})


def weight(step: Step) -> int:
    calls = step.data["calls"] if step.type == "reply" else []
    content = weight_of(step.content) if step.type == "events" else tokens(step.content)
    return _MESSAGE_TOKENS + content + sum(32 + tokens(call["arguments"]) for call in calls)


def weight_of(events: str) -> int:
    """Return the tokens of these event lines and their images."""
    return tokens(events) + IMAGE_TOKENS * len(_showable(events))


def size_of(lines: str) -> int:
    """Return the tokens that these event lines add to a request."""
    return size([{"role": "user", "content": lines}])


def size(messages: list[ChatMessage]) -> int:
    return sum(_MESSAGE_TOKENS + tokens(_AS_JSON(message)) for message in messages)
