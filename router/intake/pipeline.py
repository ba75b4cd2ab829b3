"""Stores a trigger and sends it on: dropped by a rule, answered by code, forwarded, or left for the Router."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from sqlalchemy import BigInteger, bindparam, select

from nightdesk.router.access import people
from nightdesk.router.intake import alerts, briefing, commands, earlier, edits, handover, idle_clock, threads, unheard
from nightdesk.router.intake.filtering import rule_files, rules
from nightdesk.router.intake.incoming import MAX_TEXT_CHARS, Attachment, Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import clip, headline, short
from nightdesk.shared.db import traces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Lookup, Need, Plan, Rows
from nightdesk.shared.db.schema import File, Halt, InboxItem, Machine, Owner, Person, Session, Thread, Trigger
from nightdesk.shared.domain.calls import model_retries
from nightdesk.shared.domain.team import agent_files
from nightdesk.shared.domain.work import halt, inbox, messages, pulls, sessions
from nightdesk.shared.domain.work.files import store
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.tracing import spans
from nightdesk.shared.turns import owners

Limit = Literal["refuse", "drop"]  # what is done past a sender's rate: a client can try again, and a chat can't


_SENT = select(Trigger.created_at, Trigger.written_at).where(Trigger.sender == bindparam("sender"))
_LAST_MINUTE = _SENT.where(Trigger.created_at > threads.LAST_HEARD - 60).order_by(Trigger.created_at.desc())
_NTH_LAST = {"refuse": _LAST_MINUTE.limit(1).offset(bindparam("skipped", type_=BigInteger))}
_NTH_LAST["drop"] = _NTH_LAST["refuse"].where(Trigger.state != "dropped")


class TooFastError(Exception):
    """Nothing was stored, and the sender is to be told so."""


def plan(*triggers: Incoming, limit: Limit | None, settings: Settings) -> Plan:
    """Return the plan for a transaction that accepts these."""
    needs: list[Need] = [Rows(Halt), Rows(Machine), agent_files.need(rule_files.FOLDER)]
    for incoming in map(_bounded, triggers[:1]):  # more would change each other's answers
        readers = owners.ROUTER.name(incoming.space), owners.IDLE.name(spaces.TEAM)
        needs += [Rows(Owner, id=readers), Rows(Trigger, source=incoming.source, key=_keys(incoming))]
        needs += [Rows(Person, name=incoming.sender)]
        needs += [*threads.needs(incoming), *([_at_limit(incoming, settings, limit)] if limit else [])]
    files = sum(len(incoming.files) for incoming in triggers)
    return Plan(needs, {Trigger: len(triggers), InboxItem: len(triggers), File: files})


def accept(tx: Tx, incoming: Incoming, settings: Settings, *, limit: Limit | None = None) -> tuple[Trigger, bool]:
    """Store and route a trigger. Return it, and whether it was already known, in which case nothing changes."""
    incoming = _as_heard(tx, _bounded(incoming))
    if stored := known(tx, incoming):
        return stored, True
    if pull := threads.followed(tx, incoming):
        handover.catch_up(tx, pull, settings)
    thread, incoming = threads.find(tx, incoming)
    before = edits.same_message(tx, incoming)
    reason = edits.DELETED if edits.is_deleted(before) else _drop_reason(tx, incoming, thread, settings)
    if limit == "refuse" or (limit and not reason and incoming.role != "bot"):
        reason = _check_rate(tx, incoming, settings, limit) or reason
    trigger = _store(tx, incoming, thread or threads.create(tx, incoming), reason)
    threads.record(tx, trigger, incoming)
    edits.apply(tx, trigger, incoming, before)
    if reason:
        unheard.tell(tx, trigger, incoming)
    elif not _settled_by_code(tx, trigger, incoming, settings):
        _send_on(tx, trigger, settings)
    if incoming.kind == "ci" and incoming.room == incoming.thread and trigger.thread.over:
        _pass_over_failures(tx, trigger.thread)
    return trigger, False


def wanted(tx: Tx, incoming: Incoming, settings: Settings) -> bool:
    incoming = _as_heard(tx, _bounded(incoming))
    thread, incoming = threads.find(tx, incoming)
    return not (known(tx, incoming) or _drop_reason(tx, incoming, thread, settings))


def unfetched(tx: Tx, incoming: Incoming) -> dict[int, dict[str, Any]]:
    """Return how to fetch the earlier files that this message may be about, by trigger id, newest first."""
    thread, incoming = threads.find(tx, _bounded(incoming))
    found = earlier.unfetched(tx, thread, incoming.space, incoming.room)
    return {trigger.id: trigger.unfetched for trigger in found if trigger.unfetched}


def add_files(tx: Tx, number: int, files: Sequence[Attachment]) -> None:
    """Store the fetched files of a trigger that `unfetched` named. A repeat changes nothing."""
    if (trigger := tx.get_one(Trigger, number)).unfetched:
        trigger.files, trigger.unfetched = [_store_file(tx, trigger.space, file) for file in files], None


def _bounded(incoming: Incoming) -> Incoming:
    """Shorten the trigger's ids and text. A channel's ids may be of any length, and an index's entries may not."""
    return replace(
        incoming,
        thread=short(incoming.thread, 200),
        room=incoming.room and short(incoming.room, 200),
        sender=short(incoming.sender, 200),
        space=short(incoming.space, 208),
        key=incoming.key and short(incoming.key, 400),
        ref=incoming.ref and short(incoming.ref, 400),
        parents=[short(ref, 400) for ref in incoming.parents[:100]],
        text=clip(incoming.text, MAX_TEXT_CHARS),
        original=incoming.original or (incoming.text if len(incoming.text) > MAX_TEXT_CHARS else None),
    )


