"""Dismissing a failure says that it needs nobody any more. It holds for all who see it, and changes nothing else."""

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Session, Trigger
from nightdesk.shared.domain.standing import messages, triggers


def is_failure(tx: Tx, row: Session | Trigger | Message) -> bool:
    """Return whether the row has failed, or is a message that is held."""
    if isinstance(row, Message):
        return messages.of(row).tone == "failed"  # which a draft that was denied has not
    is_held = isinstance(row, Trigger) and row.state == "dropped" and triggers.of(tx, row).code == "held"
    return is_held or row.state == "failed"


def dismiss(tx: Tx, row: Session | Trigger | Message) -> None:
    """A repeat changes nothing."""
    if not (row.dismissed or is_failure(tx, row)):
        held = " and is not held" if isinstance(row, Trigger) else ""
        raise UserError(f"{row.ref} has not failed{held}, so there is nothing to dismiss")
    row.dismissed = True
