"""Child sessions. A child speaks only to its parent, and starts from its parent's changes."""

from collections.abc import Sequence

from nightdesk.shared.base.text import new_event, optional
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Job, Session
from nightdesk.shared.domain.work import inbox, jobs


def children(tx: Tx, session: Session) -> list[Session]:
    return tx.rows(Session, parent_id=session.id)


def live(tx: Tx, session: Session) -> list[Session]:
    return [child for child in children(tx, session) if child.live]


def family(tx: Tx, session: Session) -> list[Session]:
    """Return the session and all its descendants."""
    return [session, *(member for child in children(tx, session) for member in family(tx, child))]


def tell_parent(tx: Tx, child: Session, outcome: str, text: str, files: Sequence[int] = ()) -> None:
    if (parent := child.parent) is None or not parent.live:
        return
    paths = {f"~/attachments/{child.ref}/{tx.get_one(File, number).name}": number for number in files}
    for path, number in paths.items():
        jobs.create(tx, parent, operations.Put(path=path, file=number))
    event = new_event("child", session=child.ref, outcome=outcome, text=text)
    inbox.put(tx, parent, "job", event | optional(files=list(paths)))


def inherit(tx: Tx, child: Session, parent: Session) -> None:
    """Ask for the parent's diff. The child restores it as a cleaned-up session restores its own."""
    if parent.workspace != "none" and not (parent.machine and parent.machine.owner):
        child.saved_job_id = jobs.create(tx, parent, operations.Diff(wakes=child.id)).id


def awaits_workspace(tx: Tx, child: Session) -> bool:
    if not (child.parent_id and child.saved_job_id and child.workspace == "none"):
        return False
    diff = tx.get_one(Job, child.saved_job_id)
    if diff.state == "open":
        return True
    if diff.succeeded and diff.files and tx.get_one(File, diff.files[0]).size:
        child.workspace = "removed"
        return False
    child.saved_job_id = None
    if not diff.succeeded:
        text = f"Your workspace lacks your parent's changes, which could not be copied: {diff.output}"
        inbox.put(tx, child, "task", new_event("workspace", text=text))
    return False
