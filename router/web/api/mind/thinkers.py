"""`/v1/thinkers`: each thinker's state and log, and turning it on and off."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query
from pydantic import BaseModel, Field
from sqlalchemy import select

from nightdesk.router.agent_files.thinkers import folder as folders
from nightdesk.router.agent_files.thinkers import state, waking
from nightdesk.router.agent_files.thinkers.folder import Folder
from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Page, Paged, Served, operator_only, page
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Thinker, ThinkerLog
from nightdesk.shared.domain.history import audit, stream
from nightdesk.shared.turns import halt_state

State = Literal["starting", "watching", "running", "stopping", "stopped", "disabled", "halted", "blocked"]

routes = APIRouter(tags=["thinkers"])


class ThinkerView(BaseModel):
    name: str
    state: State
    problem: str | None = Field(description="Why it is blocked")
    subscriptions: list[folders.Subscription]
    queued: int = Field(description="Messages and actions that it has yet to get")
    runs: int
    failures: int


class LogEntry(BaseModel):
    id: str
    ts: datetime
    text: str
    state: str | None = Field(description="Of its job. Null for a note")
    exit_code: int | None
    output: str


@routes.get("/thinkers")
async def list_thinkers(service: Served, paging: Paged) -> Page[ThinkerView]:
    """List thinkers by name, with their states."""

    def load(tx: Tx) -> Page[Any]:
        found = [folder for name, folder in sorted(folders.load(tx).items()) if name > (paging.after or "")]
        return Page(items=[_view(tx, folder) for folder in found[: paging.limit]], more=len(found) > paging.limit)

    return await service.store.read(load)


@routes.get("/thinkers/{name}")
async def get_thinker(name: str, service: Served) -> ThinkerView:
    """Return a thinker's state."""
    return await service.store.read(lambda tx: _view(tx, _found(tx, name)))


@routes.get("/thinkers/{name}/log")
async def thinker_log(
    name: str,
    service: Served,
    paging: Paged,
    last: Annotated[int | None, Query(ge=1, le=1000, description="Only this many of the latest entries")] = None,
) -> Page[LogEntry]:
    """List a thinker's log, or only its `last` entries."""

    def load(tx: Tx) -> Page[Any]:
        where = [ThinkerLog.thinker == _found(tx, name).name]
        if last:
            newest = select(ThinkerLog.id).where(*where).order_by(ThinkerLog.id.desc()).limit(last)
            where.append(ThinkerLog.id.in_(newest))
        return page(tx, ThinkerLog, _entry, paging, *where)

    return await service.store.read(load)


@routes.post("/thinkers/{name}/start", dependencies=[Depends(operator_only)])
async def start_thinker(name: str, service: Served) -> ThinkerView:
    """Turn a thinker on. It goes on from where it was stopped."""
    return await service.store.write(_switch, name, service.caller.name, on=True)


@routes.post("/thinkers/{name}/stop")
async def stop_thinker(name: str, service: Served) -> ThinkerView:
    """End a thinker's run, and keep it off until `start`. Any member may."""
    return await service.store.write(_switch, name, service.caller.name, on=False)


def _switch(tx: Tx, name: str, by: str, *, on: bool) -> ThinkerView:
    folder = _found(tx, name)
    if on and folder.has("disabled"):
        raise UserError(f"{name} is turned off by the file thinkers/{name}/disabled in the data folder. Delete that")
    thinker = tx.get(Thinker, name) or state.enrol(tx, name)
    if thinker.stopped == on:
        thinker.stopped, thinker.problem = not on, None
        state.note(tx, thinker, f"{by} {'started' if on else 'stopped'} it")
        audit.record(tx, "thinker-started" if on else "thinker-stopped", name)
        tx.topics.add(stream.TOPIC)
    return _view(tx, folder)


def _found(tx: Tx, name: str) -> Folder:
    if (folder := folders.load(tx).get(name)) is None:
        raise HTTPException(404, f"There is no thinker {headline(clean(name), 70)}")
    return folder


def _view(tx: Tx, folder: Folder) -> ThinkerView:
    known = tx.get(Thinker, folder.name)
    thinker = known or Thinker(name=folder.name, runs=0, failures=0)
    with tx.everywhere():  # its sandbox's session is in no person's space
        condition, problem = _state(tx, thinker, folder)
    queued = waking.queued(tx, known, folder) if known else 0
    return views.of(
        ThinkerView, thinker, state=condition, problem=problem, subscriptions=folder.subscriptions, queued=queued
    )


def _state(tx: Tx, thinker: Thinker, folder: Folder) -> tuple[State, str | None]:
    if state.is_off(tx, thinker, folder):
        if thinker.installed or thinker.doing:
            return "stopping", None
        return "disabled" if folder.has("disabled") else "halted" if halt_state.current(tx) else "stopped", None
    machine = state.machine_of(tx, thinker)
    if folder.problem or thinker.problem:
        return "blocked", folder.problem or thinker.problem
    if not (machine and machine.online(tx.now)):
        return "blocked", f"its machine, {machine.id}, is offline" if machine else "no shared machine is online"
    if not machine.sandbox:
        return "blocked", machine.problem
    if thinker.doing in ("step", "idle"):
        return "running", None
    return "watching" if thinker.installed and not thinker.doing else "starting", None


def _entry(tx: Tx, entry: ThinkerLog) -> LogEntry:
    with tx.everywhere():  # a thinker's jobs are in no person's space
        job = tx.get(Job, entry.job_id) if entry.job_id else None
    ending = {"state": None, "exit_code": None, "output": ""}
    return views.of(LogEntry, entry, **({name: getattr(job, name) for name in ending} if job else ending))
