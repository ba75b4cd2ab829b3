"""The liveness sweep. It needs no model, and any number of processes may run it."""

from sqlalchemy import delete, or_, select, update

from nightdesk.shared.base.broker import Broker, Lane, Queue
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Owner, Pause
from nightdesk.shared.domain.work import approvals
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state, owners
from nightdesk.shared.turns.background import surviving
from nightdesk.watchdog.sweep import absence, cleanup


async def sweep(store: Store, broker: Broker, settings: Settings) -> None:
    """Enqueue every expired lease and every turn that is due. Recovery is then an ordinary turn."""
    if unclaimed := await store.read(_unclaimed):
        queued = await broker.queued()
        for queue, owner, lane in unclaimed:
            if owner not in queued:
                broker.enqueue(queue, owner, lane)
    await store.check()
    with surviving("Expiring approvals"):
        if await store.read(approvals.overdue):
            await store.write(approvals.expire)
    with surviving("Looking for absent machines"):
        if await store.read(absence.due, settings.daemon, store.uptime):
            await store.write(absence.act, settings.daemon, store.uptime)
    with surviving("Removing old workspaces"):
        if await store.read(cleanup.due, settings.daemon):
            await store.write(cleanup.act, settings.daemon)


def take_over(tx: Tx, holder: str) -> None:
    """At start-up, don't wait out a dead predecessor's leases, nor a hold that new settings may have ended."""
    tx.execute(update(Owner).where(Owner.lease_until.is_not(None), Owner.holder == holder).values(lease_until=0))
    paused = Owner.queue.in_(select(Pause.role))
    tx.execute(update(Owner).where(Owner.due_at == Owner.not_before, paused).values(due_at=tx.now, not_before=0))
    tx.execute(delete(Pause))
    tx.execute(update(Owner).where(Owner.held_by.is_not(None), Owner.due_at.is_not(None)).values(due_at=tx.now))


def _unclaimed(tx: Tx) -> list[tuple[Queue, str, Lane]]:
    query = select(Owner.queue, Owner.id, Owner.lane).where(or_(Owner.lease_until <= tx.now, Owner.due_at <= tx.now))
    if halt_state.current(tx):
        query = query.where(owners.RUNS_WHILE_HALTED)
    return [(queue, owner, Lane(lane)) for queue, owner, lane in tx.execute(query)]
