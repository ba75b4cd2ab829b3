"""What a person may do with a session's changes. Each check raises a `UserError` that says why not.

A route makes the same check as the page that offers it.
"""

import base64
from collections.abc import Mapping
from pathlib import Path

from nightdesk.router.access.people import Caller
from nightdesk.router.changes import patches
from nightdesk.router.changes.latest import Latest
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Pull, Session
from nightdesk.shared.domain.work import jobs, pulls
from nightdesk.shared.settings import repositories
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state

MOVED_ON = "The session has changed more since this diff. Look at it again first."


def workspace(session: Session, caller: Caller, workspaces: Mapping[str, Path]) -> Path:
    """Return the folder to which the caller may apply the changes. It is the operator's, who runs what is in it."""
    if not (folder := workspaces.get(session.machine_id or "")):
        raise UserError("The service has no workspace folder of its own that this session worked on.")
    if spaces.is_public(session.space):
        raise UserError("This session worked for outsiders, and had no copy of the workspace.")
    if not caller.is_operator:
        raise UserError("Only the operator may write into the service's workspace.")
    return folder


def unopened(tx: Tx, session: Session, settings: Settings) -> dict[Pull, str]:
    """Return the pull requests that a person may open now, each with its checkout's folder in the workspace."""
    granted = repositories.granted(settings, session.space)
    if not granted:
        raise UserError("No repository is connected to this space.")
    if session.parent_id:
        raise UserError(f"A fork opens none. Its work goes to {session.root.ref}.")
    if not (every := pulls.of_session(tx, session)):
        raise UserError("This session has no checkout of a repository. Send it a follow-up to ask for one.")
    if not (new := [pull for pull in every if pull.state == "new" and not pull.number]):
        is_asked = any(pull.state == "asked" for pull in every)
        raise UserError("It waits for approval." if is_asked else "It has one. Send a follow-up to add to it.")
    if session.at_work or session.state in ("queued", "running"):
        raise UserError("The session is still at work. Wait for it, stop it, or ask it for one.")
    if session.speculative:
        raise UserError("Nobody asked for this work. Send it a follow-up to ask for one.")
    if halt_state.current(tx):
        raise UserError("All work is halted.")
    if not (session.machine and session.machine.online(tx.now)):
        raise UserError(f"The machine {session.machine_id}, which has this workspace, is offline.")
    folders = {}
    for step in jobs.checkouts(tx, session):
        checkout = operations.Checkout.of(tx.get_one(Job, step.step_of))
        folders[checkout.repository] = operations.Command.of(step).checks_out or ""
    if not (found := {pull: folders[pull.repository] for pull in new if pull.repository in folders.keys() & granted}):
        raise UserError("Its checkout is not in this diff, or no longer granted. Send it a follow-up to ask for one.")
    return found


def opening(tx: Tx, session: Session) -> Job | None:
    """Return the job that is opening a pull request for a person, if there is one."""
    running = tx.rows(Job, session_id=session.id, state="open", by_service=True)
    return next((job for job in running if isinstance(job.operation, operations.Propose) and job.operation.by), None)


def open_pull(tx: Tx, pull: Pull, folder: str, latest: Latest, asked: operations.Propose) -> Job:
    """Start the job that commits the files of the diff, and then does all that a Worker's own call would."""
    assert latest.patch
    if not (paths := patches.paths_under(latest.patch.content, folder)):
        raise UserError(f"Nothing has changed in {pull.repository}.")
    listed = base64.b64encode(b"".join(path + b"\0" for path in paths)).decode()
    return jobs.create_service_job(tx, pull.session, asked.changed(pull=pull.id, commits=listed))
