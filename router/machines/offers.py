"""What a session's sandbox is given besides the network: mirrors of its repositories, and TCP destinations."""

import re
from dataclasses import replace

from nightdesk.daemon.protocol.frames import Run, ref_in
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session
from nightdesk.shared.domain.work import hosts
from nightdesk.shared.settings import repositories
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.main import Settings


def added_to(run: Run, session: Session, settings: Settings) -> Run:
    granted = _repositories(session, settings).items()
    return replace(
        run,
        repositories={f"{source}/{name}": address(settings, source, name) for name, source in granted},
        forwards={each.to: each.port for each in hosts.tcp_of(session, settings.sandbox)},
    )


def repositories_of(tx: Tx, wire_id: str, settings: Settings) -> tuple[dict[str, str], bool]:
    """Return the forge of each repository that a machine may fetch for this session, and whether that is public."""
    session = tx.find(Session, ref_in(wire_id))
    if not session or session.wire_id != wire_id or session.workspace != "present":
        return {}, True
    return _repositories(session, settings), spaces.is_public(session.space)


def address(settings: Settings, source: str, path: str) -> str:
    """Return the address by which people know a repository. GitHub's settings name only its API."""
    section = CHANNELS[source].settings_in(settings)
    if source == "github":
        site = section.api_url.rstrip("/")
        site = site.removesuffix("/api/v3") if site.endswith("/api/v3") else re.sub(r"//api\.", "//", site)
    else:
        site = section.url.rstrip("/")
    return f"{site}/{path}"


def _repositories(session: Session, settings: Settings) -> dict[str, str]:
    if session.space == spaces.THINKERS or (session.machine and session.machine.owner):
        return {}
    return repositories.granted(settings, session.space)
