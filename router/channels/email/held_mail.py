"""Moves held mail that claims a member's address from a public space, which the team reads, to that member's.

Such mail came before the address was listed, or was stored by a version that held all unproven mail in public spaces.
"""

from collections.abc import Callable

from sqlalchemy import delete, select

from nightdesk.router.channels.email.parsing import SOURCE, untagged
from nightdesk.shared.base.spaces import public_space
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Alias, File, InSpace, Message, Thread, Trigger
from nightdesk.shared.domain.work import messages
from nightdesk.shared.turns import owners

_UNPROVEN = public_space(SOURCE, "unverified:")  # and an address


def move(tx: Tx, person: Callable[[str], str | None]) -> None:
    """Move each such thread, unless the agent heard it under the `public` policy. A repeat changes nothing."""
    for thread in tx.scalars(select(Thread).where(Thread.source == SOURCE, Thread.space.startswith(_UNPROVEN))).all():
        written = thread.space.removeprefix(_UNPROVEN)
        listed = next(filter(person, (written, untagged(written))), None)
        if listed and not tx.count(Trigger, Trigger.thread_id == thread.id, Trigger.state != "dropped"):
            _move(tx, thread, f"private:{person(listed)}", listed)


def _move(tx: Tx, thread: Thread, space: str, address: str) -> None:
    """Move a thread and its rows to `space`. It may be forged, so it loses the name and ids that join threads."""
    held = tx.rows(Trigger, thread_id=thread.id)
    files = tx.rows(File, id=[number for trigger in held for number in trigger.files])
    rows: list[InSpace] = [thread, *held, *files, *tx.rows(Message, thread_id=thread.id)]
    for row in rows:
        row.space = space
    thread.name, thread.address = f"unverified-{thread.ref}", thread.address and thread.address | {"to": address}
    tx.execute(delete(Alias).where(Alias.thread_id == thread.id))
    for trigger in held:
        trigger.address = trigger.address and trigger.address | {"to": address}
        quoting = Message.quotes_outsider, Message.text.contains(f": /release {trigger.ref}\n")
        for notice in tx.scalars(select(Message).filter_by(thread_id=messages.home(tx).id).where(*quoting)).all():
            notice.space, notice.thread = space, messages.home(tx, space)
            owners.wake(tx, owners.OUTBOX.of(tx, notice.thread))
