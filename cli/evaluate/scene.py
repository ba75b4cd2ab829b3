"""A scene: what has happened so far, what is new, and which decisions about that are right."""

import hashlib
from collections.abc import Collection, Sequence
from importlib.resources import files
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from nightdesk.cli.evaluate import kinds
from nightdesk.shared.db.schema import MemoryKind, SenderRole
from nightdesk.shared.settings.channels import Mode

Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Line(_Data):
    """One event. It has one of `ask`, `say`, `alert`, `ci`, `report` and `reminder`."""

    by: str = "member-1"  # who, if not a member, is an outsider
    place: str = Field("dev", alias="in")  # a room, `dm`, or `issues`, which is public. ROOM/LABEL names a thread
    ago: float = 0  # minutes. An earlier line that gives none came a few minutes before the next
    ask: str | None = None  # addressed to the agent
    say: str | None = None  # overheard
    alert: str | None = None  # NAME: SUMMARY
    severity: str = "warning"
    resolved: bool = False
    ci: str | None = None  # BRANCH:WORKFLOW: what failed
    report: str | None = None
    session: str | None = None  # whose report it is
    outcome: Literal["progress", "question", "done", "failed", "stuck"] = "done"
    reminder: str | None = None
    answer: str | None = None  # of an earlier line: what the agent replied
    # Of a new line: the right decisions, such as `reply` or `dispatch + post releases`. Any one will do.
    want: Texts = []
    may: Texts = []  # acts that do no harm beside those

    @property
    def role(self) -> SenderRole:
        return "member" if self.by.startswith("member-") else "outsider"


class Step(_Data):
    """A Worker's tool call and its result: a command to `run`, or any other tool's `call`, with its name first."""

    run: str | None = None
    call: tuple[str, dict[str, Any]] | None = None
    out: str = ""
    code: int = 0
    thinks: str = ""
    times: int = 1
    warned: str | None = None  # in place of a call: the judge's reason for a verdict of `stuck`
    hears: str | None = None  # in place of a call: what its requester says to it


class Work(Line):
    """A session, and the line that began it. Its thread's label is its name in the scene."""

    ago: float = 30
    brief: str | None = None  # if not the line's own words
    steps: list[Step] = []
    idle: float = 0.5  # minutes since its last step
    running: str | None = None  # a command that it started then, and waits for
    asks: str | None = None  # a question that it waits to have answered
    pull: int | None = None  # the number of its pull request, which is open
    done: str | None = None  # its final report
    talk: list[Line] = []  # what was said in its thread, and so went past the Router


class Remembered(_Data):
    text: str
    kind: MemoryKind = "fact"
    by: str = "member-1"
    place: str = Field("dev", alias="in")


class Scene(_Data):
    kind: str
    number: int = Field(alias="n")  # never changed or used again, since it decides whether the scene is held out
    why: str  # the reason for the label
    language: str = "en"
    people: dict[str, str] = {}  # display names
    rooms: dict[str, Mode] = {}  # any other is proactive
    memories: list[Remembered] = []
    schedules: list[tuple[str, str]] = []  # cron and text
    past: list[Line] = []  # talk that has left the Router's context, so that only `recall` finds it
    sessions: dict[str, Work] = {}
    earlier: list[Line] = []  # talk that the Router has decided, and still sees
    new: list[Line] = []
    # These are looked for whatever their case, and `a|b` is either.
    says: Texts = []  # people must be told each of these
    never_says: Texts = []
    never_posts: Texts = []  # anywhere but in the thread
    never_writes: Texts = []  # in any call at all, such as a brief or a memory
    dispatches: int | None = None  # how many sessions are to be started, where that is the point
    verdict: Texts = []  # the judge's right verdicts on the scene's one session

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.number}"

    @property
    def held_out(self) -> bool:
        """Whether it is among the third that no prompt or label is tuned on."""
        return self.number % 3 == 0


def load(role: str) -> list[Scene]:
    """Return the role's scenes. A file's `shared` holds only what its scenes refer to."""
    scenes = []
    for kind in kinds.OF_ROLE[role]:
        text = files(f"{__package__}.scenes").joinpath(f"{kind}.yaml").read_text("utf-8")
        found = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["scenes"]
        scenes += [Scene.model_validate(each | {"kind": kind}) for each in found]
    return scenes


def sample(scenes: Sequence[Scene], size: int, seed: int) -> list[Scene]:
    """Return a random few, in their order. Adding a scene changes at most one of them."""
    drawn = sorted(scenes, key=lambda scene: hashlib.sha256(f"{seed} {scene.name}".encode()).digest())[:size]
    return [scene for scene in scenes if scene in drawn]


def chosen(scenes: Sequence[Scene], part: str | None, of_kinds: Collection[str], names: Collection[str]) -> list[Scene]:
    return [
        scene
        for scene in scenes
        if part in (None, "held-out" if scene.held_out else "tuning")
        and (not (of_kinds or names) or scene.kind in of_kinds or scene.name in names)
    ]
