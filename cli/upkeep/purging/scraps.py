"""Clears what erased rows leave behind: their terms in the search index, and their bytes in a SQLite file."""

import time

import sqlalchemy as sa

from nightdesk.cli.upkeep.purging import batches
from nightdesk.cli.upkeep.purging.batches import Batches
from nightdesk.cli.upkeep.purging.marks import chunks
from nightdesk.router.search import index
from nightdesk.router.search.meaning import vectors
from nightdesk.shared.base.errors import UserError

_PASSAGES_IN_MEMORY = 100_000
_SCAN_SECONDS = 120  # allowed for one reading of the whole index
_READER_SECONDS = 30


def clear_index(store: Batches) -> None:
    """Delete the passages that are hidden, with their terms. It can begin again at any point."""
    while True:
        store.renew(_SCAN_SECONDS)
        hidden = index.hidden(store.read(), _PASSAGES_IN_MEMORY)
        left = chunks(hidden, 20)[::-1]
        while left:
            with store.write() as tx:
                is_full = batches.timer()
                while left:
                    index.remove(tx, {number: hidden[number] for number in left.pop()})
                    if is_full():
                        break
                vectors.rewind(tx)
        if len(hidden) < _PASSAGES_IN_MEMORY:
            break
    first = more = store.sqlite
    while more:
        with store.write() as tx:
            more, first = index.merge(tx, first=first), False


def rewrite(connection: sa.Connection) -> None:
    """Rewrite the SQLite file, whose pages may keep parts of old rows in their unused bytes. Writes wait for this."""
    connection.exec_driver_sql("PRAGMA temp_store=FILE")  # the new copy may not fit in memory
    connection.exec_driver_sql("VACUUM")


def empty_log(connection: sa.Connection) -> None:
    """Empty the write-ahead log, which has pages as they were. Writes wait while that waits, so it never does long."""
    deadline = time.monotonic() + _READER_SECONDS
    with batches.impatient(connection, 20):
        while True:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").one()  # the bulk, which holds up no write
            if not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]:
                return
            if time.monotonic() > deadline:
                raise UserError("Something, such as a backup, is still reading the old pages")
            time.sleep(0.1)
