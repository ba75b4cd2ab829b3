"""`/v1/trajectories`, `/v1/search` and `/v1/recap`: reading and searching what has happened."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field
from sqlalchemy import Select, func, select

from nightdesk.router.outbox import views
from nightdesk.router.search import ranking, recap, searching
from nightdesk.router.search.meaning import finder
from nightdesk.router.web.deps import Filter, Page, Paged, Paging, Served, page, page_by_name
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session, SessionState, Step

routes = APIRouter(tags=["history"])


class Trajectory(BaseModel):
    id: str = Field(description="A session's id, or `router:` or `watchdog:` and a space")
    space: str
    steps: int
    ts: datetime = Field(description="Of its last step")
    parent: str | None = Field(description="The session that forked it")
    state: SessionState | None
    standing: views.Standing | None
    brief: str | None


class Hit(BaseModel):
    id: str = Field(description="The first step, trigger or message to say this")
    space: str
    place: str = Field(description="Its trajectory or thread")
    by: str
    ts: datetime
    text: str = Field(description="The passage")
    sentence: str = Field(description="The part of it that best fits the query")
    partial: bool = Field(description="It lacks some or all of the query's words")
    times: int = Field(description="How many passages say much the same")
    latest: str = Field(description="The last of those")


class Hits(BaseModel):
    items: list[Hit]
    indexing: bool = Field(description="The index is still catching up, so some steps may be missing")
    by_meaning: bool = Field(description="An embedding model took part. If not, only words were looked for")


@routes.get("/trajectories")
async def list_trajectories(service: Served, paging: Paged, space: Filter = None) -> Page[Trajectory]:
    """List trajectories, sorted by id as text."""
    query = _trajectories() if space is None else _trajectories().where(Owner.space == space)
    return await service.store.read(page_by_name, query, Owner.id, _trajectory, paging)


@routes.get("/trajectories/{id:path}/steps")
async def list_trajectory_steps(
    id: str, service: Served, paging: Paged, last: Annotated[int | None, Query(ge=1, le=1000)] = None
) -> Page[views.Step]:
    """List a trajectory's steps, or with `last` only that many of the newest."""

    def load(tx: Tx) -> Page[Any]:
        own = Step.owner_id == _known(tx, id)
        if last is None:
            return page(tx, Step, views.step, paging, own)
        newest = tx.scalars(select(Step.id).where(own).order_by(Step.id.desc()).limit(last)).all()
        return page(tx, Step, views.step, Paging(paging.after, last), own, Step.id >= newest[-1])

    return await service.store.read(load)


@routes.get("/search")
async def search_history(
    service: Served,
    q: Annotated[str, Query(min_length=1, max_length=ranking.LONGEST_QUERY)],
    trajectory: Filter = None,
    space: Filter = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Hits:
    """Search steps and conversations by words and by meaning, best match first."""
    if trajectory is not None:
        await service.store.read(_known, trajectory)
    caller = service.caller
    payer = finder.payer(spaces.TEAM, None if caller.is_operator else caller.name)
    search = searching.Search(q, limit, caller.audience, payer, space, trajectory)
    found = await searching.run(service.store, service.finder, search)
    return Hits(items=list(map(_hit, found.hits)), indexing=found.indexing, by_meaning=found.by_meaning)


@routes.post("/recap")
async def make_recap(period: recap.Period, service: Served) -> recap.Recap:
    """Return a period's episodes, and the summary model's account of them. Costs one model call."""
    return await recap.make(service.store, service.models(), service.settings, service.caller, period)


def _trajectories() -> Select[Owner]:
    """Select the owners that have a visible step. The space filter applies to steps, and not to owners."""
    return select(Owner).where(select(Step.id).where(Step.owner_id == Owner.id).exists())


def _known(tx: Tx, name: str) -> str:
    if tx.scalar(_trajectories().where(Owner.id == name)) is None:
        raise HTTPException(404, f"{headline(clean(name), 60)} has no steps yet, or is not a trajectory of yours")
    return name


def _trajectory(tx: Tx, owner: Owner) -> Trajectory:
    count, last = tx.execute(select(func.count(Step.id), func.max(Step.id)).where(Step.owner_id == owner.id)).one()
    session = tx.find(Session, owner.id)
    return Trajectory(
        id=owner.id,
        space=owner.space,
        steps=count,
        ts=views.utc(tx.get_one(Step, last).created_at),
        parent=Session.ref_of(session.parent_id) if session and session.parent_id else None,
        state=session.state if session else None,
        standing=views.standing(tx, session) if session else None,
        brief=session.brief if session else None,
    )


def _hit(hit: ranking.Hit) -> Hit:
    found = {"sentence": hit.sentence, "partial": hit.partial, "times": hit.count, "latest": hit.latest.origin}
    return views.of(Hit, hit.passage, id=hit.passage.origin, **found)
