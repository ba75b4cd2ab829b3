"""All of the Router's tools, and the look-ups that are made before a reply is carried out."""

import asyncio
from collections.abc import Sequence

from nightdesk.router.decide.decision import Found, Places, RouterTool
from nightdesk.router.decide.tools.agents import Delegate
from nightdesk.router.decide.tools.memory import Forget, Recall, Remember
from nightdesk.router.decide.tools.posting import NamesPlace, Post, Schedule, Share, Unschedule
from nightdesk.router.decide.tools.speaking import Reply
from nightdesk.router.decide.tools.work import Attach, Dispatch, Ignore, Steer, Stop
from nightdesk.router.search import recall
from nightdesk.router.search.meaning.finder import Finder
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Trigger
from nightdesk.shared.domain.team.places import FindPlace, Place, PlaceError, Wish
from nightdesk.shared.model import tools
from nightdesk.shared.model.replies import Call
from nightdesk.shared.model.tools import Toolbox, ToolError

_RECALLS_IN_ONE_REPLY = 4
_PLACES_IN_ONE_REPLY = 10

# Their order is part of every request, so a new one goes at the end.
TOOLS = Toolbox[RouterTool](
    Dispatch, Reply, Steer, Stop, Ignore, Share, Attach, Schedule, Unschedule, Recall, Remember, Forget, Post, Delegate
)


async def look_up(store: Store, space: str, calls: Sequence[Call], finder: Finder | None = None) -> Found:
    """Answer a reply's `recall` calls before it is committed, so that no search holds the write lock."""
    found: dict[tools.Recall, str] = {}
    for call in [call for call in calls if call.name == "recall"][:_RECALLS_IN_ONE_REPLY]:
        if isinstance(tool := TOOLS.parse_or_none(call), Recall):  # the decision tells of a malformed call
            try:
                found[tool] = await recall.answer(store, space, tool, finder)
            except ToolError as error:
                found[tool] = error.result
    return found


async def find_places(store: Store, batch: Sequence[int], calls: Sequence[Call], find: FindPlace) -> Places:
    """Find the rooms and people that a reply names, before it is committed: the channels have to be asked."""
    naming = [tool for tool in map(TOOLS.parse_or_none, calls) if isinstance(tool, NamesPlace)]

    def read(tx: Tx) -> list[Wish]:
        pending = tx.rows(Trigger, id=list(batch), state="pending")
        return list(dict.fromkeys(filter(None, (tool.wish(pending) for tool in naming))))[:_PLACES_IN_ONE_REPLY]

    async def answer(wish: Wish) -> Place | PlaceError:
        try:
            return await find(wish)
        except PlaceError as error:
            return error

    wishes = await store.read(read) if naming else []
    return dict(zip(wishes, await asyncio.gather(*map(answer, wishes)), strict=True))
