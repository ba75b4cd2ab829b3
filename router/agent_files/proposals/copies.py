"""Packs the agent files for a sandbox, and unpacks and checks the copy that comes back, which a job wrote."""

import io
import re
import tarfile
import time
from collections.abc import Mapping

from nightdesk.router.agent_files import agent_folder
from nightdesk.router.agent_files.proposals.repository import Changes, Content
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import headline
from nightdesk.shared.domain.work.files import archive

BASE = ".base"  # names the commit that the copy was taken from
MAX_BYTES = 8 * 2**20
_MOST_CHANGED = 50
_PATH = re.compile(rf"({'|'.join(agent_folder.FOLDERS)})(/\w[\w.@+-]{{0,59}}){{1,8}}")
_HIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]|\r(?!\n)")
_TOO_LARGE = (
    f"The mind's files are more than a copy may hold: {agent_folder.MAX_FILES} files, or {MAX_BYTES >> 20} MiB."
)


def pack(base: str, files: Mapping[str, Content]) -> bytes:
    if sum(len(content.data) for content in files.values()) > MAX_BYTES:
        raise ServiceJobError(_TOO_LARGE)
    return archive({**files, BASE: Content(base.encode(), False)}, time.time())


def unpack(packed: bytes) -> tuple[str, dict[str, Content]]:
    """Return the copy's base commit and its files. Nothing is extracted to a disk."""
    files: dict[str, Content] = {}
    room = MAX_BYTES + 100
    try:
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as tar:
            for member in tar:
                path = member.name.removeprefix("./")
                if member.isdir() or any(part in agent_folder.LITTER for part in path.split("/")):
                    continue
                if not (member.isreg() and (file := tar.extractfile(member))):
                    raise ServiceJobError(
                        f"{headline(ascii(path))} is a link or a special file. Only plain files will do."
                    )
                if (room := room - member.size) < 0 or len(files) > agent_folder.MAX_FILES:
                    raise ServiceJobError(_TOO_LARGE)
                files[path] = Content(file.read(), bool(member.mode & 0o100))
    except (tarfile.TarError, EOFError):
        raise ServiceJobError("Your copy could not be read. Try again.") from None
    return files.pop(BASE, Content(b"", False)).data.decode(errors="replace").strip(), files


def texts(changes: Changes) -> dict[str, str | None]:
    """Return each changed file's text. Refuse paths outside the four folders, and what a diff would not show."""
    if len(changes) > _MOST_CHANGED:
        raise ServiceJobError(f"This changes {len(changes)} files, and the limit is {_MOST_CHANGED}.")
    found: dict[str, str | None] = dict.fromkeys(changes)
    for path, content in changes.items():
        if not _PATH.fullmatch(path) or len(path.encode()) > 240:
            folders = ", ".join(f"{folder}/" for folder in agent_folder.FOLDERS)
            raise ServiceJobError(
                f"{headline(ascii(path))} can't be proposed. Files belong in {folders}, under short names that "
                "hold no space and begin with a letter or digit. Settings can't be changed."
            )
        if any(other.startswith(f"{path}/") for other in changes):
            raise ServiceJobError(f"{path} can't be both a file and a folder in one proposal.")
        try:
            text = found[path] = content.data.decode() if content else None
        except UnicodeDecodeError:
            raise ServiceJobError(f"{path} is not UTF-8 text, so nobody could review it.") from None
        if text and _HIDDEN.search(text):
            raise ServiceJobError(f"{path} holds control characters, which a diff would not show.")
    return found
