"""`propose`: a copy goes to the sandbox, comes back as a branch, is replayed, and is merged once approved.

Each service job is safe to repeat. Git's work runs on a thread, so cancelling a turn can't cut a merge in half.
"""

import asyncio
from pathlib import Path

from nightdesk.router.access import masking
from nightdesk.router.agent_files import agent_folder
from nightdesk.router.agent_files.proposals import copies, repository
from nightdesk.router.decide.replay import run as replay
from nightdesk.router.decide.replay.report import Trial
from nightdesk.router.service_jobs.base import SPOOL, Runners, ServiceJob, script, take_steps
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError, UserError
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.base.text import headline, steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Branch, Fetch, Merge, Put
from nightdesk.shared.db.schema import Approval, Owner, Session
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team import agent_files, replay_text
from nightdesk.shared.domain.work import approvals, inbox, jobs, messages
from nightdesk.shared.domain.work.files import store as store_file
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners

MAX_DIFF_CHARS = 12_000
_SHOWN = 10
_PASSES = 20
_OUT, _BACK = f"{SPOOL}/mind-out.tar", f"{SPOOL}/mind-back.tar"
_UNPACK = f"""\
rm -rf ~/mind && mkdir ~/mind && cd ~/mind && mkdir {" ".join(agent_folder.FOLDERS)}
tar -xof {_OUT} && rm {_OUT}
find . -type f ! -name {copies.BASE} | cut -c3- | sort | head -n 100
"""
_NO_COPY = "There is no copy. Call propose with no title first."
_PACK = f"""\
[ -f ~/mind/{copies.BASE} ] || {{ echo "{_NO_COPY}"; exit 1; }}
cd ~/mind && mkdir -p {SPOOL} && tar -cf {_BACK} .
"""
_GUIDE = """\
~/mind is a fresh copy. Edit it, then call propose with a title.
- rules/NAME.toml: [[rules]] tables, each with a name, action = "drop" or "keep", and conditions that must all hold: \
source, kind, space, thread, sender (globs), text (a regular expression), addressed (true or false).
- prompts/persona.md, router.md, worker.md: added to the system texts.
- skills/NAME/SKILL.md and thinkers/NAME/.
Files now:
"""
_ELSEWHERE = "Only the team's space was replayed. `nightdesk replay` with this request's id covers your others."


