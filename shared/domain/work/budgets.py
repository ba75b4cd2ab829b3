"""Caps on money and tokens. A call's likely cost is reserved before it is made, and put right afterwards.

A call goes ahead while what is spent and reserved is under each cap that applies. So however many sessions
race, a cap is passed by at most one call, plus whatever the calls in flight cost beyond their reservations.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import select

from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Rows
from nightdesk.shared.db.schema import Owner, Peer, Session, Tally, Thread, Usage
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import messages
from nightdesk.shared.model.models import Estimate
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings.main import Budget
from nightdesk.shared.turns import owners

LOW_PRIORITY_SHARE = 0.8  # of a daily cap: what unasked and public work may use
# Unless a token cap is set, these apply to models whose price is unknown, which no cap on money can hold.
UNPRICED_TOKENS = {"daily": 50_000_000, "person_daily": 25_000_000, "session": 10_000_000}
_LOOK_AGAIN_SECONDS = 30  # in case the calls that fill a cap die, and so wake nobody
_DAY_SECONDS = 86400


@dataclass(frozen=True)
class Payer:
    """Whose budgets a model call counts against."""

    name: str  # of the owner whose turn makes the call, or of whatever makes it outside a turn
    role: str  # as `nightdesk usage` lists it
    space: str
    generation: int = 0
    session_id: int | None = None
    person: str | None = None  # who pays when no session does
    unasked: bool = False
    overheard: bool = False  # it only reads talk, so it leaves requests a share of the session's own cap too

    @classmethod
    def of(cls, owner: Owner, session: Session | None = None, *, unasked: bool = False) -> "Payer":
        unasked |= bool(session and session.speculative)
        number = session.id if session else None
        return cls(owner.id, owner.queue, owner.space, owner.generation, number, unasked=unasked)


@dataclass(frozen=True)
class Refusal:
    cap: str  # "daily", "person_daily" or "session"
    spent: bool  # if not, it is only calls in flight that fill the cap, and they may yet cost less
    tally: Tally


def today(tx: Tx) -> str:
    return datetime.fromtimestamp(tx.now, UTC).date().isoformat()


def tally(tx: Tx, day: str, scope: str) -> Tally:
    return tx.get(Tally, (day, scope)) or tx.insert(nothing_spent(day, scope))


def nothing_spent(day: str, scope: str) -> Tally:
    return Tally(day=day, scope=scope, usd=0, tokens=0, unpriced_tokens=0, messages=0, allowances=1)


def needs(person: str | None = None, root: int | None = None) -> list[Rows]:
    """Return the tallies that a call will probably count against, for a transaction's plan."""
    day = datetime.now(UTC).date().isoformat()
    daily = Rows(Tally, day=day, scope=["", f"person:{person}"] if person else "")
    return [daily, Rows(Tally, day="", scope=f"session:{root}")] if root else [daily]


def reserve(tx: Tx, payer: Payer, caps: Budget, estimate: Estimate) -> Usage | Refusal:
    """Reserve a call's estimated cost, or return which cap refuses it."""
    usage = Usage(day=today(tx), space=payer.space, role=payer.role, owner_id=payer.name, generation=payer.generation)
    usage.person = payer.person
    if session := tx.get_one(Session, payer.session_id).root if payer.session_id else None:
        usage.person, usage.session_id = session.requester, session.id
    if peer := spaces.peer_in(payer.space):  # it pays for the Router and the judge too
        usage.person = spaces.peer_sender(peer)
        caps = _for(tx, caps, usage.person)
    share = LOW_PRIORITY_SHARE if payer.unasked or payer.overheard or spaces.is_public(payer.space) else 1
    tallies = _tallies(tx, usage)
    for cap, row in tallies.items():
        scale = session.allowances * (share if payer.overheard else 1) if session and cap == "session" else share
        scale = 1 if peer and cap == "person_daily" else scale
        if _is_full(caps, cap, scale, row, []):
            spent = _is_full(caps, cap, scale, row, _in_flight(tx, usage, cap))
            _wake_next(tx, tallies.values() if spent else [])
            return Refusal(cap, spent, row)
        if tx.family:  # others add to the tally meanwhile
            tx.family.room[row] = _room(caps, cap, scale, row)
    usage.tokens, usage.usd, usage.priced = estimate.tokens, estimate.usd or 0, estimate.usd is not None
    _count(usage, tallies, 1)
    _wake_next(tx, [row for cap, row in tallies.items() if row.awaited and not _is_full(caps, cap, 1, row, [])])
    if owner := tx.get(Owner, payer.name):
        owner.held_by = None
    return tx.insert(usage)


