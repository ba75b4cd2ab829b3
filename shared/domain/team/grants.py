"""Which secrets a session's commands are given."""

from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Secret, Session


def usable_by(tx: Tx, session: Session) -> list[Secret]:
    """Return the session's secrets. Public work, a personal machine and speculation (no outside effects) get none.

    An investigation gets only those that were granted to its mode.
    """
    if session.speculative or (session.machine and session.machine.owner):
        return []
    return [secret for secret in of_space(tx, session.space) if secret.investigate or not session.investigating]


def of_space(tx: Tx, space: str) -> list[Secret]:
    """Return the secrets of work that a member asks for in the space."""
    current = [] if spaces.is_public(space) else tx.rows(Secret, retired=False, suspended=False)
    return sorted((secret for secret in current if space in secret.spaces), key=lambda secret: secret.name)
