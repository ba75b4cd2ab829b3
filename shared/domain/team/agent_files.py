"""The agent files (skills, prompts, rules and thinkers), as a router last copied them from its data folder."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache

from sqlalchemy import ColumnElement, bindparam, select

from nightdesk.shared.base import spaces, written_files
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Lookup, Rows
from nightdesk.shared.db.schema import AgentFile, File

TOPIC = "mind"
_CONTENT = select(File.content).where(File.id == bindparam("file"))


def files(tx: Tx, prefix: str = "") -> list[AgentFile]:
    return tx.rows(AgentFile, _under(prefix))


def need(prefix: str) -> Rows:
    """Return the query that `files` makes, for a transaction's plan."""
    return Rows(AgentFile, _under(prefix))


@lru_cache(50)
def _under(prefix: str) -> ColumnElement[bool]:
    return AgentFile.path.startswith(prefix, autoescape=True)


def content(tx: Tx, path: str) -> bytes | None:
    """Return an agent file's bytes, or None. They belong to the team, so a public space's turn finds none."""
    entry = tx.get(AgentFile, path)
    found = tx.lookup(Lookup(_CONTENT, file=entry.file_id)) if entry and tx.get(File, entry.file_id) else []
    return found[0][0] if found else None


def text(tx: Tx, path: str) -> str | None:
    return None if (found := content(tx, path)) is None else found.decode("utf-8-sig", "replace")


def encoding_fault(tx: Tx, path: str) -> str | None:
    return written_files.encoding_fault(path, content(tx, path) or b"")


def replace(tx: Tx, contents: Mapping[str, tuple[bytes, bool]]) -> None:
    """Make the stored agent files match `contents` (bytes, and whether executable), deleting any others."""
    stored = {entry.path: entry for entry in files(tx)}
    for path in stored.keys() - contents.keys():
        tx.delete(stored[path])
        tx.topics.add(TOPIC)
    for path, (content, executable) in contents.items():
        digest, entry = hashlib.sha256(content).hexdigest(), stored.get(path)
        if entry is None or (entry.digest, entry.executable) != (digest, executable):
            file = tx.insert(File(space=spaces.TEAM, name=path.rpartition("/")[2], size=len(content), content=content))
            tx.merge(AgentFile(path=path, file_id=file.id, digest=digest, executable=executable))
            tx.topics.add(TOPIC)
