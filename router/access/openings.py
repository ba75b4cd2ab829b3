"""Tells the audit log which private spaces an operator has opened."""

from cachetools import TTLCache

from nightdesk.router.access.people import OPERATOR, Caller
from nightdesk.shared.base.spaces import person_of
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.domain.history import audit

REPEAT_SECONDS = 3600
_REMEMBERED = 50_000


class Openings:
    """A page that stays open is read again every few seconds, so the same opening is recorded once an hour."""

    def __init__(self) -> None:
        self._recorded = TTLCache[tuple[audit.Origin, str, str], bool](_REMEMBERED, REPEAT_SECONDS)

    async def record(self, store: Store, caller: Caller, path: str, spaces: set[str]) -> None:
        """Record the private ones of these spaces, except the caller's own. The operator's token has none."""
        origin, own, path = audit.origin(), None if caller.name == OPERATOR else caller.name, path[:300]
        others = (space for space in sorted(spaces) if person_of(space) not in (None, own))
        if new := [space for space in others if (origin, path, space) not in self._recorded]:
            await store.write(_record, path, new)
            self._recorded.update({(origin, path, space): True for space in new})


def _record(tx: Tx, path: str, spaces: list[str]) -> None:
    for space in spaces:
        audit.record(tx, "private-space-opened", space, space=space, path=path)
