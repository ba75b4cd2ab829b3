"""Recaps a period: one episode for each thread, and the summary model's account of them."""

import asyncio
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from sqlalchemy import ColumnElement, case, func, select

from nightdesk.router.access.people import Caller
from nightdesk.router.search import originals
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline, json_lines
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Halt, Message, Session, SessionState, Thread, Trigger
from nightdesk.shared.domain.calls import metered, model_retries, summarizer
from nightdesk.shared.domain.standing import sessions
from nightdesk.shared.domain.work.budgets import Payer
from nightdesk.shared.model.context import size_of
from nightdesk.shared.model.models import Models, Prompt
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings.main import Settings

_EPISODES = 60
_SESSIONS = 5  # of one episode
_CHARS = 240
_SECONDS = 120


class Period(BaseModel):
    model_config = ConfigDict(extra="forbid")

    since: AwareDatetime
    until: AwareDatetime | None = Field(None, description="Default: now")
    space: str | None = Field(None, pattern=spaces.PATTERN, description="Default: all of the caller's")
    plain: bool = Field(False, description="Only the episodes, with no model call")


class Work(BaseModel):
    session: str
    state: SessionState
    label: str = Field(description="How it stands, in the dashboard's words")
    brief: str
    result: str | None


class Episode(BaseModel):
    thread: str
    space: str
    ts: datetime
    triggers: int
    sender: str
    text: str = Field(description="The first request, or else the first remark")
    work: list[Work]
    answer: str | None = Field(description="The agent's last message")


class Recap(BaseModel):
    episodes: list[Episode]
    omitted: int = Field(description="Threads with fewer requests, which are left out")
    text: str | None = None
    problem: str | None = Field(None, description="Why there is no text")


async def make(store: Store, models: Models | None, settings: Settings, caller: Caller, period: Period) -> Recap:
    """Return the period's recap. `store` must be filtered to what the caller may see."""
    recap, ranked = await store.read(_gather, period)
    if period.plain or not ranked:
        return recap
    if models is None:
        return recap.model_copy(update={"problem": "no model is ready"})
    system = files(__package__).joinpath("recap.md").read_text("utf-8")
    prompt = Prompt("summary", system, [], summarizer.CONTEXT_TOKENS)
    room = models.estimator(prompt).room
    while size_of(material := _material(ranked)) > room and len(ranked) > 1:
        ranked.pop()
    space, person = (spaces.TEAM, None) if caller.is_operator else (f"private:{caller.name}", caller.name)
    payer = Payer("recap", "summary", space, person=person)
    try:
        reply = await asyncio.wait_for(metered.ask(store, models, settings.budget, payer, prompt, material), _SECONDS)
    except TimeoutError:
        return recap.model_copy(update={"problem": f"the model did not answer in {_SECONDS} s"})
    if isinstance(reply, Reply) and reply.text:
        recap.text = reply.text
    elif isinstance(reply, Reply):
        recap.problem = "the model's reply was empty"
    elif isinstance(reply, ModelError):
        recap.problem = model_retries.cause_of(reply)
    else:
        recap.problem = "all work is halted" if isinstance(reply, Halt) else "today's budget is spent"
    return recap


def _material(episodes: list[Episode]) -> str:
    in_order = sorted(episodes, key=lambda episode: episode.ts)
    return json_lines(episode.model_dump(mode="json", exclude_none=True) for episode in in_order)


def _gather(tx: Tx, period: Period) -> tuple[Recap, list[Episode]]:
    """Return a recap with the episodes in order of time, and the same episodes with the most requests first."""
    since, until = period.since.timestamp(), period.until.timestamp() if period.until else tx.now
    if until <= since:
        raise UserError("The period must begin before it ends.")

    def within(table: Any) -> ColumnElement[bool]:
        inside: ColumnElement[bool] = (table.created_at >= since) & (table.created_at < until)
        return inside & (table.space == period.space) if period.space else inside

    heard = within(Trigger) & originals.HEARD
    urgent = func.sum(case((Trigger.addressed | (Trigger.kind == "report"), 1), else_=0))
    busiest = select(Trigger.thread_id, func.count(Trigger.id)).where(heard).group_by(Trigger.thread_id)
    counts = tx.execute(busiest.order_by(urgent.desc(), func.count(Trigger.id).desc(), Trigger.thread_id.desc())).all()
    ranked = [_episode(tx, tx.get_one(Thread, one), n, heard, within(Message)) for one, n in counts[:_EPISODES]]
    return Recap(episodes=sorted(ranked, key=lambda episode: episode.ts), omitted=len(counts) - len(ranked)), ranked


def _work(tx: Tx, session: Session) -> Work:
    label, result = sessions.of(tx, session).label, session.result and headline(session.result, _CHARS)
    return Work(session=session.ref, state=session.state, label=label, brief=headline(session.brief), result=result)


def _episode(tx: Tx, thread: Thread, count: int, heard: ColumnElement[bool], said: ColumnElement[bool]) -> Episode:
    here = heard & (Trigger.thread_id == thread.id)
    first = tx.scalars(select(Trigger).where(here).order_by(Trigger.addressed.desc(), Trigger.id).limit(1)).one()
    answers = select(Message.text).where(said, originals.SAID, Message.thread_id == thread.id)
    answer = tx.scalar(answers.order_by(Message.id.desc()).limit(1))
    told = ~Session.speculative | (Session.state == "done")  # of speculation, only its success is told
    worked = select(Session).where(Session.id.in_(select(Trigger.session_id).where(here)), told)
    work = [_work(tx, each) for each in reversed(tx.scalars(worked.order_by(Session.id.desc()).limit(_SESSIONS)).all())]
    return Episode(
        thread=thread.name,
        space=thread.space,
        ts=datetime.fromtimestamp(first.created_at, UTC),
        triggers=count,
        sender=first.sender if first.role == "member" else f"{first.role} {first.sender}",
        text=headline(first.wording, _CHARS),
        work=work,
        answer=answer and headline(answer, _CHARS),
    )
