"""Brings a store's schema up to date."""

import logging
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db import migrations
from nightdesk.shared.db.tx import begin

log = logging.getLogger(__name__)

COPY = ".schema-"  # between a SQLite store's name and the revision of its copy


def alembic_config(connection: sa.Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", migrations.__path__[0].replace("%", "%%"))
    return config


def is_known(revision: str) -> bool:
    return any(script.revision == revision for script in _scripts().walk_revisions())


def revision_of(connection: sa.Connection) -> str | None:
    """Return the store's schema revision, or None if it is new. Raise UserError if it is newer than this code."""
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision and not is_known(revision):
        raise UserError(
            f"The database was written by a newer Nightdesk: its schema is revision {revision}, and this version knows "
            f"up to {head()}. It has not been changed. Upgrade Nightdesk, or restore a backup from before the upgrade"
        )
    return revision


def head() -> str | None:
    return _scripts().get_current_head()


def migrate(engine: sa.Engine) -> None:
    """Migrate in one transaction under the write lock, so processes may start together or die half way.

    With nothing to do it takes no lock, so a process that is slow to start holds up no other.
    """
    try:
        with engine.connect() as connection:
            if revision_of(connection) == head():
                return
        with engine.connect() as connection:
            begin_long(connection, write=True)
            if (revision := revision_of(connection)) not in (None, head()) and engine.dialect.name == "sqlite":
                _copy(engine, Path(f"{engine.url.database}{COPY}{revision}"))
            command.upgrade(alembic_config(connection), "head")
            connection.commit()
    except sa.exc.DBAPIError as error:
        raise UserError(f"Cannot open the database {engine.url}: {headline(str(error.orig), 200)}") from None


def begin_long(connection: sa.Connection, *, write: bool) -> float:
    """Start a transaction with no limit on idle time, and return the database's time."""
    now = begin(connection, write=write)
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
    return now


def _copy(engine: sa.Engine, target: Path) -> None:
    """Copy the SQLite store to `target`. The caller holds the write lock, so this is the state that is migrated."""
    draft = target.with_name(f"{target.name}.partial")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        with closing(sqlite3.connect(str(engine.url.database))) as store, closing(sqlite3.connect(draft)) as copy:
            store.backup(copy)
        draft.replace(target)
    except (OSError, sqlite3.Error) as error:
        with suppress(OSError):
            draft.unlink()
        raise UserError(f"The store was not migrated, because it could not be copied to {target}: {error}") from None
    log.warning("Migrating the store. A copy from before is in %s; delete it once all is well.", target)


def _scripts() -> ScriptDirectory:
    return ScriptDirectory(migrations.__path__[0])
