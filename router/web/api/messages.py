"""`/v1/messages` and `/v1/files`: what the agent said and attached."""

from urllib.parse import quote

from fastapi import APIRouter, Response
from sqlalchemy import select

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Filter, Page, Paged, Served, found, matching, page
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Message, MessageState, Thread

routes = APIRouter(tags=["messages"])


@routes.get("/messages")
async def list_messages(
    service: Served, paging: Paged, thread: Filter = None, room: Filter = None, state: MessageState | None = None
) -> Page[views.Message]:
    """List what the agent said, with the attached files."""
    where = matching(Message, state=state, thread=thread)
    if room is not None:
        where.append(Message.thread_id.in_(select(Thread.id).where(Thread.room == room)))
    return await service.store.read(page, Message, views.message, paging, *where)


@routes.get("/files/{id}", response_class=Response)
async def download_file(id: str, service: Served) -> Response:
    """Download a file. It is never shown inline, since a Worker's file must not run as a page of this site."""

    def load(tx: Tx) -> Response:
        file = found(tx, File, id)
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
            "X-Content-Type-Options": "nosniff",
        }
        return Response(file.content, media_type="application/octet-stream", headers=headers)

    return await service.store.read(load)
