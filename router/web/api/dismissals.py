"""Routes that take a failure off what needs people."""

from fastapi import APIRouter

from nightdesk.router.web.deps import Served, found
from nightdesk.shared.db.schema import Message, Session, Trigger
from nightdesk.shared.domain.standing.dismissals import dismiss

routes = APIRouter()


@routes.post("/sessions/{id}/dismiss", status_code=204, tags=["sessions"])
async def dismiss_session(id: str, service: Served) -> None:
    """Say that a failed session needs nobody any more, until it is reopened."""
    await service.store.write(lambda tx: dismiss(tx, found(tx, Session, id)))


@routes.post("/triggers/{id}/dismiss", status_code=204, tags=["triggers"])
async def dismiss_trigger(id: str, service: Served) -> None:
    """Say that a failed or held trigger needs nobody any more. A held one can still be released."""
    await service.store.write(lambda tx: dismiss(tx, found(tx, Trigger, id)))


@routes.post("/messages/{id}/dismiss", status_code=204, tags=["messages"])
async def dismiss_message(id: str, service: Served) -> None:
    """Say that an undelivered message needs nobody any more."""
    await service.store.write(lambda tx: dismiss(tx, found(tx, Message, id)))
