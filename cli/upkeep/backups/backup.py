"""`nightdesk backup`: one snapshot of the store, then the data folder's own files."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import sqlalchemy as sa
from rich import filesize

from nightdesk.cli import folder
from nightdesk.cli.terminal import aside, show
from nightdesk.cli.upkeep import access
from nightdesk.cli.upkeep.access import counted
from nightdesk.cli.upkeep.backups import archive, sequences
from nightdesk.router.agent_files import agent_folder
from nightdesk.shared.base import age
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx, engine_of
from nightdesk.shared.db.schema import AuditEntry, Vector
from nightdesk.shared.settings import main as settings_file

HISTORY = "mind.git"
KEYS = (folder.TOKEN, folder.SECRET_KEY)
# Never `machine/`: a job journal that went back in time would let a command start twice.
KEPT = (*agent_folder.FOLDERS, HISTORY, settings_file.FILE, *KEYS)
_ROWS_AT_ONCE = 100
_PLACES = ("NIGHTDESK_DATA", "NIGHTDESK_URL")  # which are no settings


def run(data: Path, config: Path | None, target: Path, *, keys: bool, named: bool) -> None:
    """Write a backup. An encrypted one gets age's suffix, unless the operator `named` the target."""
    settings = settings_file.load(data, config, warn=aside)
    if (recipients := settings.backup.recipients) and not named:
        target = target.with_name(target.name + age.SUFFIX)
    sources = {name: data / name for name in KEPT} | ({settings_file.FILE: config} if config else {})
    left_out = () if keys else (settings_file.FILE, *KEYS)
    sources = {name: path for name, path in sources.items() if path.exists() and name not in left_out}
    if any(target.resolve().is_relative_to(path.resolve()) for path in sources.values() if path.is_dir()):
        raise UserError(f"{target} would lie in a folder that is backed up. Choose another place")
    with (
        access.new_file(target) as stored,
        age.encrypting(stored, recipients) if recipients else nullcontext(stored) as output,
        zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as file,
    ):
        with access.connected(engine := engine_of(settings, data)) as connection:
            manifest = _write_store(connection, file)
        for name, source in sources.items():
            for path in _walk(source, links=2):
                with suppress(FileNotFoundError):  # deleted meanwhile
                    file.write(path, str(Path(archive.FOLDER, name, path.relative_to(source))))
        file.writestr(archive.MANIFEST, manifest.model_dump_json(indent=1))
    _record(engine, manifest, encrypted=bool(recipients), keys=keys)
    rows = counted(sum(listing.rows for listing in manifest.tables.values()), "row")
    show(f"Wrote {target} ({filesize.decimal(target.stat().st_size)}): {', '.join([rows, *sources])}.")
    if recipients:
        aside("It is encrypted. To restore it you need the private key of one of backup.recipients.")
    else:
        held = f"every private conversation{' and these keys' if keys else ''}"
        aside(f"It is not encrypted, and holds {held}. To encrypt backups, set backup.recipients.")
    names = sorted(name for name in os.environ if name.startswith(settings_file.PREFIX) and name not in _PLACES)
    if keys and names:
        aside(f"Settings in the environment are not in it: {', '.join(names)}.")


def _record(engine: sa.Engine, manifest: archive.Manifest, *, encrypted: bool, keys: bool) -> None:
    """Put the backup in the audit log. A store that can't be written to needs its backup all the more."""
    if AuditEntry.__tablename__ not in manifest.tables:  # it is yet to be migrated
        return
    try:
        with access.connected(engine) as connection, Tx(connection, migrate.begin_long(connection, write=True)) as tx:
            access.record(tx, "backed-up", encrypted=encrypted or None, with_keys=keys or None)
            tx.flush()
            connection.commit()
    except UserError as error:
        aside(f"The backup is whole, but is not in the audit log. {error}")


def _write_store(connection: sa.Connection, file: zipfile.ZipFile) -> archive.Manifest:
    now = migrate.begin_long(connection, write=False)
    if not (revision := migrate.revision_of(connection)):
        raise UserError(f"The database {access.name_of(connection.engine)} holds no Nightdesk store")
    tables = archive.tables_of(connection)
    total = sum(connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0 for table in tables)
    with access.progress() as bar:
        task = bar.add_task("Backing up", total=total)
        listings = {t.name: _write_table(connection, t, file, lambda rows: bar.advance(task, rows)) for t in tables}
    return archive.Manifest(
        format=archive.FORMAT,
        nightdesk=version("nightdesk"),
        revision=revision,
        created_at=datetime.fromtimestamp(now, UTC),
        tables=listings,
    )


def _write_table(
    connection: sa.Connection, table: sa.Table, file: zipfile.ZipFile, advance: Callable[[int], None]
) -> archive.Listing:
    binary = [column.name for column in table.c if isinstance(column.type, sa.LargeBinary)]
    columns = [sa.cast(column, sa.Text) if isinstance(column.type, sa.JSON) else column for column in table.c]
    at_once = 1 if binary and table.name != Vector.__tablename__ else _ROWS_AT_ONCE  # a file may be large
    query = sa.select(*columns).order_by(*table.primary_key).execution_options(yield_per=at_once)
    count = 0
    with file.open(archive.member(table.name), "w", force_zip64=True) as lines:
        for rows in connection.execute(query).partitions():
            lines.write(b"".join(map(archive.encode, rows)))
            count += len(rows)
            advance(len(rows))
    return archive.Listing(columns=table.c.keys(), binary=binary, rows=count, last_id=sequences.last(connection, table))


def _walk(path: Path, links: int) -> Iterator[Path]:
    """Yield the path and all below it, following links only in the top `links` levels, as the service does.

    A git repository's objects come after its references, so a commit made meanwhile leaves none of them dangling.
    """
    if (path.is_symlink() and links <= 0) or not (path.is_dir() or path.is_file()):
        aside(f"Left out {path}, which is a link or a special file.")
        return
    if path.suffix == ".lock" and any(part.endswith(".git") for part in path.parent.parts):
        return
    yield path
    if path.is_dir():
        for entry in sorted(path.iterdir(), key=lambda entry: (entry.name == "objects", entry.name)):
            yield from _walk(entry, links - 1)
