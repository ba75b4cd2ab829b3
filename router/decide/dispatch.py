"""Hands triggers to sessions: a new one by `dispatch`, an existing one by `steer`."""

from collections.abc import Sequence

from nightdesk.router.intake import earlier
from nightdesk.router.intake.briefing import opening_events
from nightdesk.shared.base.broker import Lane
from nightdesk.shared.base.text import Event, headline, steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import InboxItem, Machine, Session, Thread, Trigger
from nightdesk.shared.domain.team import lists, memories, placement, skills
from nightdesk.shared.domain.work import inbox, messages, pulls, sessions
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners

MAX_ROUNDS = 5
_ROUNDS_SPENT = "this work has gone round too often with no word from a person. Reply with where it stands."


def dispatch(
    tx: Tx,
    brief: str,
    triggers: Sequence[Trigger],
    settings: Settings,
    quoted: Sequence[Trigger] = (),
    speculative: bool | None = True,
    machine: str | None = None,
    on_call: Event | None = None,
    talk: earlier.Talk | None = None,
) -> Session:
    """Start a session for `triggers`, which are in the batch. `quoted` are older ones that the Router also named.

    With `on_call`, which is added to its brief, it is an investigation.
    """
    reporters = [trigger.session for trigger in triggers if trigger.is_report and trigger.session]
    if any(reporter.investigating for reporter in reporters):
        raise ToolError("an investigation's report starts no work. Pass it on, or steer that session.")
    rounds = next_round(triggers)
    asking = [trigger for trigger in triggers if _asks(trigger)]
    # Work that someone asked for must end visibly. Unasked work is silent unless a member's words prompt it.
    vouched = speculative is False and any(trigger.role == "member" for trigger in triggers)
    first = (asking or [trigger for trigger in triggers if trigger.role == "member"] or triggers)[0]
    requester = first.session.requester if first.is_report and first.session else first.sender
    if machine:
        _check_machine(tx, machine, first.space, requester, triggers)
    placed = tx.get(Machine, machine) if machine else placement.least_loaded(tx)
    is_heard = bool(asking or vouched or on_call)
    session = sessions.create(tx, first.space, requester, brief, speculative=not is_heard, cause=first, machine=placed)
    session.rounds, session.investigating = rounds, bool(on_call)
    owners.SESSION.of(tx, session).lane = (Lane.SPECULATIVE if session.speculative else Lane.ASKED).value
    known = [*tx.once(skills.events, session.space), *_memories(tx, session, triggers)]
    task, *setting = opening_events(tx, session, settings)
    for event in ({**task, **(on_call or {})}, *setting, *known):
        inbox.put(tx, session, "task", event)
    earlier.give(tx, session, triggers, quoted, talk)
    for trigger in triggers:
        tie = inbox.link(session, trigger.thread, asked=trigger in asking)
        tie.attached |= session.investigating or trigger.kind in ("alert", "ci")
        trigger.state, trigger.reason, trigger.session, trigger.due_at = "dispatched", None, session, None
        inbox.put(tx, session, "task", inbox.for_worker(tx, trigger), trigger)
        # Speculation never takes a thread from work that is under way.
        if not (session.speculative and trigger.thread.live_session):
            trigger.thread.session = session
    return session


def next_round(triggers: Sequence[Trigger]) -> int:
    """Return how often this work has now been passed on with no word from a person, or refuse if that is too often."""
    reporters = [trigger.session for trigger in triggers if trigger.is_report and trigger.session]
    from_person = any(trigger.role == "member" and trigger.kind != "reminder" for trigger in triggers)
    rounds = max(reporter.rounds for reporter in reporters) + 1 if reporters and not from_person else 0
    if rounds > MAX_ROUNDS:
        raise ToolError(_ROUNDS_SPENT)
    for reporter in reporters:  # so that one session's many reports can't each start a chain of full length
        reporter.rounds = max(reporter.rounds, rounds)
    return rounds