def _as_heard(tx: Tx, incoming: Incoming) -> Incoming:
    """Make an outsider of one whose access has ended, whatever their channel takes them for."""
    if incoming.role != "member" or not people.is_shut_out(tx, incoming.sender):
        return incoming
    return replace(incoming, role="outsider", unheard="show" if incoming.unheard == "show" else "ended")


def known(tx: Tx, incoming: Incoming) -> Trigger | None:
    if incoming.drop == "history" and (alias := threads.alias(tx, incoming, incoming.ref)) and alias.trigger_id:
        return tx.get(Trigger, alias.trigger_id)
    with tx.everywhere():  # a key is its sender's own, wherever they used it
        return tx.first(Trigger, source=incoming.source, key=_keys(incoming))


def _keys(incoming: Incoming) -> list[str]:
    return [] if incoming.key is None else [incoming.key, Trigger.purged_key(incoming.key)]


def _drop_reason(tx: Tx, incoming: Incoming, thread: Thread | None, settings: Settings) -> str | None:
    in_force = rules.in_force(incoming, settings.rules, rule_files.current(tx))
    return rules.drop_reason(incoming, in_force, owned=thread is not None and thread.live_session is not None)


def _most(incoming: Incoming, settings: Settings) -> int:
    """Return the sender's limit for a minute. A person who has hit it can still stop things."""
    return settings.router.sender_per_minute * (2 if commands.COMMAND.fullmatch(incoming.text) else 1)


def _at_limit(incoming: Incoming, settings: Settings, limit: Limit) -> Lookup:
    """Return the query for when the sender wrote the oldest of as many triggers as a minute may have."""
    return Lookup(_NTH_LAST[limit], sender=incoming.sender, skipped=_most(incoming, settings) - 1)


def _check_rate(tx: Tx, incoming: Incoming, settings: Settings, limit: Limit) -> str | None:
    """Go by when messages were written, where that is known. After downtime, those of many hours come at once."""
    most, written = _most(incoming, settings), _written_at(tx, incoming) or tx.now
    oldest = tx.lookup(_at_limit(incoming, settings, limit))
    if not any(at > tx.now - 60 and abs(written - (written_at or at)) < 60 for at, written_at in oldest):
        return None
    if limit == "drop":
        return "too_fast"
    raise TooFastError(
        f"{incoming.sender} has sent {most} triggers in a minute, which is the limit; this one was not stored"
    )


def _written_at(tx: Tx, incoming: Incoming) -> float | None:
    return incoming.written_at if 0 < (incoming.written_at or 0) < tx.now else None


