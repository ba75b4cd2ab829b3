"""Which secrets a session's commands are given."""

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Secret, Session


def usable_by(tx: Tx, session: Session) -> list[Secret]:
    """Return the session's secrets. Public work, a personal machine and speculation (no outside effects) get none."""
    return [] if session.speculative or (session.machine and session.machine.owner) else of_space(tx, session.space)


def of_space(tx: Tx, space: str) -> list[Secret]:
    """Return the secrets of work that a member asks for in the space."""
    current = [] if spaces.is_public(space) else tx.rows(Secret, retired=False, suspended=False)
    return sorted((secret for secret in current if space in secret.spaces), key=lambda secret: secret.name)
