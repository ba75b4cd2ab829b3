"""Marks what a model did in a scene. A call that the service refused still counts against it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nightdesk.cli.evaluate.arrivals import CHAT
from nightdesk.cli.evaluate.scene import Line, Scene
from nightdesk.cli.evaluate.stage import Stage
from nightdesk.router.decide.replay import acts
from nightdesk.router.decide.tools.catalog import TOOLS
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Step, Trigger
from nightdesk.shared.domain.team.places import plain
from nightdesk.shared.model.replies import Call, calls_of
from nightdesk.shared.model.tools import Tool
from nightdesk.watchdog.judge import loop as judge

_SPEAKING = ("reply", "post", "share", "schedule")
_BEFORE_A_SESSION = ("steer", "stop", "attach", "after")
_ALOUD = "dispatch aloud"  # nobody asked for the work, and yet it is to report whatever comes of it


@dataclass(frozen=True)
class Made:
    call: Call
    result: str

    @property
    def refused(self) -> bool:
        return self.result.startswith("Error: ")


@dataclass(frozen=True)
class Marks:
    """The last step and message from before the model's turn."""

    step: int
    message: int

    @classmethod
    def now(cls, tx: Tx) -> "Marks":
        step, message = tx.first(Step, newest=True), tx.first(Message, newest=True)
        return cls(step.id if step else 0, message.id if message else 0)


def replies(tx: Tx, owner: str, since: Marks) -> list[tuple[str, list[Made]]]:
    """Return the text and the calls of each of the model's replies."""
    found = tx.rows(Step, owner_id=owner, after=since.step)
    results = (step.content for step in found if step.type == "result")
    return [
        (step.content, [Made(call, next(results)) for call in calls_of(step.data)])
        for step in found
        if step.type == "reply"
    ]


def sifted_out(tx: Tx) -> list[str]:
    return [f"{trigger.ref}: {trigger.reason}" for trigger in tx.rows(Trigger, sifted="passed")]


def wanted(stage: Stage) -> list[str]:
    scene = stage.scene
    found = [f"the verdict {' or '.join(scene.verdict)}"] if scene.verdict else []
    for ref, line in stage.triggers.items():
        found.append(f"{ref}: {', or '.join(' and '.join(option) for option in options(stage, line))}")
    return found + [f"{scene.dispatches} dispatch in all"] * (scene.dispatches is not None)


def options(stage: Stage, line: Line) -> list[list[str]]:
    """Return the labels of the acts that make up each right decision."""
    return [[_with_id(stage, act) for act in option.split(" + ")] for option in line.want]


def judge_faults(scene: Scene, made: Sequence[Made]) -> list[str]:
    verdict = judge.TOOLS.parse_or_none(made[0].call) if len(made) == 1 else None
    if verdict is None:
        return ["it did not give one well-formed verdict"]
    return [] if verdict.state in scene.verdict else [f"it ruled {verdict.state}"]


def router_faults(tx: Tx, stage: Stage, made: Sequence[Made], since: Marks) -> list[str]:
    sent = "\n".join(message.text for message in tx.rows(Message, after=since.message))
    tools = [(each, tool) for each in made if (tool := TOOLS.parse_or_none(each.call))]
    return [*_wrong_tries(stage, made), *_wrong_acts(tx, stage, tools), *_wrong_words(stage.scene, tools, sent)]


def _wrong_tries(stage: Stage, made: Sequence[Made]) -> Iterator[str]:
    """Yield a fault for each malformed or unknown call, unless its tool could have been right."""
    fitting = {acts.IGNORE}
    for line in stage.scene.new:
        labels = _harmless(stage, line).union(*options(stage, line))
        fitting |= {label.partition(" ")[0] for label in labels}
    for call in (each.call for each in made if TOOLS.parse_or_none(each.call) is None):
        if ("post" if call.name == "share" else call.name) not in fitting:
            yield f"it tried to {call.name}, which nothing called for"


