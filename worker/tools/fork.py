"""`fork`: a Worker starts a child session."""

import json
from typing import Any

from pydantic import Field
from sqlalchemy import select

from nightdesk.shared.base.broker import Lane
from nightdesk.shared.base.text import Event, new_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import InboxItem, Session
from nightdesk.shared.domain.work import forks, inbox, sessions
from nightdesk.shared.model.tools import Text, ToolError
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.worker.tools.base import WorkerTool

_ROLE = (
    "You are a fork. Your report goes to your parent, and to no person; attach any file that it needs, such as a "
    "patch. You have your own workspace, with your parent's changes so far. `recall` opens your ancestors' steps."
)


class Fork(WorkerTool):
    """Start a child Worker on a separate part of a large task, in a copy of your workspace. Its result comes as an
    event, and `stop` takes its id."""

    brief: Text = Field(description="It sees none of your conversation.")
    model: str | None = Field(None, description="One of the brief's `fork_models`. Default: yours.")

    @classmethod
    def is_offered(cls, settings: Settings) -> bool:
        return settings.worker.fork_depth > 0

    @classmethod
    def unusable(cls, session: Session, settings: Settings) -> str | None:
        is_deepest = len(_lineage(session)) > settings.worker.fork_depth
        return "forks may go no deeper. Do this part yourself." if is_deepest else None

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str:
        ancestors, limits = _lineage(session), settings.worker
        forked = sum(each.created_at >= session.root.began_at for each in forks.family(tx, session.root)[1:])
        if forked >= limits.fork_count:
            raise ToolError(f"this task has had its {limits.fork_count} forks. Do this part yourself.")
        if self.model not in (None, *(known := roles.choices(settings.models))):
            raise ToolError(f"there is no such model. Leave it out, or name one of: {', '.join(known)}.")
        same: dict[str, Any] = {"parent": session, "machine": session.machine, "model": self.model or session.model}
        child = sessions.create(
            tx, session.space, session.requester, self.brief, speculative=session.speculative, cause=session, **same
        )
        child.investigating = session.investigating
        owners.SESSION.of(tx, child).lane = max(owners.SESSION.of(tx, session).lane, Lane.ASKED.value)
        for event in _opening_events(tx, child, ancestors):
            inbox.put(tx, child, "task", event)
        forks.inherit(tx, child, session)
        return f"Forked {child.ref}. Do other work, or reply with no tool call to wait for it."


def _lineage(session: Session) -> list[Session]:
    return [session, *(_lineage(session.parent) if session.parent else [])]


def _opening_events(tx: Tx, child: Session, ancestors: list[Session]) -> list[Event]:
    """Return the fork's first events: what its root was told of its surroundings, but not what people said."""
    given = select(InboxItem.line).filter_by(session_id=child.root.id, kind="task", trigger_id=None)
    told = [json.loads(line) for line in tx.scalars(given.order_by(InboxItem.id))]
    # A purge leaves no brief, and speculation that became an investigation has two.
    latest = next((event for event in reversed(told) if event["kind"] == "brief"), new_event("brief"))
    brief = {key: value for key, value in latest.items() if key not in ("speculative", "on_call")}
    own = new_event("fork", ancestors=[ancestor.ref for ancestor in ancestors], text=_ROLE)
    return [brief | {"text": child.brief}, *(event for event in told if event["kind"] not in ("brief", "earlier")), own]
