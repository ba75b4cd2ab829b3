"""What is told of a row that is new, or whose state has changed: in the feed, metrics, log and trace."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from nightdesk.shared.base import metrics
from nightdesk.shared.base.spaces import THINKERS
from nightdesk.shared.db import traces
from nightdesk.shared.db.schema import Session, Trigger

log = logging.getLogger(__name__)


def change_of(row: Any) -> dict[str, object] | None:
    """Return the columns of the row's entry in the feed, if it is to have one."""
    if not row.policy.feed or (isinstance(row, Session) and row.space == THINKERS):
        return None
    return {"kind": row.policy.feed, "row_id": row.id, "state": getattr(row, "state", None), "space": row.space}


def notices(row: Any) -> list[Callable[[], object]]:
    """Return what to call once the row's present state is committed."""
    if not (state := getattr(row, "state", None)):
        return []
    ids = {row.policy.feed: row.ref, "state": state}
    if session := getattr(row, "session_id", None):
        ids["session"] = Session.ref_of(session)
    return [partial(_tell, row.policy.feed, ids), *(traces.routed(row) if isinstance(row, Trigger) else [])]


def _tell(kind: str, ids: dict[str, str]) -> None:
    metrics.ENTERED.labels(kind, ids["state"]).inc()
    log.info("%s is %s", ids[kind], ids["state"], extra={"ids": ids})
