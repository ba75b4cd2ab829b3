"""The spans of triggers, sessions, jobs and messages. Each is sent once its transaction has committed."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from nightdesk.shared.base.text import clip
from nightdesk.shared.db import operations
from nightdesk.shared.db.schema import Job, Message, Session, Trigger
from nightdesk.shared.tracing import spans
from nightdesk.shared.tracing.model_calls import MOST_CHARS
from nightdesk.shared.tracing.spans import Span

if TYPE_CHECKING:
    from nightdesk.shared.db.tx import Tx

_HOUSEKEEPING = ("release", "remove", "diff")  # also done for a session that has ended


def received(tx: "Tx", trigger: Trigger) -> None:
    if trigger.trace:
        attributes = _about(trigger) | {"nightdesk.source": trigger.source, "nightdesk.kind": trigger.kind}
        span = Span(f"receive {trigger.source}", trigger.trace, tx.now, tx.now, attributes, "CONSUMER")
        tx.after_commit(spans.send, span)


def routed(trigger: Trigger) -> list[Callable[[], object]]:
    """Return what to call, once committed, for a trigger that has entered a state."""
    if trigger.state == "pending" or not (ids := trigger.trace and spans.under(trigger.trace)):
        return []
    session = Session.ref_of(trigger.session_id) if trigger.session_id else None
    attributes = _about(trigger) | {"nightdesk.state": trigger.state, "nightdesk.session": session}
    error = "failed" if trigger.state == "failed" else None
    span = Span(f"route {trigger.kind}", ids, trigger.created_at, time.time(), attributes, error=error)
    return [partial(spans.send, span)]


def session_ended(tx: "Tx", session: Session) -> None:
    if session.trace and spans.is_on():
        attributes = _about(session) | {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": (agent := session.agent or "worker"),
            "gen_ai.conversation.id": session.ref,
            "nightdesk.state": session.state,
        }
        error = "failed" if session.state == "failed" else None
        span = Span(f"invoke_agent {agent}", session.trace, session.began_at, tx.now, attributes, error=error)
        tx.after_commit(spans.send, span)


def job_ended(tx: "Tx", job: Job) -> None:
    if not spans.is_on() or job.operation.type in _HOUSEKEEPING:
        return
    if ids := job.session.trace and spans.under(job.session.trace):
        attributes = _about(job) | {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": job.operation.type,
            "nightdesk.state": job.state,
            "process.exit.code": job.exit_code,
        }
        if spans.shows_text(job.space):
            command = job.operation.command if isinstance(job.operation, operations.Command) else None
            attributes["gen_ai.tool.call.arguments"] = command and clip(command, MOST_CHARS)
            attributes["gen_ai.tool.call.result"] = clip(job.output, MOST_CHARS)
        error = None if job.succeeded or job.state == "stopped" else "failed" if job.state == "exited" else job.state
        span = Span(f"execute_tool {job.operation.type}", ids, job.created_at, tx.now, attributes, error=error)
        tx.after_commit(spans.send, span)


def delivered(tx: "Tx", message: Message) -> None:
    """Report a message that was sent, or has failed for good, in the trace of what it answers."""
    if not spans.is_on():
        return
    about = [each.trace for each in tx.rows(Trigger, id=message.triggers)]
    about += [each.trace for each in tx.rows(Session, id=[message.session_id or 0])]
    parents = list(dict.fromkeys(filter(None, about)))
    if ids := parents and spans.under(parents[0]):
        channel, error = message.thread.via or "home", "failed" if message.state == "failed" else None
        span = Span(
            f"deliver {channel}", ids, message.created_at, tx.now, _about(message), "PRODUCER", error, parents[1:]
        )
        tx.after_commit(spans.send, span)


def _about(row: Trigger | Session | Job | Message) -> dict[str, spans.Value | None]:
    """Of a space only its kind is told, since its name is a person's or a room's."""
    return {f"nightdesk.{type(row).__name__.lower()}": row.ref, "nightdesk.space": row.space.partition(":")[0]}
