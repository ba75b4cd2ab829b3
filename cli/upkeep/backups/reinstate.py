"""`nightdesk reinstate`. A running service needs no restart: it reads these rows at each use."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import sqlalchemy as sa

from nightdesk.cli.terminal import aside, show
from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.backups import suspension
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx, engine_of
from nightdesk.shared.settings import main as settings_file


def run(data: Path, config: Path | None, spared: Collection[str], *, dry_run: bool, yes: bool) -> None:
    engine = engine_of(settings_file.load(data, config, warn=aside), data)
    with _transaction(engine, write=False) as tx:
        off = suspension.listed(tx)
    if unknown := sorted(set(spared) - {entry.id for entry in off}):
        raise UserError(f"{headline(unknown[0])} is not on the list, so nothing was turned on. --dry-run shows it")
    if not (chosen := [entry for entry in off if entry.id not in spared]):
        show("There is nothing to turn on.")
        return
    for line in ("These are off since a restore:", *suspension.lines(chosen)):
        show(line)
    if dry_run:
        return
    if not (yes or sys.stdin.isatty()):
        raise UserError("There is no terminal to ask at. Pass --yes, with --except for any that were revoked")
    if not (yes or click.confirm("Turn them all on?", err=True)):
        raise UserError("Nothing was turned on. Leave one out with --except")
    with _transaction(engine, write=True) as tx:
        for entry in suspension.listed(tx):
            entry.row.suspended = entry.id in spared
        access.record(tx, "reinstated", grants=list(dict.fromkeys(entry.id for entry in chosen)))
    show("They are on again." + (f" Still off: {', '.join(sorted(set(spared)))}." if spared else ""))


@contextmanager
def _transaction(engine: sa.Engine, *, write: bool) -> Iterator[Tx]:
    with access.connected(engine) as connection, Tx(connection, migrate.begin_long(connection, write=write)) as tx:
        access.require_current(connection)
        yield tx
        access.write_change_feed(tx)
        connection.commit()
