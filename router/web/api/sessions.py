"""`/v1/sessions`: watching and stopping Workers, and reading their commands' output."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field
from sqlalchemy import select

from nightdesk.daemon.protocol import frames
from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Filter, Page, Paged, Served, found, job_ended, page
from nightdesk.shared.base.spaces import THINKERS
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Link, Session, SessionState, Step, Thread
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.standing import sessions as standings
from nightdesk.shared.domain.work import jobs, sessions
from nightdesk.shared.turns import owners

_OUTPUT_SECONDS = 20
Bytes = Annotated[int | None, Query(ge=0, lt=2**53)]

routes = APIRouter(tags=["sessions"])


class JobOutput(BaseModel):
    output: str
    start: int = Field(description="Where this page begins, in bytes. Of very long output, the middle is not kept")
    end: int
    size: int = Field(description="Of all the output so far")


@routes.get("/sessions")
async def list_sessions(
    service: Served, paging: Paged, thread: Filter = None, state: Annotated[list[SessionState] | None, Query()] = None
) -> Page[views.Session]:
    """List sessions. `state` may be repeated."""
    where = [Session.space != THINKERS, *([Session.state.in_(state)] if state else [])]
    if thread is not None:
        where.append(Session.id.in_(select(Link.session_id).where(Link.thread_id.in_(Thread.named(thread)))))
    return await service.store.read(page, Session, views.session, paging, *where)


@routes.get("/sessions/{id}")
async def get_session(id: str, service: Served) -> views.Session:
    """Return a session's state. `waiting_for` says what it needs from a person."""
    return await service.store.read(lambda tx: views.session(tx, found(tx, Session, id)))


@routes.get("/sessions/{id}/steps")
async def list_steps(id: str, service: Served, paging: Paged) -> Page[views.Step]:
    """List a session's events, model replies and tool results."""
    return await service.store.read(
        lambda tx: page(tx, Step, views.step, paging, Step.owner_id == found(tx, Session, id).ref)
    )


@routes.get("/router/steps")
async def list_router_steps(service: Served, paging: Paged, space: Filter = "team") -> Page[views.Step]:
    """List the steps of a space's Router."""
    return await service.store.read(page, Step, views.step, paging, Step.owner_id == owners.ROUTER.name(space or ""))


@routes.post("/sessions/{id}/stop")
async def stop_session(id: str, service: Served) -> views.Session:
    """Stop the session and its jobs. A session that has ended is left as it is."""

    def stop(tx: Tx) -> views.Session:
        session = found(tx, Session, id)
        if session.live:
            by = "The operator" if service.caller.is_operator else service.caller.name
            sessions.notify(tx, session, sessions.stop_notice(tx, session, by))
            sessions.stop(tx, session, service.caller.name)
            audit.record(tx, "session-stopped", session.ref, space=session.space)
        return views.session(tx, session)

    return await service.store.write(stop)


@routes.post("/sessions/{id}/resume")
async def resume_session(id: str, service: Served) -> views.Session:
    """Give a session that has spent its budget the same amount again."""

    def resume(tx: Tx) -> views.Session:
        if not sessions.extend_budget(tx, session := found(tx, Session, id)):
            raise HTTPException(409, f"{session.ref} is not at its own cap. {standings.of(tx, session).detail}".strip())
        return views.session(tx, session)

    return await service.store.write(resume)


@routes.post("/sessions/{id}/jobs/{job}/output")
async def job_output(id: str, job: str, service: Served, after: Bytes = None, before: Bytes = None) -> JobOutput:
    """Return a page of what a command has printed, masked as its result is: the last, or one next to an offset."""

    def ask(tx: Tx) -> int:
        session, command = found(tx, Session, id), found(tx, Job, job)
        if command.session_id != session.id or command.operation.type != "command":
            raise HTTPException(409, f"{job} is not a command of {session.ref}")
        if session.workspace == "removed" or command.operation.purged:
            raise HTTPException(410, "The rest of this output was removed with the session's workspace")
        if not (session.machine and session.machine.online(tx.now)):
            raise HTTPException(503, "The machine that has this output is offline")
        offset = before if after is None else after
        look = frames.Output(command.wire_id, offset, bare=True, backwards=after is None)
        return jobs.add(tx, session, operations.load(frames.to_json(look))).id

    def take(tx: Tx) -> Job:
        tx.delete(look := tx.get_one(Job, number))  # nothing refers to it, and a page asks every few seconds
        return look

    number = await service.store.write(ask)
    await job_ended(service, number, _OUTPUT_SECONDS, "The machine that has this output is busy")
    if not (look := await service.store.write(take)).succeeded:
        raise HTTPException(409, f"The machine has no output of {job}")
    if len(span := vars(look.operation).get("span", ())) != 3:
        raise HTTPException(502, "The daemon that has this output is of an earlier release. Upgrade it")
    return JobOutput(output=look.output, start=span[0], end=span[1], size=span[2])
