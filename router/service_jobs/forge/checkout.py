"""`checkout`: the service fetches a repository, and hands it to the sandbox as a file."""

import asyncio
import base64
import re
from dataclasses import dataclass

from nightdesk.daemon.protocol import frames
from nightdesk.daemon.protocol.frames import MAX_INSTRUCTIONS_BYTES
from nightdesk.router.channels.base import Remote
from nightdesk.router.channels.forge import scratch
from nightdesk.router.service_jobs.base import SPOOL, ServiceJob, folder, script, take_steps
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner, Pull
from nightdesk.shared.domain.work import files, pulls
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.turns import owners

MAX_BYTES = 100 * 2**20
_SETTINGS, _SETTINGS_BYTES = ".nightdesk.toml", 2**17  # more than a machine takes, so that it says what is wrong
_SHOWN_OF_SUCCESS, _SHOWN_OF_FAILURE = 500, 3000  # characters of a setup's output
_DEPTHS = (50, 1)
_PART_BYTES = 15 * 2**20
_BRANCH = re.compile(r"[^\x00-\x20\x7f~^:?*\[\\]+")

_UNPACK = f"""\
spool={SPOOL}/$job; trap 'rm -rf "$spool"' EXIT
mkdir -p "$spool/git" "$HOME/$folder" && cd "$HOME/$folder"
cat "$spool"/part-* | tar -xof - -C "$spool/git"
if [ ! -d .git ]; then
    git init -q . 2>/dev/null; git config user.name Nightdesk; git config user.email nightdesk@localhost
fi
git fetch -q --update-shallow "$spool/git" '+refs/heads/*:refs/remotes/origin/*'
if git rev-parse -q --verify HEAD >/dev/null; then
    echo "Fetched into ~/$folder. Your own work is untouched; merge or rebase if you need what is new."
else
    git checkout -q --no-track -b "$branch" "refs/remotes/origin/$start"
    echo "Checked out into ~/$folder, with its latest history. Commands don't start there, so cd first."
fi
git for-each-ref --format='%(refname:short) %(objectname:short) %(subject)' refs/remotes/origin
# The base's, since a pull request's own may be an outsider's.
set -- $(echo "refs/remotes/origin/$base:AGENTS.md" | git cat-file --batch-check --follow-symlinks)
if [ "$2" = blob ]; then
    echo; echo "Its conventions, from AGENTS.md on $base:"
    git cat-file blob "$1" | head -c {MAX_INSTRUCTIONS_BYTES}
    [ "$3" -le {MAX_INSTRUCTIONS_BYTES} ] || printf '\\n[AGENTS.md goes on. Read the rest there.]'
fi
"""


@dataclass(frozen=True)
class Fetched:
    archive: bytes
    start: str  # the branch, under origin/, that work starts from
    base: str  # the branch that a pull request would be for
    own_head: str | None
    default: str
    settings: bytes | None  # the default branch's, since any other may be a job's or an outsider's


async def run(service_job: ServiceJob) -> str | None:
    if service_job.steps:
        return await _go_on(service_job)
    operation = operations.Checkout.of(service_job.job)
    remote = await service_job.forge(operation.source).remote(operation.repository)
    pull = await service_job.turn.write(_pull)
    own = pull.branch if pull and pull.head else None
    await service_job.turn.write(_hand_over, await _fetch(remote, operation.source, operation.ref, own))
    return None


async def _go_on(service_job: ServiceJob) -> str | None:
    *_, before, last = service_job.steps
    if last.operation.type == "setup":
        return _text(before) + _report(last, vars(last.operation)["branch"])
    service_job.check_steps()
    if setup := operations.Command.of(last).then:
        await service_job.turn.write(take_steps, operations.load(setup))
        return None
    return _text(last)


def _text(unpacking: Job) -> str:
    return unpacking.output.replace("\r\n", "\n").replace("\ufeff", "")