class Proposals:
    def __init__(self, data: Path, settings: Settings) -> None:
        self._data, self._settings = data, settings
        self.kinds: Runners = {"mind_copy": self._copy, "mind_branch": self._branch, "mind_merge": self._merge}

    async def _copy(self, service_job: ServiceJob) -> str | None:
        service_job.check_steps()
        if service_job.steps:
            return _GUIDE + (service_job.steps[-1].output.strip() or "none")
        if await self._is_here(service_job):
            await service_job.turn.write(_send, await asyncio.to_thread(self._pack))
        return None

    def _pack(self) -> bytes:
        with repository.opened(self._data) as history:
            return copies.pack(*history.record())

    async def _branch(self, service_job: ServiceJob) -> None:
        service_job.check_steps()
        turn, job = service_job.turn, service_job.job
        if len(service_job.steps) < 2:
            fetch = Fetch(paths=[_BACK], temporary=True)
            await turn.write(take_steps, fetch if service_job.steps else script(_PACK))
            return
        if not await self._is_here(service_job):
            return
        packed, secrets = await service_job.file_and_secrets(service_job.steps[1].files[0])
        branch, title = f"proposals/{Session.ref_of(job.session_id)}-{job.ref}", headline(Branch.of(job).title, 200)
        try:
            commit, diff, texts = await asyncio.to_thread(self._commit, packed, branch, title, secrets)
            files = {path: text for path, text in texts.items() if replay.bears_on_router(path)}
            findings = await self._replay(service_job, files) if files else ""
        except UserError as error:
            raise ServiceJobError(f"{error}.") from None
        await turn.write(_ask, title, findings, diff, {"commit": commit, "branch": branch, "files": files})

    def _commit(
        self, packed: bytes, branch: str, title: str, secrets: list[tuple[str, str]]
    ) -> tuple[str, str, dict[str, str | None]]:
        base, files = copies.unpack(packed)
        with repository.opened(self._data) as history:
            if not history.contains(base):
                raise ServiceJobError(_NO_COPY)
            texts = copies.texts(changes := history.changes(base, files))
            replay.check(texts)
            if leaked := masking.found_in(" ".join([title, *texts, *filter(None, texts.values())]).encode(), secrets):
                raise ServiceJobError(f"This holds the secret {leaked}. Take it out.")
            commit, diff = history.branch(branch, base, changes, title)
        if len(diff) > MAX_DIFF_CHARS:
            raise ServiceJobError(
                f"The diff has {len(diff):,} characters, and the limit is {MAX_DIFF_CHARS:,}. Split it."
            )
        return commit, diff, texts

    async def _replay(self, service_job: ServiceJob, files: dict[str, str | None]) -> str:
        """Return what a replay of the team's space finds. The whole team reads it, so other spaces are left out."""
        store = service_job.turn.store.seen_by(Audience.of_prompts(spaces.TEAM))
        run = replay.Replay(store, self._settings, Trial.model_validate({"files": files}), service_job.job.session_id)
        async for _ in run.run():
            pass
        run.report.differences = [each for each in run.report.differences if not each.already]
        return "\n".join([*replay_text.lines(run.report.model_dump(), _SHOWN), _ELSEWHERE])

    async def _merge(self, service_job: ServiceJob) -> None:
        approval = await service_job.turn.write(
            lambda tx, owner: tx.get_one(Approval, Merge.of(service_job.job).approval)
        )
        try:
            if not await self._is_here(service_job):
                return
            await asyncio.to_thread(self._apply, approval)
        except ServiceJobError as error:
            await service_job.turn.write(_tell, f"{approval.ref} was not merged. {error}", 1)
        else:
            await service_job.turn.write(_tell, f"Merged {approval.ref} ({approval.proposal['commit'][:10]}).", 0)

    def _apply(self, approval: Approval) -> None:
        with repository.opened(self._data) as history:
            history.merge(approval.proposal["commit"], f"Merge {approval.proposal['branch']}, as {approval.ref}")

    async def _is_here(self, service_job: ServiceJob) -> bool:
        """Return whether this router has the folders. If not, pass the job on: new ones would replace the real."""
        if any((self._data / name).is_dir() for name in (*agent_folder.FOLDERS, repository.NAME)):
            return True
        return await service_job.turn.write(_pass_on, service_job.job.operation.type == "mind_copy")


def _pass_on(tx: Tx, owner: Owner, may_begin: bool) -> bool:
    if may_begin and not agent_files.files(tx):
        return True
    owner.failures += 1
    if owner.failures > _PASSES:
        raise ServiceJobError("No router that has the mind's folders took this up.")
    owners.back_off(tx, owner, 1)
    return False


def _send(tx: Tx, owner: Owner, packed: bytes) -> None:
    file = store_file(tx, owner.space, "mind.tar", packed)
    take_steps(tx, owner, Put(path=_OUT, file=file.id), script(_UNPACK))


def _ask(tx: Tx, owner: Owner, title: str, findings: str, diff: str, proposal: dict[str, object]) -> None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    text = "\n\n".join(filter(None, [findings, f"Title: {title}", diff.rstrip("\n")]))
    approval = approvals.ask_to_merge(tx, job.session, text, proposal)
    result = f"The team has been asked, as {approval.ref}. You may finish: it stays open, and its merge is announced."
    jobs.end_service_job(tx, job, "exited", f"{result}\n{findings}".strip(), 0)


def _tell(tx: Tx, owner: Owner, text: str, exit_code: int) -> None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    messages.say(tx, tx.get_one(Approval, Merge.of(job).approval).thread, text, session=job.session)
    if exit_code and job.session.live:
        inbox.put(tx, job.session, "note", steer_event(steps.SERVICE, text))
    jobs.end_service_job(tx, job, "exited", text, exit_code)
