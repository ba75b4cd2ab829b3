"""Reads thinkers' folders from the store's copy of the data folder."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from sqlalchemy import func, select

from nightdesk.shared.base import written_files
from nightdesk.shared.base.errors import describe_invalid
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import AgentFile, File
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import agent_files

NAME = "[a-z0-9][a-z0-9-]{0,63}"
MOST_BYTES = 10 * 2**20  # of a thinker's files with `_lib`, and again of the skills that come with them
SELF_WATCHDOG_SECONDS = 300
_OWN_TYPES = {"message", "observation", "thought", "action", "merge", "idle"}


def trajectory(name: str) -> str:
    if re.fullmatch("s[0-9]+", name):
        raise ValueError("a session's trajectory is not open to thinkers")
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a trajectory's id is up to 64 letters, digits, hyphens and underscores")
    return name


class Subscription(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    types: list[str] | None = None
    traj_id: str = stream.ROOT
    trigger_self: bool = False
    watchdog_secs: float | None = Field(None, ge=0, le=10**9)

    @field_validator("types")
    @classmethod
    def _can_match(cls, types: list[str] | None) -> list[str] | None:
        """Check the types. Those that Nightdesk writes match in any case; one that a thinker made up does not."""
        for name in types or ():
            if cause := written_files.odd_value(name) or (not re.fullmatch(r"\S{1,64}", name) and "a type is one word"):
                raise ValueError(cause)
        return types and [*types, *sorted({name.lower() for name in types} & _OWN_TYPES - set(types))]

    @field_validator("traj_id", mode="before")
    @classmethod
    def _is_an_id(cls, name: object) -> object:
        return trajectory(name) if name and isinstance(name, str) else name or stream.ROOT

    @property
    def quiet_seconds(self) -> float:
        """The seconds of quiet after which the thinker gets an idle step, or 0 for never."""
        if self.watchdog_secs is None:
            return SELF_WATCHDOG_SECONDS if self.trigger_self else 0
        return self.watchdog_secs and max(self.watchdog_secs, 1)


@dataclass
class Folder:
    name: str
    files: list[AgentFile]  # all that its sandbox gets
    subscriptions: list[Subscription] = field(default_factory=list)
    problem: str | None = None

    def has(self, name: str) -> bool:
        return any(file.path == f"thinkers/{self.name}/{name}" for file in self.files)

    @property
    def version(self) -> str:
        return hashlib.sha256(repr([(f.path, f.digest, f.executable) for f in self.files]).encode()).hexdigest()


def load(tx: Tx) -> dict[str, Folder]:
    grouped: dict[str, list[AgentFile]] = defaultdict(list)
    for file in agent_files.files(tx, "thinkers/"):
        if len(parts := file.path.split("/")) > 2 and not parts[1].startswith("."):
            grouped[parts[1]].append(file)
    common = grouped.pop("_lib", [])
    if not grouped:
        return {}
    skills = agent_files.files(tx, "skills/")
    skills = skills if _size(tx, skills) <= MOST_BYTES else []
    folders = {name: Folder(name, [*own, *common, *skills]) for name, own in grouped.items()}
    for name, folder in folders.items():
        folder.problem = _read(tx, folder, _size(tx, [*grouped[name], *common]))
    return folders


def _read(tx: Tx, folder: Folder, size: int) -> str | None:
    """Fill in the folder's subscriptions, or return why the thinker can't run."""
    if not re.fullmatch(NAME, folder.name):
        return "its name must be up to 64 lower-case letters, digits and hyphens"
    if missing := [name for name in ("step", "subscriptions.jsonl") if not folder.has(name)]:
        return f"its folder has no {' and no '.join(missing)}"
    if size > MOST_BYTES:
        return f"its files are over the limit of {MOST_BYTES // 2**20} MiB"
    content = agent_files.content(tx, f"thinkers/{folder.name}/subscriptions.jsonl") or b""
    if fault := written_files.encoding_fault("subscriptions.jsonl", content):
        return fault
    for number, line in enumerate(content.decode("utf-8-sig").splitlines(), 1):
        try:
            folder.subscriptions += [Subscription.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            cause = describe_invalid(error.errors(), "no such key")
            if error.errors()[0]["type"] == "json_invalid":
                cause = written_files.mistyped(line) or f"each line must be one whole JSON object ({cause})"
            return f"subscriptions.jsonl, line {number}: {cause}"
    return None


def _size(tx: Tx, files: list[AgentFile]) -> int:
    return int(tx.scalar(select(func.sum(File.size)).where(File.id.in_(file.file_id for file in files))) or 0)
