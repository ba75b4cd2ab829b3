"""Reads what is stored of a forge's threads, to compare with the forge, which does not report every deletion."""

from dataclasses import dataclass

from sqlalchemy import func, select

from nightdesk.router.channels.forge.events import Event, Place
from nightdesk.router.intake.incoming import MAX_TEXT_CHARS, Incoming
from nightdesk.shared.base.text import clean, clip
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Alias, Session, Thread, Trigger

_RECENT_SECONDS = 3600
_MOST_WATCHED = 20


@dataclass(frozen=True)
class StoredText:
    """A stored comment or description."""

    trigger: int  # the id of its present version
    text: str

    def differs(self, event: Event, now: Incoming) -> bool:
        """Return whether the text has changed. An inline comment's line moves with the code, which is no edit."""
        texts = self.text, clean(clip(now.text, MAX_TEXT_CHARS))
        return len({text.split("\n", 1)[-1] if event.line else text for text in texts}) > 1


def said(tx: Tx, source: str, place: Place) -> dict[str, StoredText]:
    """Return what people wrote in the thread and have not been seen to delete, by `Event.ref`."""
    own = select(Thread.id).where(Thread.source == source, Thread.name == place.thread(source))
    query = select(Trigger).where(Trigger.thread_id.in_(own), Trigger.withheld.is_(None))
    triggers = {trigger.id: trigger for trigger in tx.scalars(query) if trigger.reason != "deleted"}
    prefix = f"{place.repository.lower()}/"
    return {
        alias.ref.removeprefix(prefix): StoredText(trigger.current.id, trigger.current.text)
        for alias in tx.scalars(select(Alias).where(Alias.source == source, Alias.thread_id.in_(own)))
        if (trigger := triggers.get(alias.trigger_id or 0))
    }


def watched(tx: Tx, source: str) -> list[Place]:
    """Return the threads that a model may soon read: those with work under way, then those lately used."""
    latest = select(Trigger.thread_id).where(Trigger.source == source, Trigger.created_at > tx.now - _RECENT_SECONDS)
    latest = latest.group_by(Trigger.thread_id).order_by(func.max(Trigger.id).desc()).limit(_MOST_WATCHED)
    waiting = select(Trigger.thread_id).filter_by(state="pending", source=source).limit(_MOST_WATCHED)
    owned = select(Thread.id).join(Session, Session.id == Thread.session_id).where(Session.state.in_(LIVE))
    owned = owned.where(Thread.via == source).order_by(Thread.id.desc()).limit(_MOST_WATCHED)
    threads = (tx.get_one(Thread, number) for query in (waiting, owned, latest) for number in tx.scalars(query).all())
    return list(dict.fromkeys(Place.at(thread.address) for thread in threads if thread.via == source))
