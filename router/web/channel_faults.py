"""Decides who may read the text of a channel's fault, which may name a repository, a room or an address."""

from nightdesk.shared.db.database import Tx
from nightdesk.shared.domain.work import listeners
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.main import Settings

HIDDEN = "It has a fault, which the operator can read."


def shown(tx: Tx, source: str, settings: Settings) -> str | None:
    """Return the channel's fault if the transaction's audience may read it, else only that there is one."""
    problem = listeners.problem(tx, source)
    spec = CHANNELS.get(source)  # None for the reply webhook
    if problem is None or tx.audience is None or spec is None:
        return problem
    if spec.kind == "chat":  # it can carry anybody's direct messages
        return HIDDEN
    section = spec.settings_in(settings)
    served = section.repositories if spec.kind == "forge" else section if isinstance(section, dict) else {}
    return problem if all(tx.audience.sees(each.space) for each in served.values()) else HIDDEN
