"""Which space's chat a visitor is in, which others they have, and who reads each."""

from dataclasses import dataclass
from urllib.parse import urlencode

from fastapi import HTTPException
from sqlalchemy import select

from nightdesk.router.access.sign_in import Visitor
from nightdesk.router.web.dashboard.chat import history
from nightdesk.router.web.dashboard.visit import Visit
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Person, Trigger
from nightdesk.shared.domain.work.messages import API

_PRIVATE = "private"  # in an address, the visitor's own space
_LOOKED_AT = 200  # of the visitor's latest triggers


@dataclass(frozen=True)
class Chat:
    space: str
    name: str  # in an address
    label: str
    latest: int  # the id of the agent's last message there, or 0

    @property
    def url(self) -> str:
        return "/?" + urlencode({"chat": self.name})


def chats(tx: Tx, visit: Visit) -> tuple[Chat, list[Chat]]:
    """Return the chat that was asked for or last open, and all that the visitor has. In doubt it is their own."""
    visitor, own = visit.visitor, f"private:{visit.visitor.person}"
    theirs = select(Trigger.space, Trigger.source).filter_by(sender=visitor.person).order_by(Trigger.created_at.desc())
    others = {space for space, source in tx.execute(theirs.limit(_LOOKED_AT)) if source == API}
    name = visit.asked.get("chat") or visit.last_chat or spaces.TEAM
    chosen = own if name == _PRIVATE else name
    audience = visitor.caller.audience
    if chosen not in (spaces.TEAM, own, *others) and not (audience and audience.sees(chosen)):
        if visit.asked.get("chat"):
            raise HTTPException(404, f"You have no chat called {headline(name, 40)}")
        chosen = own
    others |= {space for space in (audience.spaces if audience else ()) if history.latest(tx, space)}
    found = {spaces.TEAM: (spaces.TEAM, "Team"), own: (_PRIVATE, "Private")}
    found |= {space: (space, space) for space in sorted({*others, chosen} - found.keys())}
    listed = {space: Chat(space, *names, history.latest(tx, space)) for space, names in found.items()}
    return listed[chosen], list(listed.values())


def readers(tx: Tx, visitor: Visitor, space: str) -> str:
    """Return who can read what the visitor writes in this space."""
    if space == spaces.TEAM:
        return "The whole team and the operator can read this."
    if spaces.is_public(space):
        return "The team and the operator can read this, and answers may reach people outside the team."
    names = {each.name for each in tx.rows(Person, suspended=False) if space in each.spaces and not each.is_shut_out}
    owner = spaces.person_of(space) or ""
    if "/" in owner:  # a channel's private room
        return "The operator and those in that room can read this, or what comes of it."
    return f"Only {', '.join(['you', *sorted({*names, owner} - {visitor.person})])} and the operator can read this."
