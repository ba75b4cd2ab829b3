"""Splits a trajectory's steps into labelled pieces for a person to read."""

import json
import re
from dataclasses import dataclass
from typing import Any

from nightdesk.shared.db.schema import Step
from nightdesk.shared.model.replies import calls_of

_ENDED = re.compile(r"j\d+ (exited|stopped|timed_out|unknown)( with code (?P<code>\d+))?(, [ ,\w]+)?(\n|$)")


@dataclass(frozen=True)
class Piece:
    label: str
    text: str
    style: str = "prose"  # or code, quiet, or bad for code that failed


def pieces(step: Step) -> list[Piece]:
    if step.type == "events":
        return [_event(json.loads(line)) for line in step.content.split("\n")]
    if step.type == "reply":
        thought = [Piece("model", step.content)] if step.content else []
        return thought + [_call(call.name, json.loads(call.arguments)) for call in calls_of(step.data)]
    if step.type == "result":
        return [_result(step.content)]
    return [Piece(step.source, step.content, "prose" if step.source == "watchdog" else "quiet")]


def _event(event: dict[str, Any]) -> Piece:
    if event["kind"] == "job":
        ending = f"exit {event['exit_code']}" if event["state"] == "exited" else event["state"].replace("_", " ")
        output = str(event["output"] or "(no output)")
        return Piece(f"{event['job']} {ending}", output, "bad" if event["exit_code"] != 0 else "code")
    who = event.get("sender") or event.get("from") or event.get("session") or event["kind"]
    said = "trigger" in event or event["kind"] in ("steer", "child", "brief")
    return Piece(who, event.get("text") or _fields(event), "prose" if said else "quiet")


def _call(name: str, arguments: dict[str, Any]) -> Piece:
    if isinstance(command := arguments.get("command"), str):
        return Piece(name, f"$ {command}", "code")
    if name in ("finish", "report") and isinstance(arguments.get("text"), str):
        return Piece(f"{name} {arguments.get('outcome', '')}", arguments["text"])
    return Piece(name, _fields(arguments), "code")


def _result(content: str) -> Piece:
    if ended := _ENDED.match(content):
        label = ended[0].strip().replace("exited with code", "exit").replace("_", " ")
        return Piece(label, content[ended.end() :] or "(no output)", "code" if ended["code"] == "0" else "bad")
    # Older trajectories hold a command's result as its event.
    try:
        return _event(json.loads(content)) if content.startswith('{"kind": "job"') else _plain(content)
    except (ValueError, KeyError, AttributeError, RecursionError):  # a file that only looks like a job's result
        return _plain(content)


def _plain(content: str) -> Piece:
    return Piece("result", content, "bad" if content.startswith("Error: ") else "code" if "\n" in content else "quiet")


def _fields(values: dict[str, Any]) -> str:
    shown = {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in values.items()}
    return "\n".join(f"{key}: {value}" for key, value in shown.items() if key != "kind")
