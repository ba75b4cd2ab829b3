"""The Router's `recall` calls."""

from collections.abc import Sequence
from contextlib import suppress

from nightdesk.router.decide.tools import TOOLS
from nightdesk.router.search.recall import answer
from nightdesk.shared.db.database import Store
from nightdesk.shared.model.replies import Call
from nightdesk.shared.model.tools import Recall, ToolError

_IN_ONE_REPLY = 4


async def for_router(store: Store, space: str, calls: Sequence[Call]) -> dict[Recall, str]:
    """Answer the reply's `recall` calls before it is committed, so that no search holds the write lock."""
    found: dict[Recall, str] = {}
    for call in [call for call in calls if call.name == "recall"][:_IN_ONE_REPLY]:
        with suppress(ToolError):  # the decision tells of a malformed call
            if isinstance(tool := TOOLS.parse(call), Recall):
                try:
                    found[tool] = await answer(store, space, tool)
                except ToolError as error:
                    found[tool] = error.result
    return found
