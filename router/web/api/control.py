"""`/v1/halt`, `/v1/resume`, `/v1/usage` and `/v1/budget`: stopping and resuming all work, and what it may cost."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query
from pydantic import BaseModel, Field
from sqlalchemy import case, func, select

from nightdesk.router.web.deps import Body, Page, Served, operator_only
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session, Usage
from nightdesk.shared.domain.work import budgets, halt
from nightdesk.shared.model.tools import Text

By = Literal["day", "role", "person", "session"]

_KEYS: dict[str, Any] = {"day": Usage.day, "person": Usage.person, "role": Usage.role, "session": Usage.session_id}

routes = APIRouter(tags=["control"])


class Spent(BaseModel):
    key: str | None = Field(description="Null for calls of the Router and the judge, which no person or session pays")
    calls: int
    tokens: int
    cached_tokens: int
    unpriced_tokens: int = Field(description="Of models whose price is unknown, and so not in `usd`")
    usd: float


class Renewal(Body):
    person: Text | None = Field(None, max_length=200)


@routes.post("/halt", status_code=204)
async def halt_everything(service: Served) -> None:
    """Stop all model calls and jobs until `resume`. Any member may. Triggers are still stored."""
    await service.store.write(halt.halt, service.caller.name)


@routes.post("/resume", status_code=204, dependencies=[Depends(operator_only)])
async def resume_everything(service: Served) -> None:
    """End a halt."""
    await service.store.write(halt.resume)


@routes.get("/usage")
async def usage(
    service: Served,
    by: By = "day",
    days: Annotated[int, Query(ge=1, le=3660, description="Counting today, in UTC")] = 7,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page[Spent]:
    """Sum model calls, latest days first or costliest first. Calls in flight count at what is reserved for them."""
    return await service.store.read(spent, by, days, limit)


@routes.post("/budget/renew", status_code=204, dependencies=[Depends(operator_only)])
async def renew_budget(service: Served, whose: Renewal | None = None) -> None:
    """Give a `person` who has reached their daily cap, or else the whole service, the same amount again for today."""
    person = whose.person if whose else None
    if not await service.store.write(budgets.renew, service.settings.budget, person):
        raise HTTPException(409, f"{person or 'The service'} is not at the daily cap")


def spent(tx: Tx, by: By, days: int, limit: int) -> Page[Spent]:
    since = (datetime.fromtimestamp(tx.now, UTC) - timedelta(days - 1)).date().isoformat()
    amounts = (Usage.tokens, Usage.cached_tokens, case((Usage.priced, 0), else_=Usage.tokens), Usage.usd)
    sums = [func.sum(amount) for amount in amounts]
    query = select(_KEYS[by], func.sum(Usage.calls), *sums).where(Usage.day >= since).group_by(_KEYS[by])
    order = [Usage.day.desc()] if by == "day" else [sums[3].desc(), sums[0].desc()]
    items = [
        Spent(
            key=Session.ref_of(key) if by == "session" and key else key,
            calls=calls,
            tokens=tokens,
            cached_tokens=cached,
            unpriced_tokens=unpriced,
            usd=round(usd, 6),
        )
        for key, calls, tokens, cached, unpriced, usd in tx.execute(query.order_by(*order).limit(limit + 1))
    ]
    return Page(items=items[:limit], more=len(items) > limit)
