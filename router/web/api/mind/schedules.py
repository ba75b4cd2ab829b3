"""`/v1/schedules`: the requests that will come back later."""

from datetime import datetime

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Page, Paged, Served, found, page
from nightdesk.shared.db import schema
from nightdesk.shared.db.database import Tx
from nightdesk.shared.domain.team import schedules

routes = APIRouter(tags=["schedules"])


class Schedule(BaseModel):
    id: str
    space: str
    thread: str
    person: str
    text: str
    cron: str | None = Field(description="Null if it does not repeat")
    zone: str
    next: datetime


@routes.get("/schedules")
async def list_schedules(service: Served, paging: Paged) -> Page[Schedule]:
    """List the schedules of your spaces that are still to come."""

    def view(tx: Tx, row: schema.Schedule) -> Schedule:
        return views.of(Schedule, row, next=views.utc(row.next_at or 0))

    return await service.store.read(page, schema.Schedule, view, paging, schema.Schedule.next_at.is_not(None))


@routes.delete("/schedules/{id}", status_code=204)
async def cancel_schedule(id: str, service: Served) -> None:
    """Cancel a schedule. Any member of its space may."""

    def cancel(tx: Tx) -> None:
        if (schedule := found(tx, schema.Schedule, id)).next_at is None:
            raise HTTPException(409, f"{schedule.ref} is over already")
        schedules.cancel(tx, schedule.ref, schedule.space)

    await service.store.write(cancel)
