"""The skills that a space may use: the team's, and those that are shipped."""

from collections import defaultdict
from dataclasses import replace

from sqlalchemy import select

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import Event, headline, new_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import AgentFile, File
from nightdesk.shared.domain.team import agent_files, skill_format
from nightdesk.shared.domain.team.skill_format import MAIN, MAX_MAIN_BYTES, Member, Skill

FOLDER = "skills/"
MAX_LIST_CHARS = 6000
_DESCRIPTION_CHARS = (1024, 400, 200, 100, 50)


def every(tx: Tx, space: str) -> list[Skill]:
    """Return the space's skills, broken ones too. A team's skill replaces a shipped one only if it works."""
    own = [] if spaces.is_public(space) else _of_team(tx)
    taken = {skill.name for skill in own if skill.state == "ready"}
    shipped = [replace(skill, state="overridden") if skill.name in taken else skill for skill in skill_format.shipped()]
    return sorted([*own, *shipped], key=lambda skill: skill.name)


def events(tx: Tx, space: str) -> list[Event]:
    """Return the event that lists skills for a new session. Descriptions are shortened before any name is left out."""
    ready = [skill for skill in every(tx, space) if skill.state == "ready"]
    for limit in _DESCRIPTION_CHARS:
        text = "\n".join(f"{skill.name}: {headline(skill.description, limit)}" for skill in ready)
        if len(text) <= MAX_LIST_CHARS:
            break
    else:
        text = names(ready)
    return [new_event("skills", text=text)] if ready else []


def names(ready: list[Skill]) -> str:
    text = ", ".join(skill.name for skill in ready)
    if len(text) <= MAX_LIST_CHARS:
        return text
    shown = text[: MAX_LIST_CHARS - 60].split(", ")[:-1]
    return f"{', '.join(shown)} and {len(ready) - len(shown)} more (`recall` opens `skills`)"


def _of_team(tx: Tx) -> list[Skill]:
    if not agent_files.files(tx, FOLDER):
        return []
    stored = select(AgentFile, File).join(File).where(AgentFile.path.startswith(FOLDER))
    mains = stored.where(AgentFile.path.endswith(f"/{MAIN}"), File.size <= MAX_MAIN_BYTES)
    loaded = dict(tx.execute(mains.with_only_columns(File.id, File.content)).all())
    folders: dict[str, list[Member]] = defaultdict(list)

    def member(path: str, file: File, executable: bool) -> Member:
        return Member(path, file.size, executable, lambda: loaded.get(file.id) or file.content)

    for entry, file in tx.execute(stored.order_by(AgentFile.path)):
        name, _, path = entry.path.removeprefix(FOLDER).partition("/")
        if (path and not name.startswith(".")) or name == MAIN:  # a README beside the folders is no fault
            folders[name].append(member(path, file, entry.executable))
    stray = f"each skill needs a folder of its own: move this to skills/NAME/{MAIN}"
    return [
        Skill(name, "team", [], faults=[stray], state="broken")
        if name == MAIN
        else skill_format.read(name, "team", members)
        for name, members in folders.items()
    ]
