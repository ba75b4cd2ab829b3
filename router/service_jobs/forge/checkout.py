"""`checkout`: the service brings its mirror up to date, and git in the sandbox fetches from that.

The first step chooses the folder. A new one may then get the project's prepared environment, and the last step fetches.
"""

import base64
import os
import re
from dataclasses import dataclass
from importlib.resources import files

from nightdesk.daemon.protocol import frames, project_files
from nightdesk.router.channels.forge.mirrors import COMMITS, Mirror, Mirrors
from nightdesk.router.machines import offers
from nightdesk.router.service_jobs.base import ServiceJob, folder, script, take_steps
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner, Pull
from nightdesk.shared.domain.work import pulls
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.turns import owners

_SECONDS = 6 * 3600
_NAME = re.compile(r"(?!.*(\.\.|@\{))[^\x00-\x20\x7f~^:?*\[\\]+")
_PLACE = re.compile(r"(?s)(.*)^(empty|used) (~|\./[^\n]*)\n", re.MULTILINE)


@dataclass(frozen=True)
class Start:
    """Where work starts from."""

    name: str  # under origin/ in the sandbox
    base: str  # the branch that a pull request would be for
    ref: str = ""  # in the mirror, if it is no branch
    own_head: str | None = None  # of the session's own branch, once that is pushed


async def run(mirrors: Mirrors, service_job: ServiceJob) -> str | None:
    asked, steps = operations.Checkout.of(service_job.job), service_job.steps
    if len(steps) > 1:
        return _report(steps)
    service_job.check_steps()
    pull = await service_job.turn.write(_pull)
    url = offers.address(mirrors.settings, asked.source, f"{asked.repository}.git")
    names = {"repository": asked.repository, "url": url}
    async with mirrors.use(asked.source, asked.repository, afresh=not steps) as mirror:
        await mirror.update()  # in the second turn too, which may be another router's
        start = await _start(mirror, asked, pull)
        if not steps:  # only now, so that a wrong ref claims no folder
            await service_job.turn.write(take_steps, _script("choose_place", **names))
            return None
        if not (chosen := _PLACE.match(steps[0].output)):
            raise ServiceJobError(f"No folder could be chosen: {steps[0].output}")
        names |= {"place": chosen[3], "default": mirror.remote.default_branch}
        prepare = await _prepare(mirror, names) if chosen[2] == "empty" else []
    await service_job.turn.write(_hand_over, start, names, prepare)
    return None


def _report(steps: list[Job]) -> str:
    """Return all that the steps said, or raise it if the last one failed."""
    first, *prepared, last = steps
    chosen = _PLACE.match(first.output)
    ending = "" if last.state == "exited" else f"The checkout ended as {last.state}. Call it again."
    said = chosen[1] if chosen else "", *(step.output for step in prepared), last.output, ending
    report = "\n".join(filter(None, map(str.rstrip, said))).replace("\r\n", "\n").replace("\ufeff", "")
    if not last.succeeded:
        raise ServiceJobError(report)
    return report


def _script(function: str, **variables: str) -> operations.Command:
    library = files(__package__).joinpath("checkout.sh").read_text()
    return script(f"{library}\n{function}\n", **variables).changed(timeout_seconds=_SECONDS)


async def _start(mirror: Mirror, asked: operations.Checkout, pull: Pull | None) -> Start:
    default = mirror.remote.default_branch
    own_head = await mirror.commit_of(f"refs/heads/{pull.branch}") if pull and pull.head else None
    if not await mirror.commit_of(f"refs/heads/{default}"):
        raise ServiceJobError(f"{asked.repository} has no commits yet.")
    earlier = pull.base if pull and await mirror.commit_of(f"refs/heads/{pull.base}") else None
    name = asked.ref or earlier or default
    if number := re.fullmatch("[#!]([0-9]{1,12})", name):
        await mirror.add(ref := CHANNELS[asked.source].pull_ref.format(number[1]))
        if not await mirror.commit_of(ref):
            raise ServiceJobError(f"{asked.repository} has no pull request {name}.")
        return Start(f"pull/{number[1]}", default, ref, own_head)
    if not _NAME.fullmatch(name):
        raise ServiceJobError("That is not the name of a branch, a tag or a commit.")
    for branch in (name, name.removeprefix("origin/")):
        if await mirror.commit_of(f"refs/heads/{branch}"):
            return Start(branch, branch, "", own_head)
    commit = await mirror.commit_of(f"refs/tags/{name}")
    if not commit and re.fullmatch("[0-9a-f]{7,40}", name):
        commit = await mirror.commit_of(name) or (name if len(name) == 40 else None)
    if commit:
        await mirror.add(COMMITS + commit)
    if not (commit and await mirror.commit_of(COMMITS + commit)):
        raise ServiceJobError(f"{asked.repository} has no branch, tag or commit {name}. Its default is {default}.")
    return Start(f"commits/{commit}", default, COMMITS + commit, own_head)


async def _prepare(mirror: Mirror, names: dict[str, str]) -> list[operations.Operation]:
    """Return the step that sets the project up, if it has settings. Only the default branch's count."""
    commit = await mirror.commit_of(f"refs/heads/{names['default']}") or ""
    listed = os.fsdecode(await mirror.run("ls-tree", "-r", "-z", commit))
    blobs = {path: blob for blob, path in re.findall(r"[0-7]{6} blob (\w+)\t([^\0]+)\0", listed)}
    paths = project_files.settings_paths(blobs)
    settings = {path: await mirror.start_of(blobs[path], project_files.MAX_BYTES + 1) for path in paths}
    if not settings:
        return []
    submodules = re.findall(r"(?:^|\0)160000 commit (\w+)", listed)  # their own lock files are not in this mirror
    prepare = frames.Prepare(
        project=names["repository"],
        folder=folder(names["repository"]) if names["place"] == "~" else "",
        files={path: base64.b64encode(content).decode() for path, content in settings.items()},
        version=project_files.version(blobs, b"".join(settings.values()).decode(errors="replace"), submodules),
        clone=_script("clone_default", commit=commit, **names).command,
    )
    return [operations.load(frames.to_json(prepare))]


def _pull(tx: Tx, owner: Owner) -> Pull | None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    return pulls.in_repository(tx, job.session, operations.Checkout.of(job).repository)


def _hand_over(tx: Tx, owner: Owner, start: Start, names: dict[str, str], prepare: list[operations.Operation]) -> None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    session, asked = job.session, operations.Checkout.of(job)
    if (pull := _pull(tx, owner)) is None:
        branch = f"nightdesk/{session.ref}-{job.nonce[:6]}"
        pull = Pull(space=session.space, session=session, repository=asked.repository, branch=branch, base=start.base)
        pull.source = asked.source
        tx.insert(pull)
    elif asked.ref and pull.state == "new":
        pull.base = start.base
    if start.own_head and start.own_head != pull.head:
        pull.earlier_heads, pull.head = [*pull.earlier_heads, pull.head], start.own_head
    stays = start.own_head and not (start.ref and start.name.startswith("pull/"))
    step = _script(
        "check_out",
        **names,
        branch=pull.branch,
        start=pull.branch if stays else start.name,
        base=start.base,
        target=pull.base,
        refspec=start.ref and f"+{start.ref}:refs/remotes/origin/{start.name}",
        moves="yes" if asked.ref and not stays else "",
        most_bytes=str(frames.MAX_INSTRUCTIONS_BYTES),
    )
    take_steps(tx, owner, *prepare, step if names["place"] == "~" else step.changed(checks_out=names["place"]))
