"""A workspace's own settings: `.nightdesk.toml`, as it was in the original when the session's copy was made."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from nightdesk.daemon.isolation import Folders, RefusedError
from nightdesk.daemon.toml_file import TomlFile, unseen

NAME = ".nightdesk.toml"
MAX_BYTES = 64 * 1024
IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,510}")


@dataclass(frozen=True)
class Project:
    image: str | None = None
    setup: str | None = None

    @classmethod
    def read(cls, source: Path, writable: tuple[Path, ...]) -> "Project":
        """Read the settings, ignoring a file that jobs can write: its `setup` would be a command that no policy saw."""
        file = source / NAME
        real = Path(os.path.realpath(file))
        if not os.path.lexists(file) or any(path.is_relative_to(top) for path in (file, real) for top in writable):
            return cls()
        try:
            if not file.is_file():
                raise ValueError("it must be a regular file")
            with file.open("rb") as opened:
                return cls.parse(opened.read(MAX_BYTES + 1))
        except (OSError, ValueError, RecursionError) as error:
            raise RefusedError(f"The workspace's {NAME} can't be used: {error}.") from None

    @classmethod
    def parse(cls, content: bytes) -> "Project":
        """Parse the file's content, or raise `ValueError`."""
        if len(content) > MAX_BYTES:
            raise ValueError(f"it must have at most {MAX_BYTES // 1024} KiB")
        file = TomlFile(content)
        values = file.values
        for key, value in values.items():
            if key not in ("image", "setup"):
                raise file.fault(key, f"{key[:80]!r} is not a setting; there are only image and setup")
            if not isinstance(value, str) or not value.strip() or "\0" in value:
                raise file.fault(key, f"{key} must be a string that is not empty and has no NUL")
            # Within the shell's own quotes, any character may be meant. A backspace never is: it was typed as \b.
            bare = value if "\b" in value else re.sub(r""""[^"]*"|'[^']*'|#.*""", "", value)
            if cause := unseen(bare):
                raise file.fault(key, f"{key}: {cause}")
        if "image" in values and not IMAGE.fullmatch(values["image"]):
            raise file.fault("image", f"{values['image'][:80]!r} is not the name of an image")
        return cls(**values)

    @classmethod
    def of(cls, root: Path) -> "Project":
        try:
            return cls(**json.loads(_record(root).read_text()))
        except FileNotFoundError:
            return cls()

    def save(self, root: Path) -> None:
        _record(root).write_text(json.dumps(asdict(self)))


def _record(root: Path) -> Path:
    """Return where the settings are saved: beside the workspace's copy, where no sandbox sees them."""
    return Folders.under(root).base.with_name("project.json")
