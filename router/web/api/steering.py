"""The route for talking to one session."""

from fastapi import APIRouter
from pydantic import Field

from nightdesk.router.intake import chat, pipeline, threads
from nightdesk.router.intake.incoming import MAX_TEXT_CHARS, Incoming
from nightdesk.router.web.api.triggers import Accepted, Name
from nightdesk.router.web.deps import Acting, Body, Served, found
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session
from nightdesk.shared.domain.work.messages import API
from nightdesk.shared.model.tools import Text

routes = APIRouter(tags=["sessions"])


class Steering(Body):
    text: Text = Field(max_length=MAX_TEXT_CHARS)
    key: Name | None = None


@routes.post("/sessions/{id}/steer", status_code=202)
async def steer_session(id: str, steering: Steering, service: Served, person: Acting) -> Accepted:
    """Send a follow-up, in a thread named after the session. If the session has ended, the Router may reopen it."""

    def steer(tx: Tx) -> Accepted:
        session, key = found(tx, Session, id).root, steering.key and f"{service.caller.name}:{steering.key}"
        incoming = Incoming(
            API, session.space, chat.thread_name(session), person, "member", steering.text, True, key=key
        )
        thread = threads.find(tx, incoming)[0] or threads.create(tx, incoming)
        thread.session = session
        trigger, duplicate = pipeline.accept(tx, incoming, service.settings, limit="refuse")
        return Accepted(id=trigger.ref, duplicate=duplicate)

    return await service.store.write(steer)
