"""The page that shows a session's diff by file, with what can be done with it."""

import re
from collections import defaultdict
from threading import Lock

from cachetools import LRUCache, cached
from sqlalchemy import LargeBinary, func, select

from nightdesk.router.changes import actions, latest, patches
from nightdesk.router.web.dashboard.pages.session import follow_ups
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.router.web.deps import found
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, File, Pull, Session, Trigger

_LISTED = 100  # files in the list, around those of the page
_COMMENTS = 200
# As static/changes.js words a follow-up.
_COMMENT = re.compile(r"On this line of (s\d+)'s changes:\n\n    (.*)\n    (.*)\n\n((?s:.*))")


def load(tx: Tx, visit: Visit) -> Values:
    session = found(tx, Session, visit.asked["id"])
    shown = latest.of(tx, session)
    outline = _outline(tx, shown.job.nonce, shown.patch.id) if shown.job and shown.patch else patches.Outline([])
    asked = visit.asked.get("page", "")
    number = max(1, min(int(asked) if re.fullmatch("[0-9]{1,9}", asked) else 1, len(outline.pages)))
    parts = outline.pages[number - 1] if outline.pages else []
    first = max(0, min(parts[0].number - _LISTED // 4, len(outline.changes) - _LISTED)) if parts else 0
    values: Values = {"session": session, "latest": shown, "outline": outline, "number": number}
    values["listed"] = list(enumerate(outline.changes[first : first + _LISTED], first))
    values["parts"] = _with_lines(tx, shown.patch, parts) if shown.patch and parts else []
    values["left_out"] = latest.left_out(tx, shown.job) if shown.job else []
    values["comments"] = _comments(tx, session)
    values["approvals"] = tx.rows(Approval, session_id=session.id, state="pending", kind="pull")
    values["pulls"] = [pull for pull in tx.rows(Pull, session_id=session.id) if pull.url]
    return values | _offers(tx, visit, session)


def _weight(outline: patches.Outline) -> int:
    return 100 + len(outline.changes) + len(outline.pages)


@cached(LRUCache(200_000, _weight), key=lambda tx, nonce, file: (nonce, file), lock=Lock())
def _outline(tx: Tx, nonce: str, file: int) -> patches.Outline:
    """The job's nonce tells a restored store's file from an earlier one with its id."""
    return patches.outline(tx.get_one(File, file).content)


def _with_lines(tx: Tx, patch: File, parts: list[patches.Part]) -> list[tuple[patches.Part, list[patches.Line]]]:
    start, end = parts[0].start, parts[-1].end
    piece = func.substr(File.content, start + 1, end - start, type_=LargeBinary)
    data = tx.scalar(select(piece).where(File.id == patch.id)) or b""
    return [(part, list(patches.lines(data[part.start - start : part.end - start], part))) for part in parts]


def _comments(tx: Tx, session: Session) -> dict[str, list[tuple[str, Trigger, str]]]:
    """Return the follow-ups about lines, by `PATH:LINE`, each with the line that it quoted and its own words."""
    comments = defaultdict(list)
    for trigger in tx.scalars(follow_ups(session).limit(_COMMENTS)).all()[::-1]:
        if (comment := _COMMENT.match(trigger.text)) and comment[1] == session.ref:
            comments[comment[2]].append((comment[3], trigger, comment[4]))
    return dict(comments)


def _offers(tx: Tx, visit: Visit, session: Session) -> Values:
    """Return where the changes can go, and for each action that is not offered, why."""
    service = visit.service
    offers: Values = {"workspace": None, "no_apply": None, "unopened": [], "no_pull": None}
    try:
        offers["workspace"] = actions.workspace(session, service.caller, service.workspaces)
    except UserError as error:
        offers["no_apply"] = str(error)
    try:
        offers["unopened"] = list(actions.unopened(tx, session, service.settings))
    except UserError as error:
        offers["no_pull"] = str(error)
    return offers
