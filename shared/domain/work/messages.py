"""Putting what the agent says into the outbox."""

from collections.abc import Sequence
from typing import Any

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Session, Thread, Trigger
from nightdesk.shared.turns import owners

API = "api"  # the source of threads that are made through the HTTP API
HOME = "home"


def home(tx: Tx, space: str = spaces.TEAM) -> Thread:
    """Return the home thread, where the team or a private space is told what belongs to no conversation."""
    key: dict[str, Any] = {"space": space, "source": HOME, "name": HOME}
    with tx.everywhere():
        return tx.first(Thread, **key) or tx.insert(Thread(**key))


def common_address(triggers: Sequence[Trigger]) -> dict[str, Any]:
    """Return the address for an answer to all of these triggers, or {} if they don't share one."""
    return triggers[0].address if triggers and all(t.address == triggers[0].address for t in triggers) else {}


def say(tx: Tx, thread: Thread, text: str, about: Sequence[Trigger] = (), session: Session | None = None) -> Message:
    """Put a message into the outbox. One about a report carries that report's files, and names its session."""
    sessions = [trigger.session_id for trigger in about if trigger.session_id]
    message = Message(
        space=thread.space,
        thread=thread,
        text=text,
        address=common_address(about),
        triggers=[trigger.id for trigger in about],
        files=[file for trigger in about if trigger.is_report for file in trigger.files],
        session_id=session.id if session else sessions[-1] if sessions else None,
        quotes_withheld=any(trigger.withheld for trigger in about),
        state="pending",
        created_at=tx.now,
    )
    tx.insert(message)
    owners.wake(tx, owners.OUTBOX.of(tx, thread))
    return message


def say_once(tx: Tx, thread: Thread, text: str, *, key: str, session: Session | None = None) -> None:
    if not tx.count(Message, Message.key == key):
        say(tx, thread, text, session=session).key = key
