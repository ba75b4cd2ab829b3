"""Stored files, and the archives in which several travel to a sandbox."""

import io
import tarfile
from collections.abc import Mapping

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File


def store(tx: Tx, space: str, name: str, content: bytes, session_id: int | None = None) -> File:
    return tx.insert(File(space=space, session_id=session_id, name=name, size=len(content), content=content))


def archive(contents: Mapping[str, tuple[bytes, bool]], modified: float) -> bytes:
    """Return a tar archive, given each path's content and whether it is executable."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for path, (content, executable) in contents.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode, entry.mtime = len(content), 0o755 if executable else 0o644, int(modified)
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
