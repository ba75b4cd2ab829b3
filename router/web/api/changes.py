"""A session's changes: fetching them, applying them to the workspace, and opening a pull request with them."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from nightdesk.router.access import masking
from nightdesk.router.changes import actions, folder, latest
from nightdesk.router.outbox import views
from nightdesk.router.service_jobs.forge import by_hand
from nightdesk.router.web.deps import Acting, Body, Served, Service, found, job_ended
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, File, Job, Machine, Pull, Session
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import jobs, pulls
from nightdesk.shared.model.tools import Text

_DIFF_SECONDS = 120
_LATE = f"The session's machine gave no diff in {_DIFF_SECONDS} s"
_STATE = "^[0-9a-f]{40,64}$"
_applying = asyncio.Lock()  # only `nightdesk up` has a workspace, and it is one process

routes = APIRouter(tags=["sessions"])


class Diff(BaseModel):
    patch: views.File | None = Field(description="In `git diff --binary` form; null if nothing changed")
    workspace: str | None = Field(description="The folder that the session has a copy of")
    state: str | None = Field(description="Send this to `applied` once the patch is applied")
    left_out: list[str] = Field(default=[], description="Changed files that the patch leaves out, each with the cause")


class Applied(BaseModel):
    state: str = Field(pattern=_STATE)


class Seen(Body):
    state: str = Field(pattern=_STATE, description="That of the diff which was looked at")


class Written(BaseModel):
    workspace: str
    changed: bool = Field(description="False if the changes were there already")


class NewPull(Seen):
    repository: str
    title: Text = Field(max_length=200)
    body: str = Field("", max_length=30_000)
    draft: bool = False


class Opened(BaseModel):
    url: str | None = Field(description="Null until it is approved")
    approval: str | None = Field(description="The approval that it waits for")


@routes.post("/sessions/{id}/diff")
async def diff_session(id: str, service: Served, everything: bool = False) -> Diff:
    """Return what the session changed since its changes were last applied, or with `everything` since it began."""
    number = await service.store.write(_start_diff, id, everything)
    if number is not None:
        await job_ended(service, number, _DIFF_SECONDS, _LATE)
    return await service.store.read(lambda tx: _diff_of(tx, tx.get_one(Job, number) if number else None))


@routes.post("/sessions/{id}/changes")
async def latest_changes(id: str, service: Served, again: bool = False) -> Diff:
    """Return all that the session changed. The last such diff is reused while nothing has run since, unless `again`."""

    def take(tx: Tx) -> Job | None:
        known = latest.of(tx, session := found(tx, Session, id))
        if known.behind and not known.can_take:
            raise _offline(session)
        return latest.take(tx, session, again=again)

    if job := await service.store.write(take):
        await job_ended(service, job.id, _DIFF_SECONDS, _LATE)
    return await service.store.read(lambda tx: _diff_of(tx, latest.of(tx, found(tx, Session, id)).job))


@routes.post("/sessions/{id}/applied", status_code=204)
async def mark_applied(id: str, applied: Applied, service: Served) -> None:
    """Record that a diff was applied, so that later diffs start from this state."""

    def mark(tx: Tx) -> None:
        (session := found(tx, Session, id)).applied = applied.state
        audit.record(tx, "changes-applied", session.ref, space=session.space, to_own_folder=True)

    await service.store.write(mark)


@routes.post("/sessions/{id}/apply")
async def apply_changes(id: str, seen: Seen, service: Served) -> Written:
    """Apply what is not yet applied to the `--workspace` of `nightdesk up`, all or none of it. Operator only."""

    def record(tx: Tx, changed: bool) -> None:
        (session := found(tx, Session, id)).applied = seen.state
        if changed:
            audit.record(tx, "changes-applied", session.ref, space=session.space)

    async with _applying:
        session = await service.store.read(found, Session, id)
        try:
            target = actions.workspace(session, service.caller, service.workspaces)
        except UserError as error:
            raise HTTPException(409 if service.caller.is_operator else 403, str(error)) from None
        if session.applied == seen.state:
            return Written(workspace=str(target), changed=False)
        diff = await diff_session(id, service)
        # In a checkout, the same files can have another state when they are compared with what was applied.
        if diff.state != seen.state and (await diff_session(id, service, everything=True)).state != seen.state:
            raise HTTPException(409, actions.MOVED_ON)
        changed = bool(diff.patch and await _write(service, diff.patch, target))
        await service.store.write(record, changed)
        return Written(workspace=str(target), changed=changed)


@routes.post("/sessions/{id}/pull")
async def open_pull_request(id: str, asked: NewPull, service: Served, person: Acting) -> Opened:
    """Commit the changes in a resting session's checkout, and open a pull request as its Worker would."""

    def start(tx: Tx) -> tuple[int, int | None]:
        session = found(tx, Session, id)
        pull = pulls.in_repository(tx, session, asked.repository)
        if (job := actions.opening(tx, session)) and pull and operations.Propose.of(job).pull == pull.id:
            return pull.id, job.id
        if pull and (pull.number or pull.state in ("asked", "approved")):
            return pull.id, None
        places = actions.unopened(tx, session, service.settings)
        if not pull or pull not in places:
            raise UserError(f"The session has a checkout only of {', '.join(each.repository for each in places)}.")
        if (shown := latest.of(tx, session)).behind or shown.state != asked.state:
            raise UserError(actions.MOVED_ON)
        secrets = service.vault.to_mask(tx, session.space)
        if leaked := masking.found_in(f"{asked.title}\n{asked.body}".encode(errors="replace"), secrets):
            raise UserError(f"Nothing was sent: this holds the secret {leaked}. Take it out.")  # nor committed
        wish = operations.Propose(pull=pull.id, title=asked.title, body=asked.body, draft=asked.draft, by=person)
        audit.record(tx, "pull-requested", session.ref, by=person, space=session.space, repository=pull.repository)
        return pull.id, actions.open_pull(tx, pull, places[pull], shown, wish).id

    def outcome(tx: Tx) -> Opened:
        if job and not (ended := tx.get_one(Job, job)).succeeded:
            raise UserError(ended.output)
        approval = tx.first(Approval, pull_id=pull, state="pending")
        return Opened(url=tx.get_one(Pull, pull).url, approval=approval.ref if approval else None)

    pull, job = await service.store.write(start)
    if job:
        await job_ended(service, job, by_hand.WAIT_SECONDS, "It is still being opened. You will be told how that ends")
    return await service.store.read(outcome)


