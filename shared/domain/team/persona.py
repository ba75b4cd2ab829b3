"""A role's system text: the built-in one under the agent's name, then what the team has written in prompts/."""

from collections.abc import Mapping
from dataclasses import replace

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import AgentFile
from nightdesk.shared.domain.team import agent_files
from nightdesk.shared.model.models import CostEstimator, Models, Prompt

MAX_CHARS = 4000  # of each file, since every call pays for it
_KEPT = 3  # earlier texts. The team, peers and other outsiders each have their own
PERSONA, ROUTER, WORKER = "prompts/persona.md", "prompts/router.md", "prompts/worker.md"
PEERS = "prompts/peers.md"  # all that a peer's task gets of the team's text
FILES = {"router": (PERSONA, ROUTER), "worker": (PERSONA, WORKER)}
_HEADINGS = {PERSONA: "Your persona", ROUTER: "The team's instructions", WORKER: "The team's instructions"}
_HEADINGS[PEERS] = "Your persona"
_FOR_A_PEER = """
# Working for another agent

The `outsider` here is another agent, which the team lets give you tasks. So do what it asks, as far as you can here. \
Each thread is one task, and the last thing said there is its result. Only a Worker's question keeps a task open. \
It is no member: it can approve nothing, and have nothing posted, scheduled or remembered.
"""

Changes = Mapping[str, str | None]  # each path's new text, or None where the file is deleted


def added(tx: Tx, role: str, changes: Changes | None = None) -> str:
    """Return the team's text that follows the built-in one. A public space's turn sees none of their files."""
    if tx.audience and not tx.audience.sees(spaces.TEAM) and any(map(spaces.peer_in, tx.audience.spaces)):
        with tx.everywhere():
            return _FOR_A_PEER + _sections({PEERS: agent_files.text(tx, PEERS)})
    texts = {path: agent_files.text(tx, path) for path in FILES[role]} | dict(changes or {})
    return _sections({path: texts[path] for path in FILES[role]})


def _sections(texts: Changes) -> str:
    bodies = {path: tidy(text or "")[:MAX_CHARS] for path, text in texts.items()}
    return "".join(f"\n# {_HEADINGS[path]}\n\n{body}\n" for path, body in bodies.items() if body)


def tidy(text: str) -> str:
    """Return the text with plain line endings, or "" if it has NULs: it was saved as UTF-16, and would be noise."""
    return "" if "\0" in text else text.removeprefix("\ufeff").replace("\r\n", "\n").strip()


def fault(path: str, text: str) -> str | None:
    if path in _HEADINGS and (length := len(tidy(text))) > MAX_CHARS:
        return f"{path} has {length:,} characters, and the limit is {MAX_CHARS:,}"
    return None


def problems(tx: Tx) -> list[str]:
    faults = []
    for path in (entry.path for entry in agent_files.files(tx, "prompts/")):
        if path in _HEADINGS:
            text = agent_files.text(tx, path) or ""
            misread = agent_files.encoding_fault(tx, path) or ("\0" in text and f"{path} is not text; save it as UTF-8")
            faults += [f"{misread}."] if misread else []
            faults += [f"{long}. The rest is left out."] if (long := fault(path, text)) else []
        elif (meant := path.lower().removesuffix(".txt").removesuffix(".md") + ".md") in _HEADINGS:
            faults.append(f"{path} is not read: it must be named {meant}.")
    return faults


class PromptBuilder:
    """Builds a role's prompt and cost estimator, once for each version of the team's text."""

    def __init__(self, models: Models, built_in: Prompt, name: str, choices: list[str] | None = None) -> None:
        self._models, self._choices = models, choices or []
        self._built_in = replace(built_in, system=built_in.system.replace("Nightdesk", name))
        self._made: dict[str, tuple[Prompt, CostEstimator]] = {}
        self._last: tuple[object, str] = None, ""  # the files' digests, and the team's text in them

    def read(self, tx: Tx, changes: Changes | None = None) -> tuple[Prompt, CostEstimator]:
        role = self._built_in.role
        version = [(entry.path, entry.digest) for entry in tx.rows(AgentFile, path=FILES[role])]
        if changes or (tx.audience and not tx.audience.sees(spaces.TEAM)):
            text = added(tx, role, changes)
        elif version == (last := self._last)[0]:
            text = last[1]
        else:
            self._last = version, (text := added(tx, role))
        if made := self._made.get(text):
            return made
        prompt = replace(self._built_in, system=self._built_in.system + text)
        estimators = {name: self._models.estimator(replace(prompt, choice=name)) for name in self._choices}
        made = prompt, replace(self._models.estimator(prompt), choices=estimators)
        self._made = dict(list(self._made.items())[-_KEPT:]) | {text: made}
        return made
