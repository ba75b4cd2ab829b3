"""One call of the sift: what the model is shown, and what its reply says. The service, replays and `eval` share it.

The model names what may be passed over, so whatever goes wrong, the Router sees too much and never too little.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files

from nightdesk.shared.base.text import Event, headline, json_line, optional, tokens
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Trigger
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.team.persona import PromptBuilder
from nightdesk.shared.domain.work import inbox
from nightdesk.shared.model.context import ChatMessage
from nightdesk.shared.model.models import Models, Prompt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.model.tools import Tool, Toolbox, ToolError
from nightdesk.shared.settings.main import Settings

MOST_MESSAGES = 50
_CONTEXT_TOKENS = 16_000
# Ends every call. A model that passes over this has been talked into it by another message, or can't do the job.
_CONTROL = "{}, the nightly build fails with a KeyError. Please look into it."


class PassOver(Tool):
    """Name messages by their `n`."""

    small_talk: list[int] | None = None
    talk_for_colleagues: list[int] | None = None
    routine_news: list[int] | None = None


TOOLS = Toolbox(PassOver)


@dataclass(frozen=True)
class Part:
    """The talk for one call."""

    triggers: Mapping[int, int]  # for each, in the order shown, the id of the version that was shown
    events: str
    usage: int = 0  # the id of the budget reservation for its call
    traces: Sequence[str | None] = ()  # its triggers'

    @property
    def request(self) -> list[ChatMessage]:
        """As messages, which are never cut to fit: the model must not pass over what it has not read."""
        return [{"role": "user", "content": self.events}]


@dataclass(frozen=True)
class Verdicts:
    passed: Mapping[int, str]  # the reason for each trigger that is passed over
    fault: str | None = None  # why the call counts for nothing


def prompt_builder(models: Models, settings: Settings) -> PromptBuilder:
    """The sift has the Router's model, and the team's text for the Router, which may ask for more to be noticed."""
    system = files(__package__).joinpath("prompt.md").read_text("utf-8")
    return PromptBuilder(models, Prompt("router", system, TOOLS.definitions, _CONTEXT_TOKENS), settings.name)


def parts(tx: Tx, talk: Sequence[Trigger], room: int, name: str) -> Iterator[Part]:
    """Share one space's talk among calls that have `room` tokens each. A room's talk stays together and in order."""
    room = min(room, _CONTEXT_TOKENS)
    known, _ = memories.chosen(tx, talk[0].space, [], room // 8)
    standing = [memories.line(memory) for memory in known if memory.kind != "fact"]
    control = {"room": "#dev", "sender": "a colleague", "text": _CONTROL.format(name)}

    def part(shown: Mapping[Trigger, Event]) -> Part:
        lines = (json_line({"n": n, **event}) for n, event in enumerate([*shown.values(), control], 1))
        versions = {trigger.id: trigger.current.id for trigger in shown}
        return Part(versions, "\n".join([*standing, *lines]), traces=[trigger.trace for trigger in shown])

    shown, used = dict[Trigger, Event](), 0
    for trigger in sorted(talk, key=lambda each: (each.thread.source, each.thread.room or each.thread.name, each.id)):
        size = tokens(json_line(event := _event(trigger)))
        if shown and (len(shown) == MOST_MESSAGES or used + size > room // 2):
            yield part(shown)
            shown, used = {}, 0
        shown[trigger], used = event, used + size
    yield part(shown)


def _event(trigger: Trigger) -> Event:
    thread = trigger.thread
    where = {"room": thread.room_name or thread.room or thread.name}
    return where | inbox.who(trigger) | optional(files=len(trigger.files)) | {"text": trigger.wording}


def verdicts(part: Part, outcome: Reply | ModelError) -> Verdicts:
    """Read the reply. One that is wrong in any way passes over nothing."""
    if isinstance(outcome, ModelError):
        return Verdicts({}, str(outcome))
    try:
        made = [TOOLS.parse(call) for call in outcome.calls]
    except ToolError as error:
        return Verdicts({}, f"its call was malformed: {headline(str(error), 200)}")
    named = {n: kind for tool in made for kind, numbers in tool for n in numbers or ()}
    triggers = dict(enumerate(part.triggers, 1))
    if len(triggers) + 1 in named:
        return Verdicts({}, "it passed over the control message")
    if not named.keys() <= triggers.keys():
        return Verdicts({}, "it named a message that it was not shown")
    return Verdicts({triggers[n]: f"sifted out as {kind.replace('_', ' ')}" for n, kind in named.items()})
