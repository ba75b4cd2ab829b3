"""Reads a skill in the Agent Skills format: a folder with a SKILL.md, which starts with YAML front matter."""

import re
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Literal

from nightdesk.shared.base import written_files
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.domain.team import front_matter

MAIN = "SKILL.md"
MAX_MAIN_BYTES = 256 * 1024
MAX_BYTES = 15 * 2**20
_MAX_FRONT_CHARS = 8000
_MAX_NAME_CHARS = 64
_MAX_DESCRIPTION_CHARS = 1024
_LITTER = {".git", "__pycache__", "node_modules", ".venv", ".DS_Store"}
_FRONT = re.compile(r"\s*---[ \t\xa0]*\n(.*?)^---[ \t\xa0]*$(.*)", re.DOTALL | re.MULTILINE)

Source = Literal["team", "shipped"]


class BrokenError(Exception):
    pass


@dataclass(frozen=True)
class Member:
    """One file of a skill. Its path is within the skill's folder."""

    path: str
    size: int
    executable: bool
    read: Callable[[], bytes] = field(repr=False)


@dataclass(frozen=True)
class Skill:
    name: str  # its folder's
    source: Source
    members: Sequence[Member]
    description: str = ""
    instructions: str = ""
    faults: Sequence[str] = ()
    state: Literal["ready", "broken", "overridden"] = "ready"


def read(name: str, source: Source, members: Sequence[Member]) -> Skill:
    """Read a skill. A fault that leaves the meaning clear is only noted, as skills for other agents often have one."""
    skill = Skill(name, source, members)
    try:
        main = next((member for member in members if member.path == MAIN), None)
        if main is None:
            raise BrokenError(f"there is no {MAIN}, spelled so, in the folder {name}")
        if not re.fullmatch(rf"\w[\w.-]{{0,{_MAX_NAME_CHARS - 1}}}", name):
            raise BrokenError(f"the folder's name must be at most {_MAX_NAME_CHARS} letters, digits and hyphens")
        if main.size > MAX_MAIN_BYTES:
            raise BrokenError(f"{MAIN} is over the limit of {MAX_MAIN_BYTES // 1024} KiB; move detail to other files")
        if sum(member.size for member in members) > MAX_BYTES:
            raise BrokenError(f"its files are over the limit of {MAX_BYTES // 2**20} MiB")
        stated, description, instructions = _parse(main.read())
    except BrokenError as error:
        return replace(skill, faults=[str(error)], state="broken")
    faults = []
    if stated != name:
        faults.append(f"`name` should be {name}, like its folder, and is {headline(stated, 70) or 'missing'}")
    if name != name.lower() or not all(word.isalnum() for word in name.split("-")):
        faults.append("the name should be lowercase letters and digits, with single hyphens between words")
    if len(description) > _MAX_DESCRIPTION_CHARS:
        faults.append(f"`description` is cut to the limit of {_MAX_DESCRIPTION_CHARS} characters")
    description = headline(description, _MAX_DESCRIPTION_CHARS)
    return replace(skill, description=description, instructions=instructions, faults=faults)


def in_folder(folder: Path, source: Source) -> Skill:
    members = []
    for path in sorted(folder.rglob("*")):
        within, status = path.relative_to(folder), path.lstat()
        if stat.S_ISREG(status.st_mode) and _LITTER.isdisjoint(within.parts):
            executable = bool(status.st_mode & stat.S_IXUSR)
            members.append(Member(within.as_posix(), status.st_size, executable, path.read_bytes))
    return read(folder.name, source, members)


@cache
def shipped() -> list[Skill]:
    top = Path(str(files("nightdesk.worker")), "skills")
    return [in_folder(main.parent, "shipped") for main in sorted(top.glob(f"*/{MAIN}"))]


@lru_cache(maxsize=512)
def _parse(content: bytes) -> tuple[str, str, str]:
    """Return a skill's name, description and instructions."""
    if fault := written_files.encoding_fault(MAIN, content):
        raise BrokenError(fault)
    text = re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
    if not (parts := _FRONT.match(text)):
        raise BrokenError(f"{MAIN} must start with its `name` and `description`, between two lines of ---")
    if len(parts[1]) > _MAX_FRONT_CHARS:
        raise BrokenError(f"the front matter of {MAIN} is over the limit of {_MAX_FRONT_CHARS} characters")
    name, description = (front_matter.value(parts[1], key) for key in ("name", "description"))
    if not description.strip():
        raise BrokenError(f"{MAIN} needs a `description`: a text that says what it does and when to use it")
    return clean(name), clean(description), clean(parts[2].strip())
