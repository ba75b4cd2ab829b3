"""A thinker's `traj` command."""

import json
import re
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError
from sqlalchemy import ColumnElement, select

from nightdesk.router.agent_files.thinkers.scripts import line
from nightdesk.router.agent_files.thinkers.words import Arguments
from nightdesk.router.intake.incoming import MAX_TEXT_CHARS
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import StreamStep, Thinker
from nightdesk.shared.domain.history import stream

MOST_BYTES = 8 * 2**20  # that one command prints


def append(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    fields = _fields(words)
    if len(line(fields)) > MAX_TEXT_CHARS:
        raise UserError(f"a step holds at most {MAX_TEXT_CHARS:,} characters")
    kind, source, content = fields.pop("type", ""), fields.pop("source", thinker.name), fields.pop("content", "")
    if not (isinstance(kind, str) and re.fullmatch(r"\S{1,64}", kind) and isinstance(source, str)):
        raise UserError("a step needs a `type` of one word, such as thought, and its `source` must be text")
    others = {key: value for key, value in fields.items() if key not in ("step_id", "ts")}
    if not isinstance(content, str):
        others["content"], content = content, line(content)
    step = stream.append(tx, kind, source, content, others)
    step.trajectory, step.thinker, step.hops = words.traj, thinker.name, thinker.hops
    return step.ref


def _fields(words: Arguments) -> dict[str, Any]:
    if wrong := next((field for field in words.field if "=" not in field), None):
        raise UserError(f"--field takes NAME=VALUE, not {headline(wrong, 40)}")
    if words.field:
        return dict(clean(field).split("=", 1) for field in words.field)
    try:
        fields = TypeAdapter(dict[str, JsonValue]).validate_json(words.input())
        json.dumps(fields, allow_nan=False)
    except (ValidationError, ValueError):
        raise UserError("give --field NAME=VALUE, or one JSON object on standard input") from None
    return fields


def tail(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    return _lines(tx, _chosen(words), min(max(words.n, 0), MOST_BYTES))


def cat(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    return _lines(tx, _chosen(words), None)


def search(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    words.traj, text = stream.ROOT, words.text_or_input().strip()
    return _lines(tx, _chosen(words) & StreamStep.content.icontains(text, autoescape=True), None)


def last(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    step = _lines(tx, _chosen(words), 1)
    if not (step and words.field):
        return step
    value = json.loads(step).get(words.field[0], "")
    return value if isinstance(value, str) else line(value)


def show(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    return line(stream.view(find(tx, words.id)))


def count(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    return str(tx.count(StreamStep, _chosen(words)))


def exists(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    if words.traj != stream.ROOT and not stream.recent(tx, 1, of=words.traj):
        raise UserError(f"there is no trajectory {words.traj}")
    return ""


def find(tx: Tx, ref: str) -> StreamStep:
    if (step := tx.find(StreamStep, ref)) is None:
        raise UserError(f"there is no step {headline(ref, 40)}")
    return step


def _chosen(words: Arguments) -> ColumnElement[bool]:
    chosen: ColumnElement[bool] = StreamStep.trajectory == words.traj
    return chosen & StreamStep.type.in_(words.type.split(",")) if words.type else chosen


def _lines(tx: Tx, chosen: ColumnElement[bool], most: int | None) -> str:
    query = select(StreamStep).where(chosen).order_by(StreamStep.id.desc()).limit(most)
    lines, size = [], 0
    for step in tx.scalars(query.execution_options(yield_per=200)):
        lines.append(line(stream.view(step)))
        if (size := size + len(lines[-1].encode())) > MOST_BYTES:
            raise UserError(f"that is more than {MOST_BYTES // 2**20} MiB of steps. Use `traj tail -n`, or --type")
    return "\n".join(reversed(lines))