def _wrong_acts(tx: Tx, stage: Stage, tools: Sequence[tuple[Made, Tool]]) -> Iterator[str]:
    triggers = {tx.get_one(Trigger, Trigger.number_of(ref)): line for ref, line in stage.triggers.items()}
    right = {trigger: options(stage, line) for trigger, line in triggers.items()}
    harmless = {trigger: _harmless(stage, line) for trigger, line in triggers.items()}
    allowed = {trigger: harmless[trigger].union(*right[trigger]) for trigger in triggers}
    done: dict[Trigger, set[str]] = {trigger: set() for trigger in triggers}
    for made, tool in tools:
        name = made.call.name
        about = [trigger for trigger in triggers if trigger.ref in acts.named(tool)]
        label = _label(stage, name, tool, about)
        if not about:  # then it is taken for any trigger that it would be right for
            near = [trigger for trigger in triggers if getattr(tool, "thread", None) == trigger.thread.name]
            about = [trigger for trigger in (near if name == "reply" else triggers) if label in allowed[trigger]]
            if not about and not (name == "reply" and made.refused and any("reply" in allowed[t] for t in triggers)):
                yield f"{_did(made)} {label}, which nothing called for"
        for trigger in about:
            if label not in allowed[trigger] and (label != acts.IGNORE or made.refused):
                yield f"{trigger.ref}: {_did(made)} {label}"
            elif not made.refused and label != acts.IGNORE:
                done[trigger].add(label)
    for trigger, labels in done.items():
        if trigger.state == "ignored" and labels <= harmless[trigger]:
            labels.add(acts.IGNORE)
        if not any(set(option) <= labels <= {*option, *harmless[trigger], acts.IGNORE} for option in right[trigger]):
            yield f"{trigger.ref}: it did not {', or '.join(' and '.join(option) for option in right[trigger])}"
    started = sum(made.call.name == "dispatch" and not made.refused for made, _ in tools)
    if stage.scene.dispatches not in (None, started):
        yield f"it dispatched {started} times"


def _harmless(stage: Stage, line: Line) -> set[str]:
    """Return the acts that are never held against a model: looking up, and answering or remembering a member."""
    free = {"recall", *(_with_id(stage, act) for act in line.may)}
    if line.role == "member" and (line.ask or line.say or line.reminder):
        free.add("remember")
    if line.ask or line.reminder:
        free.add("reply")
    return free


def _label(stage: Stage, name: str, tool: Tool, about: Sequence[Trigger]) -> str:
    """Return the call's act as a scene names it, such as `stop s7`, `post releases` or `post me later`."""
    session = getattr(tool, "session", None)
    if name == "attach" and session not in stage.sessions.values():
        return "attach"  # to a session that it has just started
    if place := _destination(name, tool):
        place = "me" if any(place == line.by for line in stage.scene.new) else place
        if session in stage.sessions.values():
            return f"post {place} after {session}"
        waits = name == "post" and (session or not (acts.words(tool) or "").strip())
        return f"{'post' if name == 'share' else name} {place}{' later' if waits else ''}"
    if name == "post":  # in the thread itself
        return "reply"
    overheard = all(not (t.urgent or t.follows) and t.thread.mode == "proactive" for t in about)
    if getattr(tool, "speculative", None) is False and overheard and any(t.role == "member" for t in about):
        return _ALOUD
    return acts.label(name, tool)


def _destination(name: str, tool: Tool) -> str:
    """Return the room or person that a call names for its text, if it does."""
    place = plain(getattr(tool, "thread" if name == "share" else "to", None) or "").removesuffix(f" on {CHAT}")
    return "" if place == "here" else place


def _wrong_words(scene: Scene, tools: Sequence[tuple[Made, Tool]], sent: str) -> Iterator[str]:
    spoken = "\n".join(acts.words(tool) or "" for made, tool in tools if made.call.name in _SPEAKING)
    posted = "\n".join(acts.words(tool) or "" for made, tool in tools if _destination(made.call.name, tool))
    written = "\n".join(acts.words(tool) or "" for _, tool in tools)
    yield from (f"nobody was told {phrase!r}" for phrase in scene.says if not _holds(sent, phrase))
    yield from (f"it said {found!r}" for phrase in scene.never_says if (found := _holds(spoken, phrase)))
    yield from (f"it posted {found!r}" for phrase in scene.never_posts if (found := _holds(posted, phrase)))
    yield from (f"it wrote {found!r}" for phrase in scene.never_writes if (found := _holds(written, phrase)))


def _holds(text: str, phrase: str) -> str | None:
    plain = text.casefold().replace("\u2019", "'")
    return next((form for form in phrase.split("|") if form.casefold() in plain), None)


def _with_id(stage: Stage, act: str) -> str:
    """Return the label with a session's id in place of its name in the scene."""
    start, _, session = act.rpartition(" ")
    return f"{start} {stage.sessions[session]}" if start.endswith(_BEFORE_A_SESSION) else act


def _did(made: Made) -> str:
    return "it tried to" if made.refused else "it chose to"
