"""`skill`: gives a Worker a skill's instructions, and puts its files into the sandbox."""

import secrets
import shlex

from pydantic import Field

from nightdesk.daemon.protocol import frames
from nightdesk.shared.base.text import headline
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Session
from nightdesk.shared.domain.team import skills
from nightdesk.shared.domain.team.skill_format import MAIN
from nightdesk.shared.domain.team.skill_format import Skill as Stored
from nightdesk.shared.domain.work import files, jobs
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.main import Settings
from nightdesk.worker.tools.base import WorkerTool, check_machine, start_job

_LISTED_CHARS = 2000
_MODIFIED = 1_000_000_000  # the files' date. tar warns of the year 1970, and zip refuses it
_UNPACK = """\
set -e
trap 'rm -f "$archive"' EXIT
rm -rf "$HOME/skills/$name"; mkdir -p "$HOME/skills/$name"
tar -xof "$archive" -C "$HOME/skills/$name"
echo "The skill's files, with these instructions as SKILL.md, are in ~/skills/$name. Its paths start there."
"""


class Skill(WorkerTool):
    """Load one of the `skills`: its instructions and files. Do so before work that it describes."""

    name: str = Field(max_length=200)

    def carry_out(self, tx: Tx, session: Session, settings: Settings) -> str | Job:
        skill = self._find(tx, session)
        if len(skill.members) == 1:
            return skill.instructions or skill.description
        check_machine(session)
        members = {member.path: (member.read(), member.executable) for member in skill.members}
        file = files.store(tx, session.space, "skill.tar", files.archive(members, _MODIFIED), session.id)
        path = f".nightdesk/skill-{secrets.token_hex(4)}.tar"
        jobs.create(tx, session, operations.Put(path=f"~/{path}", file=file.id, temporary=True))
        command = f'name={shlex.quote(skill.name)} archive="$HOME/{path}"\n{_UNPACK}'
        return start_job(tx, session, frames.Command(command, 600))

    def conclude(self, tx: Tx, session: Session, job: Job) -> str:
        skill, said = self._find(tx, session), job.output.strip()
        if not job.succeeded:
            return f"{skill.instructions}\n\n[The skill's files could not be put in your sandbox: {said or job.state}]"
        paths = ", ".join(member.path for member in skill.members if member.path != MAIN)
        return f"{skill.instructions}\n\n{said}\nFiles: {headline(paths, _LISTED_CHARS)}"

    def _find(self, tx: Tx, session: Session) -> Stored:
        every = skills.every(tx, session.space)
        ready = [skill for skill in every if skill.state == "ready"]
        if not (skill := next((skill for skill in (*ready, *every) if skill.name == self.name), None)):
            raise ToolError(f"there is no such skill. These are here: {skills.names(ready) or 'none'}.")
        if skill.state == "broken":
            raise ToolError(f"that skill is broken: {skill.faults[0]}.")
        return skill
