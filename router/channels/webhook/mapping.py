"""Turns a webhook's JSON into triggers, by the JMESPath expressions in its settings."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.resources import files
from typing import Any

import jmespath
from jmespath import functions
from jmespath.exceptions import JMESPathError

from nightdesk.router.channels.base import UnreadableError
from nightdesk.router.channels.payloads import MAX_NOTICE_CHARS, digest, field_lines, json_value, notice, thread_name
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.text import clip, headline
from nightdesk.shared.domain.work.inbox import NEWS
from nightdesk.shared.settings.channels import OPEN, Webhook

SOURCE = "webhook"
MOST_EVENTS = 1000  # in one list


def presets() -> dict[Any, dict[str, Any]]:
    return tomllib.loads(files(__package__).joinpath("presets.toml").read_text("utf-8"))


def with_preset(given: Webhook) -> Webhook:
    return Webhook(**(presets()[given.preset] if given.preset else {}) | given.model_dump(exclude_unset=True))


def read(name: str, hook: Webhook, payload: bytes, headers: Mapping[str, str]) -> list[Incoming]:
    """Return a trigger for the body, or for each item if it is a list. `headers` has lower-case names."""
    body = json_value(payload)
    events = body if isinstance(body, list) else [body]
    if len(events) > MOST_EVENTS:
        raise UnreadableError(f"The body lists {len(events)} events, and the limit is {MOST_EVENTS}")
    options = jmespath.Options(custom_functions=_Functions(headers))
    try:
        return [_Event(name, hook, event, options).trigger() for event in events]
    except RecursionError:
        raise UnreadableError("The body is nested too deeply") from None


class _Functions(functions.Functions):
    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers

    @functions.signature({"types": ["string"]})
    def _func_header(self, name: str) -> str | None:
        return self._headers.get(name.lower())


class _UnmatchedError(Exception):
    def __init__(self, setting: str, fault: str = "matches nothing") -> None:
        self.setting, self.fault = setting, fault


class _Event:
    def __init__(self, name: str, hook: Webhook, body: object, options: jmespath.Options) -> None:
        self._name, self._hook, self._body, self._options = name, hook, body, options
        self._notice = partial(notice, source=SOURCE, kind="alert", sender=f"{SOURCE}:{name}", space=hook.space)

    def trigger(self) -> Incoming:
        try:
            if self._hook.when and not self._holds("when"):
                # Its body is not kept, since `when` may be what keeps it from the space.
                return self._dropped("unwanted", self._names("when", "does not hold"))
            return self._mapped()
        except _UnmatchedError as error:
            if error.setting == "when":  # the library's error quotes the body
                return self._dropped("unmatched", self._names("when", "fails"))
            body = json.dumps(self._body, ensure_ascii=False)
            return self._dropped("unmatched", f"{self._names(error.setting, error.fault)}\n{body}")

    def _mapped(self) -> Incoming:
        hook = self._hook
        if not (text := "\n".join(_lines(self._search("text")))):
            raise _UnmatchedError("text")
        mode = hook.mode or ("investigate" if hook.page and self._holds("page") else "proactive")
        return self._notice(
            thread=thread_name("/".join([self._name, *(self._parts("thread") if hook.thread else [])])),
            text=clip(text, MAX_NOTICE_CHARS),
            key=digest(self._name, self._parts("key")) if hook.key else None,
            status=self._status(None if mode == "investigate" else NEWS) if hook.status else None,
            policy=OPEN.model_copy(update={"mode": mode}),
        )

    def _status(self, otherwise: str | None) -> str | None:
        word = " ".join(self._parts("status")).casefold()
        meanings = {"resolved": self._hook.resolved, "firing": self._hook.firing}
        return next((status for status, words in meanings.items() if word in map(str.casefold, words)), otherwise)

    def _dropped(self, reason: str, text: str) -> Incoming:
        # On a thread of its own: a trigger with no mapping must not change the mode of a real one.
        return self._notice(thread=f"{self._name} (dropped)", text=text, drop=reason)

    def _names(self, setting: str, fault: str) -> str:
        return f"webhooks.{self._name}.{setting} {fault}: {' '.join(getattr(self._hook, setting).split())}"

    def _search(self, setting: str) -> Any:
        try:
            return jmespath.search(getattr(self._hook, setting), self._body, self._options)
        except (JMESPathError, TypeError, ValueError, OverflowError) as error:  # from comparing or converting values
            raise _UnmatchedError(setting, f"fails ({headline(str(error), 200)})") from None

    def _holds(self, setting: str) -> bool:
        """As in JMESPath, where 0 is true."""
        found = self._search(setting)
        return found is not False and found not in (None, "", [], {})

    def _parts(self, setting: str) -> list[str]:
        """Every part of a list has to match. With one left out, different events would pass for the same."""
        parts = [_word(part) for part in _flat(self._search(setting))]
        if not (parts and all(parts)):
            raise _UnmatchedError(setting)
        return parts


def _flat(value: object) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _flat(item)
    else:
        yield value


def _word(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _lines(value: object, *, is_top: bool = True) -> list[str]:
    """An object gives a line for each field, and a list for each item. An inner list of values is one line."""
    if isinstance(value, dict):
        return field_lines({name: each for name, each in value.items() if each != []}, MAX_NOTICE_CHARS)
    if isinstance(value, list) and (is_top or any(isinstance(item, list | dict) for item in value)):
        return [line for item in value for line in _lines(item, is_top=False)]
    return [line] if (line := " ".join(filter(None, map(_word, _flat(value))))) else []
