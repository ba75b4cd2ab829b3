"""One idle wake: show the light model the goals and the latest events, and carry out what it decides."""

from importlib.resources import files

from sqlalchemy import select

from nightdesk.router.decide.idle import acts
from nightdesk.router.intake import idle_clock
from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Queue
from nightdesk.shared.base.text import Event, headline, json_lines, new_event, tokens
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Owner, Session, Trigger
from nightdesk.shared.domain.calls import metered
from nightdesk.shared.domain.history import steps, stream
from nightdesk.shared.domain.team import memories, schedules
from nightdesk.shared.domain.team.persona import PromptBuilder
from nightdesk.shared.domain.work.budgets import Payer
from nightdesk.shared.model.models import Models, Prompt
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


class IdleLoop:
    queue: Queue = "idle"

    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._settings = models, settings
        system = files(__package__).joinpath("prompt.md").read_text("utf-8")
        self._prompt_builder = PromptBuilder(
            models, Prompt("router", system, acts.TOOLS.definitions, CONTEXT_TOKENS), settings.name
        )

    async def run(self, turn: Turn) -> None:
        prompt, events, payer = await turn.write(self._begin)
        reply = await metered.ask(turn, self._models, self._settings.budget, payer, prompt, events) if events else None
        await turn.write(_commit, events, reply, self._settings)

    def give_up(self, tx: Tx, owner: Owner) -> None:
        owners.back_off(tx, owner, self._settings.idle.longest_seconds)

    def _begin(self, tx: Tx, owner: Owner) -> tuple[Prompt, str, Payer]:
        """Prepare a call. It has no events if the Router has work, nothing happened, or the day's calls are used up."""
        prompt, estimator = self._prompt_builder.read(tx)
        busy = tx.count(Trigger, Trigger.state == "pending", Trigger.space == spaces.TEAM)
        events = "" if busy else _events(tx, self._settings, min(estimator.room, CONTEXT_TOKENS))
        allowed = events and acts.use_allowance(tx, "calls", self._settings.idle.daily_calls)
        return prompt, events if allowed else "", Payer.of(owner, unasked=True)


def _commit(tx: Tx, owner: Owner, events: str, reply: metered.Outcome | None, settings: Settings) -> None:
    if isinstance(reply, ModelError):
        steps.note(tx, owner, f"Model call failed: {reply}")
    elif isinstance(reply, Reply) and reply.calls:  # an empty wake would store the same events over and over
        steps.record_reply(tx, owner, events, reply, None)
        for call in reply.calls:
            try:
                result = acts.TOOLS.parse(call).carry_out(tx, owner, settings)
            except ToolError as error:
                result = error.result
            steps.record_result(tx, owner, call, result)
    idle_clock.rest(tx, owner, settings.idle)


def _events(tx: Tx, settings: Settings, room: int) -> str:
    stream.catch_up(tx)
    known = sorted(memories.listed(tx, spaces.TEAM), key=lambda memory: (memory.kind == "goal", memory.id))
    kept: list[Event] = [new_event(memory.kind, text=memory.text) for memory in known[-_MEMORIES:]]
    recent: list[Event] = [
        stream.view(step) | {"content": headline(step.content, 400)} for step in stream.recent(tx, _STEPS)
    ]
    if not (recent or any(memory.kind == "goal" for memory in known)):
        return ""
    now = new_event("clock", now=schedules.when(tx.now, settings.zone))
    return json_lines([*_last(kept, room // 3), *_last(_sessions(tx), room // 5), *_last(recent, room * 2 // 5), now])


def _sessions(tx: Tx) -> list[Event]:
    """Return events for the live sessions and for the agent's own earlier tries, whose failures nobody heard of."""
    own = select(Session).where(Session.space == spaces.TEAM, Session.parent_id.is_(None))
    own = own.where(Session.state.in_(LIVE) | (Session.requester == stream.AGENT))
    return [
        new_event("session", state=s.state, brief=headline(s.brief, 200), result=headline(s.result or "", 200))
        for s in tx.scalars(own.order_by(Session.id.desc()).limit(_SESSIONS)).all()[::-1]
    ]


def _last(events: list[Event], room: int) -> list[Event]:
    while events and tokens(json_lines(events)) > room:
        events = events[1:]
    return events
