"""How often a search finds a question's evidence in LoCoMo's long conversations, through a real service.

LoCoMo is by Maharana, Lee, Tulyakov, Bansal, Barbieri and Fang (2024), at github.com/snap-research/locomo.
"""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from nightdesk.bench import service
from nightdesk.bench.memory import searches
from nightdesk.bench.model import ScriptedModel
from nightdesk.bench.results import Figure, Row, Run, Table, verdict
from nightdesk.shared.base.errors import UserError

_RESULTS = 5
_TUNED_ON = 7  # the first conversations. The ranking was chosen without the others
_TARGET = 70
_KINDS = {1: "Several turns", 2: "About time", 3: "Needs outside knowledge", 4: "One turn", 5: "False premise"}
_NOTE = (
    f"A hit: one of the first {_RESULTS} results is a turn that the question lists as evidence. A result is one turn. "
    "Questions that list no turn are left out."
)


@dataclass(frozen=True)
class Turn:
    id: str
    session: str
    speaker: str
    text: str


@dataclass(frozen=True)
class Question:
    text: str
    kind: int
    evidence: frozenset[str]


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    questions: list[Question]


def read(file: Path) -> list[Conversation]:
    """Read the data set: a zip file with a JSON file for each conversation, or one JSON list of them."""
    try:
        if not zipfile.is_zipfile(file):
            listed = json.loads(file.read_bytes())
        else:
            with zipfile.ZipFile(file) as packed:
                names = sorted(name for name in packed.namelist() if re.search(r"(^|/)\w+\.json$", name))
                listed = [json.loads(packed.read(name)) for name in names]
        found = [_conversation(each.get("conversation", each), each["qa"]) for each in listed]
    except (ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise UserError(f"{file} is not LoCoMo's locomo10.zip or locomo10.json ({type(error).__name__})") from None
    if not (found and all(each.questions for each in found)):
        raise UserError(f"{file} needs conversations, each with a question that lists its evidence")
    return found


def _conversation(sessions: Mapping[str, Any], asked: Sequence[Mapping[str, Any]]) -> Conversation:
    names = sorted((name for name in sessions if re.fullmatch("session_[0-9]+", name)), key=lambda name: int(name[8:]))
    turns = [Turn(one["dia_id"], name, one["speaker"], one["text"]) for name in names for one in sessions[name]]
    known = frozenset(turn.id for turn in turns)
    questions = (
        Question(one["question"], one["category"], known & set(re.findall(r"D\d+:\d+", " ".join(one["evidence"]))))
        for one in asked
    )
    return Conversation(turns, [question for question in questions if question.evidence])


def measure(run: Run, conversations: Sequence[Conversation], embedding: str) -> list[Table]:
    conversations = conversations[: run.scaled(len(conversations))]
    words, both = (list(_play(run, conversations, model)) for model in (None, embedding))
    asked = [(index, question) for index, each in enumerate(conversations) for question in each.questions]
    groups = {
        f"The first {_TUNED_ON} conversations": [index < _TUNED_ON for index, _ in asked],
        "The others": [index >= _TUNED_ON for index, _ in asked],
        "All": [True for _ in asked],
        **{name: [question.kind == kind for _, question in asked] for kind, name in _KINDS.items()},
    }
    rows: list[Row] = []
    for name, among in groups.items():
        if any(among):
            shares = [Figure([100 * sum(map(min, arm, among)) / sum(among)], "%") for arm in (words, both)]
            target = "" if name in _KINDS.values() else verdict(shares[1], _TARGET, at_least=True)
            rows.append([name, f"{sum(among):,}", *shares, target])
    columns = ["", "Questions", "By words", "By words and meaning", "Target"]
    return [Table(f"Finding LoCoMo's evidence, with {embedding}", columns, rows, _NOTE)]


def _play(run: Run, conversations: Sequence[Conversation], embedding: str | None) -> Iterator[bool]:
    """Yield whether each question was a hit. Each conversation has a space, and each of its sessions a thread."""
    with ScriptedModel(lambda request: "Nothing to do.", keep=False) as model:
        settings = searches.settings(embedding) | {"router__sender_per_minute": 100_000, **service.on_model(model.url)}
        with service.running(run.folder / ("meaning" if embedding else "words"), settings) as running:
            http = service.ready(running).http
            for number, conversation in enumerate(conversations, 1):
                run.progress(f"Conversation {number}, by {embedding or 'words'}")
                space = f"private:locomo-{number}"
                turns = {_say(http, space, turn): turn.id for turn in conversation.turns}
                service.until(lambda: not http.get("/v1/status").json()["pending_triggers"], "the Router")
                searches.wait_for_index(running, by_meaning=bool(embedding))
                for question in conversation.questions:
                    hits = searches.search(http, question.text, bool(embedding), space=space, limit=_RESULTS)
                    yield any(turns.get(hit["id"]) in question.evidence for hit in hits)


def _say(http: httpx.Client, space: str, turn: Turn) -> str:
    sent = {"space": space, "thread": turn.session, "sender": turn.speaker, "text": f"{turn.speaker}: {turn.text}"}
    return str(http.post("/v1/triggers", json=sent | {"addressed": False}).raise_for_status().json()["id"])
