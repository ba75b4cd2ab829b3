"""Prometheus gauges for the whole service. They are read from SQL, so every router reports the same."""

from collections.abc import Iterable
from typing import Any, get_args

from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import func, select

from nightdesk.shared.base.broker import Queue
from nightdesk.shared.db import schema
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Listener, Machine, Message, Owner, Session, Trigger
from nightdesk.shared.domain.calls import model_retries
from nightdesk.shared.turns import heartbeats


def read(tx: Tx) -> list[GaugeMetricFamily]:
    def by_state(table: Any, states: object) -> dict[str, float]:
        counts: dict[str, int] = dict(tx.execute(select(table.state, func.count()).group_by(table.state)).all())
        return {state: counts.get(state, 0) for state in get_args(states)}

    def oldest_pending(table: Any, *where: Any) -> float:
        first = tx.scalar(select(func.min(table.created_at)).where(table.state == "pending", *where))
        return tx.now - (first or tx.now)

    drafts = select(Message.thread_id).where(Message.state == "pending", Message.draft == "asked")
    unsent = oldest_pending(Message, Message.thread_id.not_in(drafts))  # a draft waits for a person
    failing = tx.count(
        Listener, (Listener.problem.is_not(None) & (Listener.lease_until > tx.now)) | Listener.refusal.is_not(None)
    )
    due = select(Owner.queue, func.count(), func.min(Owner.due_at)).where(Owner.due_at <= tx.now)
    waiting = {queue: (count, tx.now - (since or 0)) for queue, count, since in tx.execute(due.group_by(Owner.queue))}
    depth, age = ({queue: waiting.get(queue, (0, 0))[i] for queue in get_args(Queue)} for i in (0, 1))
    online = [machine for machine in tx.scalars(select(Machine)) if machine.online(tx.now)]
    personal = sum(machine.owner is not None for machine in online)
    paused = {pause.role for pause in model_retries.current(tx)}
    return [
        _labelled("triggers", "Stored triggers", "state", by_state(Trigger, schema.TriggerState)),
        _labelled("sessions", "Stored sessions", "state", by_state(Session, schema.SessionState)),
        _labelled("messages", "Stored messages", "state", by_state(Message, schema.MessageState)),
        _labelled("queue_depth", "Turns that are due and have no slot", "queue", depth),
        _labelled("queue_oldest_seconds", "How long the oldest of them has waited", "queue", age),
        _labelled("machines_online", "Machines", "kind", {"pool": len(online) - personal, "personal": personal}),
        _labelled(
            "paused", "1 while a role waits for its provider", "role", {r: r in paused for r in ("router", "worker")}
        ),
        plain("trigger_oldest_seconds", "Age of the oldest undecided trigger", oldest_pending(Trigger)),
        plain("outbox_oldest_seconds", "Age of the oldest undelivered message", unsent),
        plain("channels_failing", "Channels whose connection or polling has a problem", failing),
        plain("watchdog_last_run_timestamp_seconds", "0 if it never ran", heartbeats.last(tx, "watchdog")),
    ]


def plain(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"nightdesk_{name}", meaning, value)


def _labelled(name: str, meaning: str, label: str, values: dict[str, Any]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"nightdesk_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family


class Snapshot:
    """Lets prometheus-client write out gauges that have been read already."""

    def __init__(self, families: Iterable[GaugeMetricFamily]) -> None:
        self._families = families

    def collect(self) -> Iterable[GaugeMetricFamily]:
        return self._families
