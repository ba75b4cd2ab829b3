"""The format of the backup file, which every later release must read.

A change that an older release would misread needs a new FORMAT, and the old ones must stay readable.
"""

import base64
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import sqlalchemy as sa
from pydantic import AwareDatetime, BaseModel, ValidationError

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db import migrate

FORMAT = 1
MANIFEST = "manifest.json"
FOLDER = "folder/"
FULL_TEXT = "passage_terms"  # each database has its own kind, so it is made again from the passages
_ENCRYPTED = 1  # among a zip member's flags
_NOT_COPIED = ("alembic_version", FULL_TEXT)


class Listing(BaseModel):
    columns: list[str]
    binary: list[str]  # the columns that are in base64
    rows: int
    last_id: int | None  # the highest number that the table ever gave out


class Manifest(BaseModel):
    format: int
    nightdesk: str
    revision: str
    created_at: AwareDatetime
    tables: dict[str, Listing]


def member(table: str) -> str:
    return f"tables/{table}.jsonl"


def tables_of(connection: sa.Connection) -> list[sa.Table]:
    """Return the tables as the database has them, which may be at any revision."""
    metadata = sa.MetaData()
    metadata.reflect(connection, only=lambda name, _: not name.startswith(_NOT_COPIED))
    return list(metadata.tables.values())


def encode(row: Sequence[Any]) -> bytes:
    line = json.dumps(list(row), ensure_ascii=False, default=lambda raw: base64.b64encode(raw).decode())
    return f"{line}\n".encode()


def decode(line: bytes, listing: Listing) -> dict[str, Any]:
    try:
        row = dict(zip(listing.columns, json.loads(line), strict=True))
        return row | {name: base64.b64decode(row[name]) for name in listing.binary if row[name] is not None}
    except (TypeError, KeyError, ValueError):
        raise ValueError("a row does not fit its table's columns") from None


@contextmanager
def opened(path: Path, content: BinaryIO) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    """Yield a backup's zip file and manifest. Zip's closing index and checksums show up any cut or damage."""
    try:
        file = zipfile.ZipFile(content)
    except (zipfile.BadZipFile, NotImplementedError):
        raise UserError(f"{path} is not a Nightdesk backup, or is cut short") from None
    with file:
        try:
            yield file, _manifest(file, path)
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
            raise UserError(f"{path} is damaged, and nothing was restored: {error}") from None


def _manifest(file: zipfile.ZipFile, path: Path) -> Manifest:
    if any(entry.flag_bits & _ENCRYPTED for entry in file.infolist()):
        raise UserError(f"{path} is encrypted with a zip password, which a Nightdesk backup never is")
    fields = json.loads(file.read(MANIFEST)) if MANIFEST in file.namelist() else None
    if not (isinstance(fields, dict) and isinstance(fields.get("format"), int)):
        raise UserError(f"{path} is not a Nightdesk backup")
    if fields["format"] > FORMAT or not migrate.is_known(str(fields.get("revision"))):
        raise UserError(
            f"{path} was made by a newer Nightdesk ({fields.get('nightdesk')}: format {fields['format']}, "
            f"schema {fields.get('revision')}). Upgrade this one to restore it"
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError:
        raise ValueError("its manifest is incomplete") from None
    if missing := sorted(set(map(member, manifest.tables)) - set(file.namelist())):
        raise ValueError(f"it lacks {missing[0]}")
    return manifest
