"""Decides who may read the text of a channel's fault, which may name a repository, a room or an address."""

from nightdesk.shared.db.database import Tx
from nightdesk.shared.domain.work import listeners
from nightdesk.shared.settings.main import Settings

HIDDEN = "It has a fault, which the operator can read."


def shown(tx: Tx, source: str, settings: Settings) -> str | None:
    """Return the channel's fault if the transaction's audience may read it, else only that there is one."""
    problem = listeners.problem(tx, source)
    if problem is None or tx.audience is None:
        return problem
    concerned = _spaces(source, settings)
    return problem if concerned is not None and all(map(tx.audience.sees, concerned)) else HIDDEN


def _spaces(source: str, settings: Settings) -> list[str] | None:
    """Return the spaces that the channel serves, or None if it can carry anybody's direct messages."""
    if forge := {"github": settings.github, "gitlab": settings.gitlab}.get(source):
        return [repository.space for repository in forge.repositories.values()]
    if source in ("slack", "telegram", "email"):
        return None
    return [each.space for each in settings.calendars.values()] if source == "calendar" else []
