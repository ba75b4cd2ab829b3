"""`nightdesk purge`. A dry run is a purge's first look through the store, so it counts the same and takes no lock."""

import glob
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import click
import sqlalchemy as sa
from sqlalchemy.orm import configure_mappers

from nightdesk.cli.terminal import aside, show
from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.access import counted
from nightdesk.cli.upkeep.purging import passes, scraps
from nightdesk.cli.upkeep.purging.batches import Batches, TakenOverError
from nightdesk.cli.upkeep.purging.notes import Notes
from nightdesk.cli.upkeep.purging.scope import Terms
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import engine_of
from nightdesk.shared.db.schema import Purge
from nightdesk.shared.db.schema.policy import NOBODY
from nightdesk.shared.db.schema.upkeep import ERASING
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings.main import Settings

_NOUNS = {"passages": "search entries", "stream": "stream steps"}
_REWRITE_SECONDS = 120  # allowed for clearing the file, before a running service takes this process for dead
_UNFINISHED = "The purge is not finished. The service will finish it, or `nightdesk purge --resume`"


@dataclass(frozen=True)
class Order:
    person: str | None
    texts: tuple[str, ...]
    seconds: float | None


def run(data: Path, config: Path | None, order: Order | None, *, dry_run: bool, yes: bool, later: bool = False) -> None:
    """Carry out the order, after any purge that is unfinished. With no order, only finish those."""
    if order and not (dry_run or yes or sys.stdin.isatty()):
        raise UserError("A purge can't be undone, and there is no terminal to ask at. Pass --yes, or --dry-run")
    settings = settings_file.load(data, config, warn=aside)
    engine, terms = engine_of(settings, data), _terms(order, settings) if order else None
    configure_mappers()  # or the first batch would
    if order and terms and (dry_run or not yes):
        with _opened(engine, settings) as (store, advance):
            notes = passes.count(store, terms, advance)
        if not _report("Would erase", notes, order) or dry_run:
            return
        if not click.confirm("Erase these for good?", err=True):
            raise UserError("Nothing was erased")
    finished, numbers = _purge(engine, settings, terms)
    for notes in finished[:-1] if order else finished:
        show("Finished a purge that had been cut short.")
        _report("It erased", notes, None)
    if order:
        _report("Erased", finished[-1], order)
    elif not numbers:
        show("No purge is unfinished.")
        return
    _clear_file(engine, numbers, later=later)
    aside("Backups, and copies in channels and at model providers, are out of reach: see docs/how-to/back-up.md.")


@contextmanager
def _opened(engine: sa.Engine, settings: Settings) -> Iterator[tuple[Batches, passes.Advance]]:
    with (
        access.opened(engine),
        closing(Batches(engine, settings.watchdog.lease_seconds)) as store,
        access.progress() as bar,
    ):
        task = bar.add_task("Waiting for the store", total=None)
        yield store, lambda doing: bar.update(task, description=doing)


def _purge(
    engine: sa.Engine, settings: Settings, terms: Callable[[float], Terms] | None
) -> tuple[list[Notes], list[int]]:
    """Return what each purge that was finished has found, and the ids of all that have only the file left to clear."""
    begun = False
    try:
        with _opened(engine, settings) as (store, advance):
            passes.begin(store, terms)
            begun, finished = bool(store.read().count(Purge)), list[Notes]()
            while begun and (notes := passes.finish_next(store, advance)):
                finished.append(notes)
            return finished, [*store.read().scalars(sa.select(Purge.id).where(Purge.stage.not_in(ERASING)))]
    except (UserError, KeyboardInterrupt) as error:
        if not begun or isinstance(error, TakenOverError):
            raise
        raise UserError(f"{str(error) or 'Interrupted'}. {_UNFINISHED}") from None


def _terms(order: Order, settings: Settings) -> Callable[[float], Terms]:
    names = _names(order.person, settings) if order.person else []
    return lambda now: Terms(names, list(order.texts), 0 if order.seconds is None else now - order.seconds)


def _names(person: str, settings: Settings) -> list[str]:
    """Return the person's name and channel ids. What they wrote before `[people]` named them is under those ids."""
    if person == NOBODY:
        raise UserError(f"{NOBODY} is what a purge leaves in place of a name")
    identities = settings.people.get(person, [])
    return sorted({person, *identities, *(identity.lower() for identity in identities)})


def _report(verb: str, notes: Notes, order: Order | None) -> bool:
    counts = {_NOUNS.get(table, table): count for table, count in notes.counts.items() if count}
    if not (counts or notes.edited):
        if order:
            show("Nothing matches." + " A name must be spelled as a trigger's `sender` is." * bool(order.person))
        return False
    show(f"{verb}:")
    for noun, count in counts.items():
        show(f"{count:>9,}  {noun}")
    if notes.edited:
        show(f"and quotations in {counted(len(notes.edited), 'other row')}.")
    if notes.stopped:
        show(f"Live sessions among them, which a purge stops: {', '.join(notes.stopped)}.")
    return True


def _clear_file(engine: sa.Engine, numbers: list[int], *, later: bool) -> None:
    """Clear a SQLite file of what was erased, and then forget these purges. `up` sees to one that is put off."""
    file, these = access.file_of(engine), Purge.id.in_(numbers)
    put_off, update = file and later, sa.update(Purge).where(these)
    try:
        with access.connected(engine) as connection, access.progress() as bar:
            now = migrate.begin_long(connection, write=True)
            is_due = connection.scalar(sa.select(sa.exists().where(these, Purge.stage != "log")))
            connection.execute(update.values(lease_until=now + _REWRITE_SECONDS))
            connection.commit()
            if file and is_due and not put_off:
                bar.add_task("Rewriting the file", total=None)
                scraps.rewrite(connection)
                _commit(connection, update.values(stage="log"))
            if file:
                scraps.empty_log(connection)
            _commit(connection, update.values(stage="later") if put_off else sa.delete(Purge).where(these))
    except UserError as error:
        raise UserError(
            f"The rows are erased, but their text is still in the file. {error}. Run `nightdesk purge --resume`"
        ) from None
    if put_off:
        show(
            "Scraps of the text may be left in unused parts of the file until the service's next start. To clear them "
            "now: nightdesk purge --resume",
            "yellow",
        )
    for copy in sorted(file.parent.glob(f"{glob.escape(file.name)}{migrate.COPY}*")) if file else ():
        show(f"{copy}, a copy from before a migration, is not purged. Delete it.", "yellow")


def _commit(connection: sa.Connection, change: sa.Executable) -> None:
    migrate.begin_long(connection, write=True)
    connection.execute(change)
    connection.commit()
