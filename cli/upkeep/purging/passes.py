"""Carries a purge out beside a running service, and goes on with one that a crash has cut short.

A pass looks through the store with no lock, stores its notes, and makes the changes that they list in small batches.
Meanwhile the service may copy the words into new rows, so each further pass looks at what was written during the one
before. The last is small enough for one transaction, which also has every running turn begin again.
"""

import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime

from sqlalchemy import delete, insert, select

from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.purging import batches, erase, find, scraps
from nightdesk.cli.upkeep.purging.batches import Batches
from nightdesk.cli.upkeep.purging.marks import Marks
from nightdesk.cli.upkeep.purging.notes import Notes
from nightdesk.cli.upkeep.purging.scope import Scope, Terms
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Purge, PurgeNotes
from nightdesk.shared.db.schema.upkeep import ERASING

Advance = Callable[[str], None]

_READ_AHEAD = 16  # rows
_LAST_PASS_ROWS = 50
_FEWEST_PASSES = 2  # before the last, which then has no statement left to compile
_MOST_PASSES = 12  # so that a purge ends even if the service writes faster than it reads


def count(store: Batches, terms: Callable[[float], Terms], advance: Advance) -> Notes:
    """Return what a purge would find now. `terms` is given the database's time."""
    access.require_current((tx := store.read()).connection())
    find.run(scope := Scope(terms(tx.now), Notes(), store.read, advance), Marks.of(tx))
    return scope.notes


def begin(store: Batches, terms: Callable[[float], Terms] | None) -> None:
    """Record a new purge, if there are `terms`, and take over any that are unfinished."""
    access.require_current(store.read().connection())
    with store.write() as tx:
        if terms:
            tx.insert(Purge(terms=asdict(asked := terms(tx.now)), stage="rows", holder="", lease_until=0))
            before = datetime.fromtimestamp(asked.before, UTC).isoformat(timespec="seconds") if asked.before else None
            person = min(asked.names, key=lambda name: ":" in name, default=None)  # rather than one of their accounts
            access.record(tx, "purged", person, before=before, texts=len(asked.texts) or None)
        store.take_over(tx)


def finish_next(store: Batches, advance: Advance) -> Notes | None:
    """Finish the oldest unfinished purge, and return what it found; or None if there is none."""
    oldest = select(Purge).where(Purge.stage.in_(ERASING)).order_by(Purge.id).limit(1)
    if not (purge := store.read().scalar(oldest)):
        return None
    number, notes = purge.id, Notes()
    if purge.stage == "rows":
        terms, done = Terms(**purge.terms), purge.done
        if stored := store.read().get(PurgeNotes, number):
            notes = Notes.unpacked(stored.content)
        _erase_rows(store, number, scope := Scope(terms, notes, store.read, advance), done, advance)
        # A turn learns that it is over when its lease is next renewed. Until then, it may try its request again.
        advance("Waiting for turns to end")
        time.sleep(max(0, scope.restarted_at + store.lease_seconds / 2 - time.monotonic()))
    advance("Clearing the search index")
    scraps.clear_index(store)
    with store.write() as tx:
        tx.get_one(Purge, number).stage = "file"
    return notes


def _erase_rows(store: Batches, number: int, scope: Scope, done: int, advance: Advance) -> None:
    passes = 0
    while True:
        _make_changes(store, number, scope, done, advance)
        with store.write() as tx:
            marks, last = Marks.of(tx), scope.notes.marks
            is_small = last is not None and marks.rows_since(last) <= _LAST_PASS_ROWS
            if passes >= _MOST_PASSES or (passes >= _FEWEST_PASSES and is_small):
                _last_pass(tx, number, scope, marks)
                return
        find.run(scope, marks)
        if scope.notes.todo:
            content = scope.notes.packed()
            with store.write() as tx:
                tx.execute(delete(PurgeNotes).where(PurgeNotes.purge_id == number))
                tx.execute(insert(PurgeNotes).values(purge_id=number, content=content))
                tx.get_one(Purge, number).done = 0
        passes, done = passes + 1, 0


def _make_changes(store: Batches, number: int, scope: Scope, done: int, advance: Advance) -> None:
    """Each batch records how far it came, so after a crash no change is made twice, and none is left out."""
    todo, scope.quotes.settled = scope.notes.todo, True
    while done < len(todo):
        with store.write() as tx:
            batch, is_full = erase.Batch(tx, scope), batches.timer()
            for count, at in enumerate(range(done, len(todo))):
                if count % _READ_AHEAD == 0:
                    batch.read_ahead(todo[at : at + _READ_AHEAD])
                batch.make(*todo[at])
                done += 1
                if is_full():
                    break
            batch.finish()
            tx.get_one(Purge, number).done = done
        advance(f"Erasing: {done:,} of {len(todo):,}")


def _last_pass(tx: Tx, number: int, scope: Scope, marks: Marks) -> None:
    """Its own changes may write rows, such as a notice that a post is off, and so it looks at those too."""
    while True:
        find.run(scope, marks)
        batch = erase.Batch(tx, scope)
        for change, key in scope.notes.todo:
            batch.make(change, key)
        batch.finish()
        access.write_change_feed(tx)
        if not (scope.notes.todo and (later := Marks.of(tx)).rows_since(marks)):
            break
        marks = later
    if scope.gone or scope.notes.edited:
        batch.restart_readers()
    tx.execute(delete(PurgeNotes).where(PurgeNotes.purge_id == number))
    purge = tx.get_one(Purge, number)
    purge.stage, purge.terms = "index", {}
