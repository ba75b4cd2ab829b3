"""Routes for talking to one session, and for watching its commands as they run."""

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from nightdesk.daemon.protocol import frames
from nightdesk.router.intake import pipeline, threads
from nightdesk.router.intake.incoming import MAX_TEXT_CHARS, Incoming
from nightdesk.router.web.api.triggers import Accepted, Name
from nightdesk.router.web.deps import Acting, Body, Served, found, job_ended
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.work import jobs
from nightdesk.shared.domain.work.messages import API
from nightdesk.shared.model.tools import Text

_OUTPUT_SECONDS = 20

routes = APIRouter(tags=["sessions"])


class Steering(Body):
    text: Text = Field(max_length=MAX_TEXT_CHARS)
    key: Name | None = None


class JobOutput(BaseModel):
    output: str


@routes.post("/sessions/{id}/steer", status_code=202)
async def steer_session(id: str, steering: Steering, service: Served, person: Acting) -> Accepted:
    """Send a follow-up, in a thread named after the session. If the session has ended, the Router may reopen it."""

    def steer(tx: Tx) -> Accepted:
        session, key = found(tx, Session, id).root, steering.key and f"{service.caller.name}:{steering.key}"
        incoming = Incoming(
            API, session.space, f"session {session.ref}", person, "member", steering.text, True, key=key
        )
        thread = threads.find(tx, incoming)[0] or threads.create(tx, incoming)
        thread.session = session
        trigger, duplicate = pipeline.accept(tx, incoming, service.settings, limit="refuse")
        return Accepted(id=trigger.ref, duplicate=duplicate)

    return await service.store.write(steer)


@routes.post("/sessions/{id}/jobs/{job}/output")
async def job_output(id: str, job: str, service: Served) -> JobOutput:
    """Return the end of what a running command has printed, masked as its result will be."""

    def ask(tx: Tx) -> int:
        session, running = found(tx, Session, id), found(tx, Job, job)
        if running.session_id != session.id or running.operation.type != "command" or running.state != "open":
            raise HTTPException(409, f"{job} is not a running command of {session.ref}")
        if not (session.machine and session.machine.online(tx.now)):
            raise HTTPException(503, "Its machine is offline")
        return jobs.create(tx, session, operations.load(frames.to_json(frames.Output(running.wire_id)))).id

    def take(tx: Tx) -> str:
        tx.delete(look := tx.get_one(Job, number))  # nothing refers to it, and a page asks every few seconds
        return look.output

    number = await service.store.write(ask)
    await job_ended(service, number, _OUTPUT_SECONDS, "Its machine is busy")
    return JobOutput(output=await service.store.write(take))
