"""`/v1/events`: the change feed, as server-sent events."""

from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Request
from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError
from sse_starlette import EventSourceResponse, ServerSentEvent

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Served, Service, identify
from nightdesk.shared.base.text import json_line
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Change, Message, Numbered, Session, Step, Trigger
from nightdesk.shared.db.writer import CHANGES
from nightdesk.shared.domain.history import retention
from nightdesk.shared.domain.standing import sessions

_PAGE = 200
_PAGE_CHARS = 2**18  # a stream holds its page until the client has read it
_KINDS: dict[str, tuple[type[Numbered], Callable[[Tx, Any], BaseModel]]] = {
    "trigger": (Trigger, views.trigger),
    "message": (Message, views.message),
    "session": (Session, views.session),
    "step": (Step, views.step),
    "approval": (Approval, views.approval),
}

routes = APIRouter(tags=["events"])


@routes.get("/events", response_class=EventSourceResponse, status_code=200)
async def stream_events(
    request: Request, service: Served, last_event_id: Annotated[int | None, Header(ge=0, lt=2**63)] = None
) -> EventSourceResponse:
    """Stream events named `trigger`, `message`, `session`, `step` and `approval`, when made and at each new state.

    The stream starts from now, or after `Last-Event-ID`; 0 replays all that is kept. If events after it have been
    deleted for their age, the answer is 410.
    """
    if last_event_id and await service.store.read(_is_too_old, last_event_id):
        raise HTTPException(410, "Events after this Last-Event-ID have been deleted. Send 0 for all that are kept")
    cursor = await service.store.read(latest) if last_event_id is None else last_event_id
    return EventSourceResponse(_follow(request, service, cursor), send_timeout=60, sep="\n")


def latest(tx: Tx) -> int:
    return tx.scalar(select(func.max(Change.id))) or retention.state(tx).changes


def _is_too_old(tx: Tx, cursor: int) -> bool:
    return cursor < retention.state(tx).changes


async def _follow(request: Request, service: Service, cursor: int) -> AsyncIterator[ServerSentEvent]:
    with service.broker.subscribe(CHANGES) as wakeup:
        more = False
        while True:
            try:
                behind, (cursor, events, more) = more and cursor, await service.store.read(_after, cursor)
                if behind and await service.store.read(_is_too_old, behind):  # retention has overtaken a replay
                    return
                if await identify(service, request) != service.caller:  # the token has been revoked or replaced
                    return
            except DBAPIError:  # the client comes back with its last id, and is told
                return
            for event in events:
                yield event
            if not more:
                await wakeup.next(5)


def _after(tx: Tx, cursor: int) -> tuple[int, list[ServerSentEvent], bool]:
    events, size = [], 0
    changes = tx.scalars(select(Change).where(Change.id > cursor).order_by(Change.id).limit(_PAGE)).all()
    sessions.read_ahead(tx, tx.rows(Session, id=[*{each.row_id for each in changes if each.kind == "session"}]))
    for change in changes:
        table, view = _KINDS[change.kind]
        cursor = change.id
        if not (row := tx.get(table, change.row_id)):  # a purge has deleted it
            continue
        data = view(tx, row).model_dump(mode="json")
        if change.state:
            data["state"] = change.state  # as it was then: the row may have moved on
        events.append(ServerSentEvent(line := json_line(data), event=change.kind, id=str(change.id)))
        size += len(line)
        if size > _PAGE_CHARS:
            return cursor, events, True
    return cursor, events, len(changes) == _PAGE
