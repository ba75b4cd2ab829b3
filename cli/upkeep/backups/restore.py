"""`nightdesk restore`: the store is built in one transaction, which commits once the files are in place."""

import math
import os
import shutil
import stat
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

import sqlalchemy as sa
from alembic import command

from nightdesk.cli import folder
from nightdesk.cli.terminal import aside, command_line, show
from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.access import counted
from nightdesk.cli.upkeep.backups import archive, lost_time, sequences, suspension
from nightdesk.cli.upkeep.backups.archive import Listing, Manifest
from nightdesk.cli.upkeep.backups.backup import KEPT
from nightdesk.router.access.vault import Vault
from nightdesk.router.search import index
from nightdesk.shared.base import age
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx, engine_of
from nightdesk.shared.db.schema import Base, Secret
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings.main import Settings

_BATCH_BYTES = 2**19
_OTHER_CLIENTS = """SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND usename = current_user"""
_ACTIVE_SINCE_WE_BEGAN = " AND (state <> 'idle' OR state_change > now())"


def run(data: Path, config: Path | None, source: Path, identity: Path | None, *, latest: bool) -> None:
    os.umask(0o077)
    try:
        with (
            _held(data),
            _plain(source, identity, data) as plain,
            archive.opened(source, plain) as (file, manifest),
            tempfile.TemporaryDirectory(prefix=".restoring-", dir=data) as scratch,
        ):
            _unpack(file, unpacked := Path(scratch))
            notes = _restore(data, config, file, manifest, unpacked, latest=latest)
    except OSError as error:
        raise UserError(f"Nothing was restored: {error}") from None
    for note in notes:
        show(note)
    aside(f"Start the service: {command_line('up', *_options(data, config))}")


def _options(data: Path, config: Path | None) -> list[str]:
    return [*folder.option(data), *(["--config", str(config)] if config else [])]


@contextmanager
def _plain(source: Path, identity: Path | None, data: Path) -> Iterator[BinaryIO]:
    """Yield the backup, decrypted if need be into a file with no name, since a zip file is read from its end."""
    with source.open("rb") as stored:
        if not age.is_encrypted(stored):
            yield stored
            return
        if not identity:
            raise UserError(f"{source} is encrypted. Pass --identity with the file that holds your private key")
        with tempfile.TemporaryFile(dir=data) as plain:
            age.decrypt(stored, plain, identity)
            yield plain


@contextmanager
def _held(data: Path) -> Iterator[None]:
    """Lock the data folder. If it was made for this restore, remove it again when the restore fails."""
    new = not data.exists()
    with folder.locked(data):
        try:
            yield
        finally:
            if new and len(left := list(data.iterdir())) == 1:  # the lock
                left[0].unlink()
                data.rmdir()


def _restore(
    data: Path, config: Path | None, file: zipfile.ZipFile, manifest: Manifest, unpacked: Path, *, latest: bool
) -> list[str]:
    notes, theirs = list[str](), unpacked / settings_file.FILE
    if theirs.exists() and (config or os.path.lexists(data / theirs.name)):
        theirs.rename(kept := theirs.with_suffix(".from-backup.toml"))
        notes.append(f"Your settings stay as they are. The backup's are in {data / kept.name}.")
    settings = _backups_settings(unpacked, data) if theirs.exists() else settings_file.load(data, config, warn=aside)
    engine = engine_of(settings, data)
    with _no_store_on_failure(engine), access.connected(engine, create=True) as connection:
        now = _begin_alone(connection, settings.watchdog.lease_seconds)
        _load(connection, file, manifest, gap=not latest)
        with Tx(connection, now) as tx:
            index.rebuild(tx)
            access.record(tx, "restored", as_of=manifest.created_at.isoformat(timespec="seconds"))
            if not latest:
                notes += lost_time.allow_for(tx, manifest.created_at, settings)
                suspension.suspend(tx)
            if off := suspension.listed(tx):
                notes += ["These are off, since they may have been revoked after the backup:", *suspension.lines(off)]
                notes.append(f"To turn them on: {command_line('reinstate', *_options(data, config))}")
            access.write_change_feed(tx)
            with _in_place(unpacked, data) as replaced:
                notes += _key_problem(tx, settings, data)
                connection.commit()
    rows = counted(sum(listing.rows for listing in manifest.tables.values()), "row")
    done = f"Restored {rows} into {access.name_of(engine)}, as of {manifest.created_at:%Y-%m-%d %H:%M} UTC."
    return [done, *notes, *([f"The files that were in the way are in {replaced}."] if replaced.exists() else [])]


