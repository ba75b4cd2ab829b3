"""`nightdesk purge`. A dry run is the purge itself, rolled back, so its counts are exact."""

import glob
import sys
from dataclasses import dataclass
from pathlib import Path

import click
import sqlalchemy as sa

from nightdesk.cli.terminal import aside, show
from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.access import counted
from nightdesk.cli.upkeep.purging import erase
from nightdesk.cli.upkeep.purging.quotes import Quotes
from nightdesk.cli.upkeep.purging.scope import Scope
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx, engine_of
from nightdesk.shared.db.schema.policy import NOBODY
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings.main import Settings

_NOUNS = {"passages": "search entries", "stream": "stream steps"}


@dataclass(frozen=True)
class Order:
    person: str | None
    texts: tuple[str, ...]
    seconds: float | None


def run(data: Path, config: Path | None, order: Order, *, dry_run: bool, yes: bool) -> None:
    if not (dry_run or yes or sys.stdin.isatty()):
        raise UserError("A purge can't be undone, and there is no terminal to ask at. Pass --yes, or --dry-run")
    settings = settings_file.load(data, config, warn=aside)
    engine = engine_of(settings, data)
    if dry_run or not yes:
        found = _report("Would erase", _purge(engine, settings, order, commit=False))
        if dry_run or not found:
            return
        if not click.confirm("Erase these for good?", err=True):
            raise UserError("Nothing was erased")
    _report("Erased", _purge(engine, settings, order, commit=True))
    if file := access.file_of(engine):
        _compact(engine)
        for copy in sorted(file.parent.glob(f"{glob.escape(file.name)}{migrate.COPY}*")):
            show(f"{copy}, a copy from before a migration, is not purged. Delete it.", "yellow")
    aside("Backups, and copies in channels and at model providers, are out of reach: see docs/how-to/back-up.md.")


def _purge(engine: sa.Engine, settings: Settings, order: Order, *, commit: bool) -> Scope:
    names = _names(order.person, settings) if order.person else frozenset()
    with access.connected(engine) as connection, access.progress() as bar:
        task = bar.add_task("Waiting for the store", total=None)
        with Tx(connection, migrate.begin_long(connection, write=True)) as tx:
            access.require_current(connection)
            before = 0 if order.seconds is None else tx.now - order.seconds
            scope = Scope(tx, names, before, Quotes(order.texts), lambda at: bar.update(task, description=f"In {at}"))
            erase.run(scope)
            access.write_change_feed(tx)
            if commit:
                connection.commit()
    return scope


def _names(person: str, settings: Settings) -> frozenset[str]:
    """Return the person's name and channel ids. What they wrote before `[people]` named them is under those ids."""
    if person == NOBODY:
        raise UserError(f"{NOBODY} is what a purge leaves in place of a name")
    identities = settings.people.get(person, [])
    return frozenset([person, *identities, *(identity.lower() for identity in identities)])


def _report(verb: str, scope: Scope) -> bool:
    counts = {_NOUNS.get(table, table): count for table, count in scope.counts.items() if count}
    if not (counts or scope.edited):
        show("Nothing matches." + " A name must be spelled as a trigger's `sender` is." * bool(scope.names))
        return False
    show(f"{verb}:")
    for noun, count in counts.items():
        show(f"{count:>9,}  {noun}")
    if scope.edited:
        show(f"and quotations in {counted(len(scope.edited), 'other row')}.")
    if scope.stopped:
        show(f"Live sessions among them, which a purge stops: {', '.join(scope.stopped)}.")
    return True


def _compact(engine: sa.Engine) -> None:
    """Rewrite the SQLite file, which keeps deleted text in free pages and in its write-ahead log."""
    try:
        with access.connected(engine) as connection, access.progress() as bar:
            bar.add_task("Rewriting the file", total=None)
            connection.exec_driver_sql("PRAGMA temp_store=FILE")  # the new copy may not fit in memory
            connection.exec_driver_sql("VACUUM")
            if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]:
                raise UserError("Something, such as a backup, is still reading the old pages")
    except UserError as error:
        raise UserError(
            f"The rows are erased, but their text is still in the file. {error}. Repeat this purge with --yes"
        ) from None