def _report(setup: Job, branch: str) -> str:
    """Return what the Worker is told of the project's setup command, or nothing if there was none to run."""
    opening = f"\n[The setup command in {_SETTINGS} on {branch} "
    if setup.state == "exited" and setup.exit_code is None:
        why = "was not run, as these files may be someone else's. If you trust them, run it in their folder:]"
        return setup.output and f"{opening}{why}\n{setup.output}"
    failure = f"failed with exit code {setup.exit_code}" if setup.state == "exited" else f"ended as {setup.state}"
    output = setup.output.rstrip()[-(_SHOWN_OF_SUCCESS if setup.succeeded else _SHOWN_OF_FAILURE) :]
    opening += f"{'succeeded' if setup.succeeded else failure}, and will not run again."
    return f"{opening} Its output ended:]\n{output}\n[End of setup.]" if output else f"{opening}]"


async def _settings(repository: scratch.Scratch, branch: str) -> bytes | None:
    entry = (await repository.run("ls-tree", f"refs/heads/{branch}", "--", _SETTINGS)).decode().split()
    if entry[1:2] != ["blob"]:
        return None
    return (await repository.run("cat-file", "blob", entry[2]))[:_SETTINGS_BYTES]


async def _fetch(remote: Remote, source: str, ref: str | None, own: str | None) -> Fetched:
    start = base = ref or remote.default_branch
    wanted = {name: f"refs/heads/{name}" for name in (remote.default_branch, own) if name}
    if number := re.fullmatch("[#!]([0-9]+)", start):
        start, base = f"pull/{number[1]}", remote.default_branch
        wanted[start] = CHANNELS[source].pull_ref.format(number[1])
    elif _BRANCH.fullmatch(start):
        wanted[start] = f"refs/heads/{start}"
    else:
        raise ServiceJobError("That is not the name of a branch.")
    for depth in _DEPTHS:
        async with scratch.scratch(remote) as repository:
            await repository.fetch([f"{there}:refs/heads/{here}" for here, there in wanted.items()], depth)
            archive = await asyncio.to_thread(repository.packed)
            if archive.stat().st_size <= MAX_BYTES:
                own_head = own and await repository.commit_of(f"refs/heads/{own}")
                content, default = await asyncio.to_thread(archive.read_bytes), remote.default_branch
                return Fetched(content, start, base, own_head, default, await _settings(repository, default))
    raise ServiceJobError(f"Even without its history, this repository is over the limit of {MAX_BYTES // 2**20} MiB.")


def _pull(tx: Tx, owner: Owner) -> Pull | None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    return pulls.in_repository(tx, job.session, operations.Checkout.of(job).repository)


def _hand_over(tx: Tx, owner: Owner, fetched: Fetched) -> None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    session, asked = job.session, operations.Checkout.of(job)
    repository = asked.repository
    if (pull := _pull(tx, owner)) is None:
        branch = f"nightdesk/{session.ref}-{job.nonce[:6]}"
        pull = Pull(space=session.space, session=session, repository=repository, branch=branch, base=fetched.base)
        pull.source = asked.source
        tx.insert(pull)
    elif asked.ref and pull.state == "new":
        pull.base = fetched.base
    if fetched.own_head and fetched.own_head != pull.head:
        pull.earlier_heads, pull.head = [*pull.earlier_heads, pull.head], fetched.own_head
    steps: list[operations.Operation] = []
    for index, at in enumerate(range(0, len(fetched.archive), _PART_BYTES)):
        part = files.store(tx, session.space, "part", fetched.archive[at : at + _PART_BYTES], session.id)
        steps.append(operations.Put(path=f"{SPOOL}/{job.ref}/part-{index:03}", file=part.id))
        if fetched.settings:  # a job could change the copy above
            steps.append(operations.Part(checkout=job.ref, number=index, file=part.id))
    start = pull.branch if fetched.own_head else fetched.start
    names = {"folder": folder(repository), "branch": pull.branch, "start": start, "base": fetched.base}
    unpack = script(_UNPACK, job=job.ref, **names)
    if fetched.settings:
        # A later checkout leaves an earlier one's files in place, so every ref that the session has named counts.
        earlier = (each.operation for each in tx.rows(Job, session_id=session.id, by_service=True))
        refs = {each.ref for each in earlier if isinstance(each, operations.Checkout) and each.repository == repository}
        trusted = folder(repository) if refs <= {None, "", fetched.default, pull.branch} else ""
        settings = base64.b64encode(fetched.settings).decode()
        unpack.then = frames.to_json(frames.Setup(frames.Id(job.ref), repository, fetched.default, trusted, settings))
    take_steps(tx, owner, *steps, unpack)