def _backups_settings(unpacked: Path, data: Path) -> Settings:
    """Load the backup's settings, or say what to do: an older version may have taken one that this one refuses."""
    try:
        return settings_file.load(unpacked, None, warn=aside)
    except UserError as error:
        if (theirs := str(unpacked / settings_file.FILE)) not in str(error):
            raise
        cause = str(error).replace(theirs, f"the backup's {settings_file.FILE}")
        raise UserError(
            f"{cause}. Nothing was restored. Write a {data / settings_file.FILE}, if only with your database_url, and "
            "restore again: the backup's is then kept beside it"
        ) from None


@contextmanager
def _no_store_on_failure(engine: sa.Engine) -> Iterator[None]:
    path = access.file_of(engine)
    with ExitStack() as undo:
        if path and not path.exists():
            undo.callback(path.unlink, missing_ok=True)
        yield
        undo.pop_all()


def _has_company(connection: sa.Connection, lease_seconds: float) -> bool:
    """Return whether another process uses the PostgreSQL database.

    A pooler keeps connections that nobody uses, so behind one they are watched. No running process rests for a lease.
    """
    if not connection.exec_driver_sql(_OTHER_CLIENTS).scalar():
        return False
    told = cast(Any, connection.connection.dbapi_connection).info.backend_pid  # a pooler makes this up
    if told == connection.exec_driver_sql("SELECT pg_backend_pid()").scalar():
        return True
    aside(f"Making sure that nothing else uses the pooler's connections. This takes {lease_seconds:g} s.")
    for _ in range(math.ceil(lease_seconds)):
        time.sleep(1)
        connection.exec_driver_sql("SELECT pg_stat_clear_snapshot()")
        if connection.exec_driver_sql(_OTHER_CLIENTS + _ACTIVE_SINCE_WE_BEGAN).scalar():
            return True
    return False


def _begin_alone(connection: sa.Connection, lease_seconds: float) -> float:
    """Leaves the database with none of our tables, or refuses."""
    name = access.name_of(connection.engine)
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA foreign_keys=OFF")  # they are checked at the end
    now = migrate.begin_long(connection, write=True)
    if connection.dialect.name == "postgresql" and _has_company(connection, lease_seconds):
        raise UserError(f"Something is connected to {name}. Stop every router, worker and watchdog first")
    revision, tables = migrate.revision_of(connection), archive.tables_of(connection)
    if any(connection.scalar(sa.select(table.select().exists())) for table in tables):
        raise UserError(f"The store {name} is not empty. Restore into a new --data folder, or a new database")
    if revision:
        cascade = " CASCADE" if connection.dialect.name == "postgresql" else ""
        for table in (*Base.metadata.tables, archive.FULL_TEXT, "alembic_version"):
            connection.exec_driver_sql(f'DROP TABLE IF EXISTS "{table}"{cascade}')
    return now


