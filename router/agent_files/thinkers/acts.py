"""A thinker's `chat`, `mem` and `shellm` commands."""

from collections.abc import Iterable
from typing import get_args

from sqlalchemy import select

from nightdesk.router.agent_files.thinkers import traj
from nightdesk.router.agent_files.thinkers.words import Arguments
from nightdesk.router.intake.incoming import MAX_TEXT_CHARS
from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Lane
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean, headline, new_event, optional, steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Memory, MemoryKind, Pull, Session, Thinker, Trigger
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import memories, placement
from nightdesk.shared.domain.work import budgets, inbox, messages, sessions
from nightdesk.shared.settings.main import Budget
from nightdesk.shared.turns import owners

MOST_WORKERS = 4  # of one thinker, at once


def reply(caps: Budget, tx: Tx, thinker: Thinker, words: Arguments) -> str:
    text, name = _bounded(words).strip(), headline(clean(words.name), 200)
    asked = _asked(tx, name, words.reply_to)
    thread = asked.thread if asked else messages.home(tx)
    if thread.mode == "observe" or tx.count(Pull, Pull.thread_id == thread.id):
        raise UserError("not sent: nothing unasked is said in that thread")
    if thread.mode != "proactive" and not (asked and asked.addressed):
        raise UserError("not sent: in that thread only those who address the agent are answered")
    if not budgets.may_speak_unasked(tx, caps):
        raise UserError("not sent: today's limit on unasked messages is reached (budget.unasked_messages)")
    budgets.spoke_unasked(tx)
    stream.catch_up(tx)
    message = messages.say(tx, thread, text if asked or name == spaces.TEAM else f"{name}: {text}")
    message.address = asked.address if asked else {}
    (step,) = stream.catch_up(tx)
    step.source, step.thinker, step.hops = thinker.name, thinker.name, thinker.hops
    step.fields = step.fields | {"to": name} | optional(reply_to=words.reply_to)
    tx.topics.add(stream.TOPIC)
    return ""


def _asked(tx: Tx, name: str, ref: str | None) -> Trigger | None:
    """Return the trigger that is being answered: that of the step `ref`, or else the person's latest."""
    if ref and not ref.startswith("idle-") and (step := traj.find(tx, ref)).thread_id and "trigger" in step.fields:
        return tx.find(Trigger, step.fields["trigger"])
    query = select(Trigger).where(Trigger.sender == name, Trigger.role == "member", Trigger.state != "dropped")
    return tx.scalars(query.order_by(Trigger.id.desc()).limit(1)).first()


def remember(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    kind: MemoryKind = words.type if words.type in get_args(MemoryKind) else "fact"
    who = sessions.THINKER + thinker.name
    return memories.add(tx, spaces.TEAM, kind, words.text_or_input(), source=who, person=who).ref


def search(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    return _listing(memories.search(tx, spaces.TEAM, words.text_or_input()))


def listed(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    return _listing(memories.listed(tx, spaces.TEAM))


def show(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    return _memory(tx, words.id).text


def forget(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    memories.forget(tx, _memory(tx, words.id))
    return ""


def _memory(tx: Tx, ref: str) -> Memory:
    if (memory := memories.find(tx, ref)) is None:
        raise UserError(f"there is no memory {headline(ref, 40)}")
    return memory


def _listing(found: Iterable[Memory]) -> str:
    return "\n".join(f"{memory.ref}\t{memory.kind}\t{memory.text}" for memory in found)


def start_worker(tx: Tx, thinker: Thinker, words: Arguments) -> str:
    """Start a speculative session, which has no secrets, speaks to nobody, and is the first to lose its budget."""
    brief, requester = _bounded(words), sessions.THINKER + thinker.name
    working = Session.state.in_(LIVE), Session.requester == requester, Session.parent_id.is_(None), ~Session.following
    if tx.count(Session, *working) >= MOST_WORKERS:
        raise UserError(f"this thinker has {MOST_WORKERS} Workers running, which is the limit")
    session = sessions.create(tx, spaces.TEAM, requester, brief, speculative=True, machine=placement.least_loaded(tx))
    inbox.link(session, messages.home(tx), asked=False)
    owners.SESSION.of(tx, session).lane = Lane.SPECULATIVE.value
    inbox.put(tx, session, "task", new_event("brief", text=brief, requester=requester, speculative=True))
    inbox.put(tx, session, "task", steer_event(requester, "I am a script, and read only the text of your `finish`."))
    return session.ref


def _bounded(words: Arguments) -> str:
    if len(text := words.text_or_input()) > MAX_TEXT_CHARS:
        raise UserError(f"the text is over the limit of {MAX_TEXT_CHARS:,} characters")
    return text
