"""Which secrets a session's commands are given."""

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Secret, Session


def usable_by(tx: Tx, session: Session) -> list[Secret]:
    """Return the session's secrets. Public work, a personal machine and speculation (no outside effects) get none."""
    if session.speculative or spaces.is_public(session.space) or (session.machine and session.machine.owner):
        return []
    current = sorted(tx.rows(Secret, retired=False, suspended=False), key=lambda secret: secret.name)
    return [secret for secret in current if session.space in secret.spaces]