def _load(connection: sa.Connection, file: zipfile.ZipFile, manifest: Manifest, *, gap: bool) -> None:
    """Load the rows into the schema that they came from, and then migrate that like any old store."""
    config = migrate.alembic_config(connection)
    command.upgrade(config, manifest.revision)
    tables = {table.name: table for table in archive.tables_of(connection)}
    for name in manifest.tables.keys() - tables.keys():
        aside(f"Left out the table {name}, which is not Nightdesk's.")
    listings = {tables[name]: listing for name, listing in manifest.tables.items() if name in tables}
    with _references_unchecked(connection, list(listings)), access.progress() as bar:
        task = bar.add_task("Restoring", total=sum(listing.rows for listing in listings.values()))
        for table, listing in listings.items():
            connection.execute(table.delete())  # whatever a migration has put there
            _load_table(connection, file, table, listing, lambda rows: bar.advance(task, rows))
            if (last := listing.last_id) is not None:
                sequences.go_on_after(connection, table, lost_time.id_after_gap(last) if gap else last)
    command.upgrade(config, "head")


def _load_table(
    connection: sa.Connection, file: zipfile.ZipFile, table: sa.Table, listing: Listing, advance: Callable[[int], None]
) -> None:
    """Insert one table's rows. The columns are given no types, so JSON goes in as the text that it was."""
    insert, count = sa.table(table.name, *map(sa.column, listing.columns)).insert(), 0
    with file.open(archive.member(table.name)) as lines:
        while batch := lines.readlines(_BATCH_BYTES):
            rows: list[dict[str, Any]] = [archive.decode(line, listing) for line in batch]
            connection.execute(insert, rows)
            count += len(rows)
            advance(len(rows))
    if count != listing.rows:
        raise ValueError(f"{table.name} has {count} rows in place of {listing.rows}")


@contextmanager
def _references_unchecked(connection: sa.Connection, tables: list[sa.Table]) -> Iterator[None]:
    """Put off checking foreign keys until the block ends, since a row may name a later one."""
    sqlite = connection.dialect.name == "sqlite"
    references = [] if sqlite else [key for table in tables for key in table.foreign_key_constraints]
    for key in references:
        connection.execute(sa.schema.DropConstraint(key))
    yield
    for key in references:
        connection.execute(sa.schema.AddConstraint(key))
    if sqlite and (broken := connection.exec_driver_sql("PRAGMA foreign_key_check").first()):
        raise ValueError(f"a row of {broken[0]} names a missing one of {broken[2]}")


def _unpack(file: zipfile.ZipFile, into: Path) -> None:
    for entry in file.infolist():
        if entry.filename.startswith(archive.FOLDER) and entry.filename != archive.FOLDER:
            parts = PurePosixPath(entry.filename.removeprefix(archive.FOLDER)).parts
            if ".." in parts or parts[0] not in KEPT:
                raise ValueError(f"{entry.filename} does not belong in a data folder")
            path = into.joinpath(*parts)
            (path if entry.is_dir() else path.parent).mkdir(parents=True, exist_ok=True)
            if not entry.is_dir():
                with file.open(entry) as content, path.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                path.chmod(0o600 | (entry.external_attr >> 16 & stat.S_IXUSR))


@contextmanager
def _in_place(unpacked: Path, data: Path) -> Iterator[Path]:
    """Moves the files in, and back on failure. Gives the folder for those that were in their way."""
    replaced = data / f"before-restore-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    with ExitStack() as undo:
        for path in sorted(unpacked.iterdir()):
            if os.path.lexists(target := data / path.name):
                if not replaced.exists():
                    replaced.mkdir()
                    undo.callback(replaced.rmdir)
                undo.callback(target.rename(replaced / path.name).rename, target)
            undo.callback(path.rename(target).rename, path)
        yield replaced
        undo.pop_all()


def _key_problem(tx: Tx, settings: Settings, data: Path) -> list[str]:
    key = settings.secret_key.get_secret_value() if settings.secret_key else folder.read(data, folder.SECRET_KEY)
    try:
        Vault(key or "").check(tx)
    except UserError:
        names = ", ".join(sorted(set(tx.scalars(sa.select(Secret.name)))))
        return [f"Warning: the service won't start without the secret_key that encrypted its named secrets ({names})."]
    return []