async def _write(service: Service, file: views.File, target: Path) -> bool:
    """Apply the patch. Return False if it is there already, as after a crash or when it was applied by hand."""
    patch = await service.store.read(lambda tx: found(tx, File, file.id).content)
    if problem := await asyncio.to_thread(folder.misfit, target, patch):
        if not await asyncio.to_thread(folder.misfit, target, patch, reverse=True):
            return False
        raise UserError(
            f"Nothing was changed, because the patch does not fit {target} as it is now ({problem}). "
            "Download it to merge it by hand."
        )
    # The service's own umask would hide new files from everyone else.
    if problem := await asyncio.to_thread(folder.change, target, patch, 0o022):
        raise UserError(f"git could not apply the changes: {problem}")
    return True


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
        raise _offline(session)
    job = jobs.create(tx, session, operations.Diff(since=None if everything else session.applied))
    if not session.live:
        jobs.release(tx, session)
    return job.id


def _offline(session: Session) -> HTTPException:
    return HTTPException(503, f"The machine {session.machine_id}, which has this workspace, is offline")


def _diff_of(tx: Tx, job: Job | None) -> Diff:
    if job is None:
        return Diff(patch=None, workspace=None, state=None)
    if not job.succeeded or not job.files:
        raise HTTPException(502, f"The machine could not make the diff: {job.output or job.state}")
    patch, machine = views.file(tx, job.files[0]), tx.get_one(Machine, job.session.machine_id)
    is_empty = b"diff --git " not in tx.get_one(File, job.files[0]).content  # it may still name a checkout's commit
    state, notes = job.output.strip(), latest.left_out(tx, job)
    return Diff(patch=None if is_empty else patch, workspace=machine.workspace, state=state, left_out=notes)
