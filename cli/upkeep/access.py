"""What these commands share: the store, a file that appears whole or not at all, and a progress bar."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import sqlalchemy as sa
from rich.console import Console
from rich.progress import Progress

from nightdesk.cli.terminal import local_user
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Change
from nightdesk.shared.domain.history import audit


def file_of(engine: sa.Engine) -> Path | None:
    return Path(str(engine.url.database)) if engine.dialect.name == "sqlite" else None


def name_of(engine: sa.Engine) -> str:
    url = engine.url
    return str(file_of(engine) or sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database))


@contextmanager
def connected(engine: sa.Engine, *, create: bool = False) -> Iterator[sa.Connection]:
    """Yield a connection. What is not committed is rolled back."""
    with opened(engine, create=create), engine.connect() as connection:
        yield connection


@contextmanager
def opened(engine: sa.Engine, *, create: bool = False) -> Iterator[None]:
    """Check that the store is there, turn database errors into `UserError`, and close all connections at the end."""
    if not create and (file := file_of(engine)) and not file.exists():
        raise UserError(f"There is no store at {file}. Pass the service's --data, or set its database_url")
    try:
        yield
    except sa.exc.DBAPIError as error:
        raise UserError(f"The database {name_of(engine)} failed: {headline(str(error.orig), 200)}") from None
    finally:
        engine.dispose()


def require_current(connection: sa.Connection) -> None:
    if migrate.revision_of(connection) != migrate.head():
        raise UserError("The store's schema is older than this version's. Start the service once, which migrates it")


def record(tx: Tx, action: audit.Action, subject: str | None = None, **detail: Any) -> None:
    """Record in the audit log what this command does, under the name of the user who runs it."""
    with audit.coming_from(audit.Origin("command", local_user())):
        audit.record(tx, action, subject, **detail)


def write_change_feed(tx: Tx) -> None:
    """Write the change feed, as `Store.write` does, but enqueue nothing: a service's sweep finds what is due."""
    tx.flush()
    if tx.changes:
        tx.connection().execute(sa.insert(Change), tx.changes)
        tx.changes.clear()


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that appears whole or not at all, and that only its owner can read. It never overwrites."""
    if os.path.lexists(path):
        raise UserError(f"{path} exists already. Name a new file")
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    except OSError as error:
        other = f" ({error.filename})" if error.filename and str(error.filename) != str(draft) else ""
        raise UserError(f"Cannot write {path}: {error.strerror}{other}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def progress() -> Progress:
    """Return a progress bar that shows only on a terminal, and is gone when the work is done."""
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
