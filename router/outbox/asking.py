"""What the store knows of a request to post elsewhere: who asked, where, and in which words."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import select

from nightdesk.router.channels.base import Someone
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Person, Thread, Trigger
from nightdesk.shared.domain.team.places import Place, is_said
from nightdesk.shared.domain.work import posts
from nightdesk.shared.domain.work.messages import HOME

_OWN_MESSAGES = 10
_ROOM_SECONDS = 3600
_SPEAKERS = 200  # of a thread's latest messages


@dataclass(frozen=True)
class Request:
    asker: Someone
    here: Place
    words: str  # the asker's own, of late. No report, bot or other person can add to them
    tagged: Mapping[str, str]  # the names of those whom this request picks by a real mention, by sender
    speakers: Mapping[str, str]  # the same, of the members who wrote in this thread
    token_holders: Collection[str]  # the people whom the API knows
    author: Someone | None  # of the thread's first message
    overheard: bool  # it only followed a request of theirs
    scheduled: Place | None  # for a reminder, its schedule's place

    def says(self, *names: str) -> bool:
        return any(is_said(name, self.words) for name in names)


def read(tx: Tx, number: int) -> Request:
    trigger = tx.get_one(Trigger, number)
    thread, own = trigger.thread, _own_messages(tx, trigger)
    address = trigger.address or thread.address
    here = Place(source=thread.via or HOME, space=thread.space, label="this thread", address=address)
    spoken = tx.rows(Trigger, thread_id=thread.id, kind="message", role="member", newest=True, limit=_SPEAKERS)
    first = tx.first(Trigger, thread_id=thread.id, kind="message")
    return Request(
        asker=Someone(trigger.sender, trigger.name or trigger.sender),
        here=here.but(thread_id=thread.id),
        words="\n".join(each.wording for each in own),
        tagged=trigger.mentions if trigger.is_members_own else {},
        speakers={each.sender: each.name or each.sender for each in spoken},
        token_holders=[each.name for each in tx.rows(Person, suspended=False) if each.is_let_in],
        author=Someone(first.sender, first.name or first.sender) if first and first.role != "bot" else None,
        overheard=not trigger.addressed,
        scheduled=posts.place_of(tx, trigger),
    )


def _own_messages(tx: Tx, trigger: Trigger) -> list[Trigger]:
    """Return the request and its sender's requests before it, since "yes, that one" names no place.

    A reminder's text is a model's, so in its place stand the thread's requests, among which its schedule was asked for.
    """
    thread, is_reminder = trigger.thread, trigger.kind == "reminder"
    near = Thread.id == thread.id
    if thread.room:
        near |= (Thread.room == thread.room) & (Trigger.created_at > trigger.created_at - _ROOM_SECONDS)
    theirs = select(Trigger).join(Thread).where(Trigger.sender == trigger.sender, Trigger.space == trigger.space, near)
    asks = Trigger.addressed | Trigger.follows.is_not(None)
    latest = theirs.where(asks, Trigger.id <= trigger.id, Trigger.kind != "reminder").order_by(Trigger.id.desc())
    found = tx.scalars(latest.limit(_SPEAKERS if is_reminder else _OWN_MESSAGES))
    return [each for each in found if each.is_members_own and not each.withheld]
