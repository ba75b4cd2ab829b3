"""One idle wake: show the light model the goals and the latest events, and carry out what it decides."""

from dataclasses import dataclass
from importlib.resources import files

from sqlalchemy import select

from nightdesk.router.decide.idle import acts
from nightdesk.router.intake import idle_clock
from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Queue
from nightdesk.shared.base.text import Event, headline, json_lines, tokens
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Owner, Session, Trigger
from nightdesk.shared.domain.history import steps, stream
from nightdesk.shared.domain.team import memories, schedules
from nightdesk.shared.domain.team.persona import PromptBuilder
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.model.context import NO_HISTORY
from nightdesk.shared.model.models import CostEstimator, Models, Prompt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.shared.turns.runner import Turn

CONTEXT_TOKENS = 8000
_STEPS = 30
_SESSIONS = 10
_MEMORIES = 30


@dataclass(frozen=True)
class Wake:
    events: str
    usage: int


class IdleLoop:
    queue: Queue = "idle"

    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._settings = models, settings
        system = files(__package__).joinpath("prompt.md").read_text("utf-8")
        self._prompt_builder = PromptBuilder(
            models, Prompt("router", system, acts.TOOLS.definitions, CONTEXT_TOKENS), settings.name
        )

    async def run(self, turn: Turn) -> None:
        prompt, estimator = await turn.write(lambda tx, owner: self._prompt_builder.read(tx))
        if wake := await turn.write(begin, self._settings, estimator):
            reply: Reply | ModelError
            try:
                reply = (await self._models.ask(prompt, NO_HISTORY, wake.events)).reply
            except ModelError as error:
                reply = error
            await turn.write(commit, wake, reply, self._settings)

    def give_up(self, tx: Tx, owner: Owner) -> None:
        owners.back_off(tx, owner, self._settings.idle.longest_seconds)


def begin(tx: Tx, owner: Owner, settings: Settings, estimator: CostEstimator) -> Wake | None:
    """Prepare a model call, or park and return None if the Router has work, nothing happened or a limit is reached."""
    busy = tx.count(Trigger, Trigger.state == "pending", Trigger.space == spaces.TEAM)
    events = "" if busy else _events(tx, settings, min(estimator.room, CONTEXT_TOKENS))
    if events and acts.use_allowance(tx, "calls", settings.idle.daily_calls):
        granted = budgets.reserve(tx, owner, settings.budget, estimator.estimate(NO_HISTORY, events), unasked=True)
        if not isinstance(granted, budgets.Refusal):
            return Wake(events, granted.id)
    idle_clock.rest(tx, owner, settings.idle)
    return None


def commit(tx: Tx, owner: Owner, wake: Wake, reply: Reply | ModelError, settings: Settings) -> None:
    budgets.settle(tx, wake.usage, reply)
    if isinstance(reply, ModelError):
        steps.note(tx, owner, f"Model call failed: {reply}")
    elif reply.calls:  # an empty wake would store the same events over and over
        steps.record_reply(tx, owner, wake.events, reply, None)
        for call in reply.calls:
            try:
                result = acts.carry_out(tx, acts.TOOLS.parse(call), settings)
            except ToolError as error:
                result = error.result
            steps.record_result(tx, owner, call, result)
    idle_clock.rest(tx, owner, settings.idle)


def _events(tx: Tx, settings: Settings, room: int) -> str:
    stream.catch_up(tx)
    known = sorted(memories.listed(tx, spaces.TEAM), key=lambda memory: (memory.kind == "goal", memory.id))
    kept: list[Event] = [{"kind": memory.kind, "text": memory.text} for memory in known[-_MEMORIES:]]
    recent: list[Event] = [
        stream.view(step) | {"content": headline(step.content, 400)} for step in stream.recent(tx, _STEPS)
    ]
    if not (recent or any(memory.kind == "goal" for memory in known)):
        return ""
    now: Event = {"kind": "clock", "now": schedules.when(tx.now, settings.zone)}
    return json_lines([*_last(kept, room // 3), *_last(_sessions(tx), room // 5), *_last(recent, room * 2 // 5), now])


def _sessions(tx: Tx) -> list[Event]:
    """Return events for the live sessions and for the agent's own earlier tries, whose failures nobody heard of."""
    own = select(Session).where(Session.space == spaces.TEAM, Session.parent_id.is_(None))
    own = own.where(Session.state.in_(LIVE) | (Session.requester == stream.AGENT))
    return [
        {"kind": "session", "state": s.state, "brief": headline(s.brief, 200), "result": headline(s.result or "", 200)}
        for s in tx.scalars(own.order_by(Session.id.desc()).limit(_SESSIONS)).all()[::-1]
    ]


def _last(events: list[Event], room: int) -> list[Event]:
    while events and tokens(json_lines(events)) > room:
        events = events[1:]
    return events