def steer(tx: Tx, session: Session, text: str, triggers: Sequence[Trigger], *, after_report: bool) -> None:
    if pulls.is_follower(session) and not tx.first(InboxItem, session_id=session.id, kind="task"):
        raise ToolError(f"{session.ref} only waits for reviews and CI on its pull request. Reply or dispatch.")
    if pulls.is_private_follower(session):
        raise ToolError(f"{session.ref} answers a pull request's readers, and hears only them. Reply or dispatch.")
    if any(t.is_report and t.session and t.session.investigating and t.session is not session for t in triggers):
        raise ToolError("an investigation's report goes to no other session. Pass it on.")
    if not all(inbox.accepts(session, trigger) for trigger in triggers):
        raise ToolError(f"{session.ref} can't take these triggers from their senders. Reply or dispatch.")
    if session.machine and session.machine.owner and not session.live:
        _check_machine(tx, session.machine.id, session.space, session.requester, triggers)
    if after_report and all(trigger.is_report for trigger in triggers):
        if session.rounds >= MAX_ROUNDS:
            raise ToolError(_ROUNDS_SPENT)
        session.rounds += 1
    threads = {trigger.thread for trigger in triggers}
    other = next((t for t in triggers if t.addressed and t.sender != session.requester), None)
    if other and not session.investigating:  # which is nobody's own
        notice = (
            f"{messages.name_of(tx, other.sender)} added to {sessions.title(session)}: {headline(other.wording, 200)}"
        )
        sessions.notify(tx, session, notice, skip=threads)
    if not session.live:
        sessions.reopen(tx, session, next(iter(triggers), None))
    inbox.put(tx, session, "steer", steer_event("router", text))
    earlier.give_files(tx, session, [trigger for trigger in triggers if not trigger.is_report])
    for trigger in triggers:
        if trigger.is_report and trigger.session is session:
            trigger.state, trigger.reason = "forwarded", f"the Router steered {session.ref} instead"
            continue
        if _asks(trigger):
            session.speculative &= trigger.addressed  # `forward` ends it for a request, and notes who asked
            inbox.link(session, trigger.thread, asked=True)
            trigger.thread.session = trigger.thread.live_session or session
        inbox.forward(tx, session, trigger)


def attach(tx: Tx, session: Session, triggers: Sequence[Trigger]) -> None:
    """Give the triggers' threads to the session, so that they get its outcome."""
    if not session.live or session.following:
        raise ToolError(f"{session.ref} has given its outcome. Reply with it, steer, or dispatch.")
    if not all(inbox.accepts(session, trigger) and not trigger.is_report for trigger in triggers):
        raise ToolError(f"{session.ref} can't take these triggers. Reply or dispatch.")
    for trigger in triggers:
        inbox.link(session, trigger.thread, asked=False).attached = True
        trigger.thread.session = trigger.thread.live_session or session
        inbox.forward(tx, session, trigger)


def forward_pending(tx: Tx, threads: set[Thread], batch: Sequence[int], delay: float) -> None:
    """Forward what came in on newly owned threads while the Router was deciding, and talk that it passed over."""
    for trigger in tx.rows(Trigger, state="pending", thread_id=[thread.id for thread in threads], handed_back=False):
        if trigger.is_report or (trigger.addressed and trigger.id in batch):
            continue
        if (session := trigger.thread.live_session) and inbox.accepts(session, trigger) and not trigger.page:
            inbox.forward(tx, session, trigger, delay=delay)
            trigger.router_unaware = True


def _check_machine(tx: Tx, name: str, space: str, requester: str, triggers: Sequence[Trigger]) -> None:
    """Refuse a machine that can't be used here. Only its owner's own request starts work on a personal machine."""
    machine = tx.get(Machine, name)
    if machine is None or not placement.may_use(machine, space, requester):
        raise ToolError(
            f"there is no machine {headline(name, 64)} here. A personal machine serves only its owner, in their "
            "direct messages. For the shared machines, dispatch with no `machine`."
        )
    asked = [trigger for trigger in triggers if trigger.addressed and trigger.kind != "reminder"]
    if machine.owner and not any((trigger.sender, trigger.role) == (machine.owner, "member") for trigger in asked):
        raise ToolError(f"work on {machine.id} starts only for a request from {machine.owner}, named in `triggers`.")


def _asks(trigger: Trigger) -> bool:
    """Return whether a person waits on this trigger: it is their own request, or a report on one."""
    return trigger.addressed or (trigger.is_report and trigger.session is not None and not trigger.session.speculative)


def _memories(tx: Tx, session: Session, triggers: Sequence[Trigger]) -> list[Event]:
    """Return the memory events for a new session. Work on a personal machine gets only its owner's memories."""
    owner = session.machine.owner if session.machine else None
    chosen, left_out = memories.chosen(
        tx, session.space, triggers, memories.PROMPT_TOKENS, session.brief, only_from=owner
    )
    return [*map(memories.event, chosen), *lists.unlisted("memories", 0 if owner else left_out)]
