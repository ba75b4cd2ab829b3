"""What each running task last did, in a line."""

import json
from collections.abc import Sequence

from sqlalchemy import select

from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session, Step
from nightdesk.shared.model.replies import Call, calls_of

_CHARS = 140
_SUBJECTS = ("path", "url", "repository", "query", "brief", "title", "text", "name", "job")
# A reply that only says that it waits tells less than the command before it.
_LAST_ACT = (
    select(Step.id)
    .where(Step.owner_id == Session.prefix + Session.id.cast(Step.owner_id.type), Step.type == "reply")
    .where(Step.created_at <= Session.acted_at)
    .order_by(Step.id.desc())
    .limit(1)
    .scalar_subquery()
)


def latest_steps(tx: Tx, sessions: Sequence[Session]) -> dict[str, str]:
    """Return the lines by session, for those that have acted since they began or were reopened."""
    acted = [session.id for session in sessions if session.acted_at >= session.began_at and session.at_work]
    found = tx.execute(select(Session.id, _LAST_ACT).where(Session.id.in_(acted))) if acted else ()
    steps = tx.copies(Step, id=[step for _, step in found if step])
    return {step.owner_id: "; ".join(map(_described, calls_of(step.data)))[: 2 * _CHARS] for step in steps}


def _described(call: Call) -> str:
    arguments = json.loads(call.arguments)
    if isinstance(command := arguments.get("command"), str):
        return f"$ {headline(command[: 10 * _CHARS], _CHARS)}"
    subject = next((arguments[name] for name in _SUBJECTS if isinstance(arguments.get(name), str)), "")
    return headline(f"{call.name.replace('_', ' ')} {subject[: 10 * _CHARS]}", _CHARS)