def _store(tx: Tx, incoming: Incoming, thread: Thread, reason: str | None) -> Trigger:
    keeps_files = reason in (None, "outsider", "edit", *earlier.NOT_FOR_US)  # it may yet be released, or be asked about
    trigger = Trigger(
        source=incoming.source,
        key=incoming.key,
        kind=incoming.kind,
        space=incoming.space,
        thread=thread,
        sender=incoming.sender,
        name=incoming.name and headline(incoming.name, 80),
        role=incoming.role,
        text=incoming.text,
        original=incoming.original,
        files=[_store_file(tx, incoming.space, file) for file in incoming.files if keeps_files],
        unfetched=dict(incoming.unfetched) if incoming.unfetched and keeps_files else None,
        addressed=incoming.addressed and incoming.role != "bot",  # bots give context, never authority
        address=dict(incoming.address or {}),
        mentions={sender: headline(name, 80) for sender, name in incoming.mentions.items()},
        outcome=incoming.status,
        page=not reason and _is_page(incoming),
        state="dropped" if reason else "pending",
        reason=reason,
        standing="barred" if reason == "too_fast" else rules.standing(incoming, owned=thread.live_session is not None),
        follows=incoming.follows,
        release_of=incoming.release_of,
        written_at=_written_at(tx, incoming),
        trace=None if reason else spans.under(incoming.trace),
        created_at=tx.now,
    )
    traces.received(tx, tx.insert(trigger))
    return trigger


def _is_page(incoming: Incoming) -> bool:
    return incoming.kind == "alert" and incoming.status != "resolved" and incoming.policy.mode == "investigate"


def _store_file(tx: Tx, space: str, file: Attachment) -> int:
    return store(tx, space, file.safe_name, file.content).id


def _settled_by_code(tx: Tx, trigger: Trigger, incoming: Incoming, settings: Settings) -> bool:
    session = trigger.thread.live_session
    if trigger.kind == "closed" and (pull := threads.followed(tx, incoming)):
        return sessions.pull_ended(tx, pull, trigger)
    if trigger.kind == "alert" and not trigger.addressed:
        return alerts.settle(tx, trigger)
    if trigger.kind == "ci" and trigger.outcome != "failure" and session:
        return _quiet_ci(tx, trigger, session)
    if incoming.relayed and _grants_authority(trigger):
        trigger.state, trigger.reason = "answered", "command"
        text = "Another app posted that in your name, so it can't approve, deny or release. Please type it yourself."
        messages.say(tx, trigger.thread, text, [trigger])
        return True
    return trigger.kind == "message" and commands.answer(tx, trigger, lambda released: accept(tx, released, settings))


def _grants_authority(trigger: Trigger) -> bool:
    command = commands.COMMAND.fullmatch(trigger.text)
    return command is not None and command[1].lower() in ("approve", "deny", "release")


def _quiet_ci(tx: Tx, trigger: Trigger, session: Session) -> bool:
    """Settle CI that did not fail, and return whether it is settled.

    Green CI ends speculation on its failure, and is no reason to wake a session that only follows a pull request.
    """
    if session.following and pulls.on_thread(session, trigger.thread):
        trigger.state, trigger.reason, trigger.standing = "dropped", "ci_not_failed", "barred"
    elif session.silent and trigger.thread.over and trigger.outcome == "success":
        trigger.state, trigger.reason, trigger.session = "ignored", f"green again, which ended {session.ref}", session
        sessions.stop(tx, session, "CI, which is green again")
    return trigger.state != "pending"


def _pass_over_failures(tx: Tx, thread: Thread) -> None:
    """Ignore the thread's CI failures that are still pending, now that it is green again."""
    for failure in tx.rows(Trigger, thread_id=thread.id, kind="ci", outcome="failure", state="pending"):
        failure.state, failure.reason = "ignored", "green again"


def _send_on(tx: Tx, trigger: Trigger, settings: Settings) -> None:
    batch_delay = settings.router.batch_seconds
    halt.tell(tx, trigger)
    idle_clock.reset(tx, trigger, settings.idle)
    if trigger.page:
        owners.wake(tx, reader := owners.ROUTER.of(tx, trigger.space), trigger.not_before - tx.now)
    elif (session := trigger.thread.live_session) and inbox.accepts(session, trigger):
        briefing.brief_follower(tx, session, settings)
        inbox.forward(tx, session, trigger, delay=batch_delay)
        trigger.router_unaware, reader = True, owners.SESSION.of(tx, session)
    else:
        owners.wake(tx, reader := owners.ROUTER.of(tx, trigger.space), 0 if trigger.urgent else batch_delay)
    model_retries.tell_new_request(tx, reader, trigger)