def settle(tx: Tx, usage_id: int, outcome: Reply | ModelError | None) -> None:
    """Replace a reservation with the real cost. One that is never settled stays spent: it may have been billed."""
    usage = tx.get_one(Usage, usage_id)
    tallies = _tallies(tx, usage)
    _wake_next(tx, tallies.values())
    if isinstance(outcome, ModelError) and outcome.abandoned:
        usage.settled = True
        return
    _count(usage, tallies, -1)
    reported = outcome.usage.get("input_tokens", 0) + outcome.usage.get("output_tokens", 0) if outcome else 0
    if outcome is None or (isinstance(outcome, ModelError) and not reported):
        tx.delete(usage)
        return
    usage.settled, usage.cached_tokens = True, outcome.usage.get("cached_tokens", 0)
    if reported:
        usage.tokens, usage.usd, usage.priced = reported, outcome.cost_usd, outcome.cost_usd > 0
    _count(usage, tallies, 1)


def wait(tx: Tx, owner: Owner, refusal: Refusal) -> None:
    """Park until a call in flight ends, or until the new day. A renewal, or a start with a higher cap, wakes it too."""
    owner.held_by = refusal.cap if refusal.spent else None
    tomorrow = (tx.now // _DAY_SECONDS + 1) * _DAY_SECONDS
    owners.park(tx, owner, tomorrow if refusal.spent else tx.now + _LOOK_AGAIN_SECONDS)
    owners.reset_failures(owner)
    if not refusal.spent:
        owner.next_at_cap, refusal.tally.awaited = refusal.tally.scope, True


def limits(caps: Budget, cap: str, row: Tally) -> dict[str, float]:
    """Return the cap, as often as it has been renewed, for each of the tally's sums that it applies to."""
    tokens = getattr(caps, f"{cap}_tokens")
    once = {"unpriced_tokens": UNPRICED_TOKENS[cap]} if tokens is None else {"tokens": tokens}
    return {name: most * row.allowances for name, most in {"usd": getattr(caps, f"{cap}_usd"), **once}.items()}


def at_daily_caps(tx: Tx, caps: Budget) -> list[str | None]:
    """Return the people who have spent today's budget, and None for the whole service if it has."""
    rows = [row for row in tx.rows(Tally, day=today(tx)) if row.scope.partition(":")[0] in ("", "person")]
    named = {row.scope.removeprefix("person:") or None: row for row in rows}
    return [
        person
        for person, row in named.items()
        if _is_full(_for(tx, caps, person), "person_daily" if person else "daily", 1, row, [])
    ]


def _for(tx: Tx, caps: Budget, person: str | None) -> Budget:
    """Return the caps, with a peer's own in place of a person's. One that has been removed may spend nothing."""
    if not (person and spaces.is_peer(person)):
        return caps
    peer = tx.get(Peer, person.partition(":")[2])
    usd, tokens = (peer.daily_usd, peer.daily_tokens) if peer else (0, 0)
    return caps.model_copy(update={"person_daily_usd": usd, "person_daily_tokens": tokens})


def renew(tx: Tx, caps: Budget, person: str | None) -> bool:
    """Give a person, or the whole service, today's budget once more. Return False if nothing is held by that cap."""
    cap = "person_daily" if person else "daily"
    held = {owner: tx.find(Session, owner.id) for owner in tx.rows(Owner, held_by=cap)}
    held = {owner: its for owner, its in held.items() if not person or (its and its.root.requester == person)}
    if not held and person not in at_daily_caps(tx, caps):
        return False
    row = tally(tx, today(tx), f"person:{person}" if person else "")
    if zero := next((name for name, most in limits(caps, cap, row).items() if not most), None):
        raise UserError(f"budget.{cap}_{zero} is 0, so there is nothing to renew. Raise it, and restart")
    row.allowances += 1
    audit.record(tx, "budget-renewed", person)
    for owner, session in held.items():
        owner.held_by = None
        if session and session.live:
            session.state = "queued"
        owners.wake(tx, owner)
    return True


def _wake_next(tx: Tx, tallies: Iterable[Tally]) -> None:
    """Wake the first owner that waits at each of these caps. If it finds room to spare, it wakes the next."""
    for row in tallies:
        if row.awaited:
            first = tx.scalar(select(Owner).where(Owner.next_at_cap == row.scope).order_by(Owner.due_at).limit(1))
            row.awaited = first is not None
            if first:
                first.next_at_cap = None
                owners.wake(tx, first)


def tell(tx: Tx, thread: Thread, person: str, refusal: Refusal) -> None:
    """Say that the budget is reached, once for each person in a space, however much of their work waits at it."""
    text = (
        "I've reached a daily budget. Your requests are kept, and go on after midnight UTC, or sooner if "
        "whoever runs me raises it."
    )
    again = f":{refusal.cap}:{refusal.tally.allowances}" if refusal.tally.allowances > 1 else ""
    messages.say_once(tx, thread, text, key=f"budget:{today(tx)}:{thread.space}:{person}{again}")


def is_spent(tx: Tx, caps: Budget) -> bool:
    """Return whether the whole service's budget for today is spent."""
    row = tx.get(Tally, (today(tx), "")) or nothing_spent(today(tx), "")
    return _is_full(caps, "daily", 1, row, _in_flight(tx, Usage(day=today(tx)), "daily"))


def may_speak_unasked(tx: Tx, caps: Budget) -> bool:
    return tally(tx, today(tx), "").messages < caps.unasked_messages


def spoke_unasked(tx: Tx) -> None:
    tally(tx, today(tx), "").messages += 1


def _tallies(tx: Tx, usage: Usage) -> dict[str, Tally]:
    tallies = {"daily": tally(tx, usage.day, "")}
    if usage.person:
        tallies["person_daily"] = tally(tx, usage.day, f"person:{usage.person}")
    if usage.session_id:
        tallies["session"] = tally(tx, "", f"session:{usage.session_id}")
    return tallies


def _count(usage: Usage, tallies: dict[str, Tally], sign: int) -> None:
    for row in tallies.values():
        row.usd += sign * usage.usd
        row.tokens += sign * usage.tokens
        row.unpriced_tokens += 0 if usage.priced else sign * usage.tokens


def _room(caps: Budget, cap: str, scale: float, row: Tally) -> dict[str, float]:
    """Return what is left under the cap, for each of the tally's sums that it applies to."""
    return {name: most * scale - getattr(row, name) for name, most in limits(caps, cap, row).items()}


def _is_full(caps: Budget, cap: str, scale: float, row: Tally, without: list[Usage]) -> bool:
    spare = {"usd": sum(usage.usd for usage in without), "tokens": sum(usage.tokens for usage in without)}
    spare["unpriced_tokens"] = sum(usage.tokens for usage in without if not usage.priced)
    return any(left + spare[name] <= 0 for name, left in _room(caps, cap, scale, row).items())


def _in_flight(tx: Tx, like: Usage, cap: str) -> list[Usage]:
    """Return the reservations under this cap whose turns are still alive."""
    scope = {"person_daily": [Usage.person == like.person], "session": [Usage.session_id == like.session_id]}
    alive = (Owner.id == Usage.owner_id) & (Owner.generation == Usage.generation)
    with tx.everywhere():
        query = select(Usage).join(Owner, alive).where(~Usage.settled, Usage.day == like.day, *scope.get(cap, []))
        return list(tx.scalars(query))
