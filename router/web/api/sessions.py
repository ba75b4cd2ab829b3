"""`/v1/sessions`: watching and stopping Workers, and fetching their changes."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field
from sqlalchemy import select

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Filter, Page, Paged, Served, found, job_ended, page
from nightdesk.shared.base.spaces import THINKERS
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Job, Link, Machine, Session, SessionState, Step, Thread
from nightdesk.shared.domain.work import jobs, sessions
from nightdesk.shared.turns import owners

_DIFF_SECONDS = 120

routes = APIRouter(tags=["sessions"])


class Diff(BaseModel):
    patch: views.File | None = Field(description="In `git diff --binary` form; null if nothing changed")
    workspace: str | None = Field(description="The folder that the session has a copy of")
    state: str | None = Field(description="Send this to `applied` once the patch is applied")
    left_out: list[str] = Field(default=[], description="Changed files that the patch leaves out, each with the cause")


class Applied(BaseModel):
    state: str = Field(pattern="^[0-9a-f]{40,64}$")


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
        return views.session(tx, session)

    return await service.store.write(stop)


@routes.post("/sessions/{id}/resume")
async def resume_session(id: str, service: Served) -> views.Session:
    """Give a session that has spent its budget the same amount again."""

    def resume(tx: Tx) -> views.Session:
        if not sessions.extend_budget(tx, session := found(tx, Session, id)):
            raise HTTPException(409, f"{session.ref} is not waiting at its own budget")
        return views.session(tx, session)

    return await service.store.write(resume)


@routes.post("/sessions/{id}/diff")
async def diff_session(id: str, service: Served, everything: bool = False) -> Diff:
    """Return what the session changed since its changes were last applied, or with `everything` since it began."""
    number = await service.store.write(_start_diff, id, everything)
    if number is None:
        return Diff(patch=None, workspace=None, state=None)
    await job_ended(service, number, _DIFF_SECONDS, f"The session's machine gave no diff in {_DIFF_SECONDS} s")
    return await service.store.read(_finished_diff, number)


@routes.post("/sessions/{id}/applied", status_code=204)
async def mark_applied(id: str, applied: Applied, service: Served) -> None:
    """Record that a diff was applied, so that later diffs start from this state."""

    def mark(tx: Tx) -> None:
        found(tx, Session, id).applied = applied.state

    await service.store.write(mark)


def _start_diff(tx: Tx, ref: str, everything: bool) -> int | None:
    session = found(tx, Session, ref)
    if not session.machine_id or session.workspace == "none":
        return None
    machine = tx.get_one(Machine, session.machine_id)
    if machine.owner:
        raise HTTPException(409, f"{session.ref} worked directly in the folders of {machine.id}, so it has no diff")
    if session.workspace == "removed" and session.saved_job_id:
        brought_back = session.applied == tx.get_one(Job, session.saved_job_id).output.strip()
        return None if brought_back and not everything else session.saved_job_id
    if not machine.online(tx.now):
        raise HTTPException(503, f"The machine {session.machine_id}, which has this workspace, is offline")
    job = jobs.create(tx, session, operations.Diff(since=None if everything else session.applied))
    if not session.live:
        jobs.release(tx, session)
    return job.id


def _finished_diff(tx: Tx, number: int) -> Diff:
    job = tx.get_one(Job, number)
    if not job.succeeded or not job.files:
        raise HTTPException(502, f"The machine could not make the diff: {job.output or job.state}")
    patch, machine = views.file(tx, job.files[0]), tx.get_one(Machine, job.session.machine_id)
    notes = [line for file in job.files[1:] for line in tx.get_one(File, file).content.decode().splitlines()]
    state = job.output.strip()
    is_empty = b"diff --git " not in tx.get_one(File, job.files[0]).content  # it may still name a checkout's commit
    return Diff(patch=None if is_empty else patch, workspace=machine.workspace, state=state, left_out=notes)
