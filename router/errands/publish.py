"""`open_pull_request`: the sandbox bundles its commits, and the service pushes them to the session's own branch."""

from sqlalchemy import select

from nightdesk.router import masking
from nightdesk.router.channels import forge_closing, forge_text
from nightdesk.router.channels.base import ChannelError, Opened
from nightdesk.router.errands import filtered, git, task
from nightdesk.router.errands.errand import SPOOL, Errand, ErrandError, folder, job_of, script, take_steps
from nightdesk.shared.store import approvals, inbox, jobs, pulls, sessions
from nightdesk.shared.store.database import Tx
from nightdesk.shared.store.schema import File, Owner, Pull, Thread
from nightdesk.shared.text import clip

_BUNDLE = f"{SPOOL}/commits.bundle"
_PACK = f"""\
cd "$HOME/$folder" 2>/dev/null || {{ echo "~/$folder is gone. Call checkout again."; exit 1; }}
git diff --quiet HEAD || {{ echo "Commit or discard these changes first:"; git status --short; exit 1; }}
[ -n "$(git rev-list -1 HEAD --not --remotes=origin)" ] || {{ echo "There are no new commits."; exit 1; }}
if git rev-parse -q --verify "refs/remotes/origin/$branch" >/dev/null; then
    lost=$(git log --format='%h %an %ae' "HEAD..refs/remotes/origin/$branch" | grep -v ' nightdesk@localhost$' || true)
    [ -z "$lost" ] || {{ echo "Merge origin/$branch first. It has other people's commits:"; echo "$lost"; exit 1; }}
fi
mkdir -p {SPOOL} && git bundle create -q {_BUNDLE} HEAD --not --remotes=origin
git ls-files --others --exclude-standard --directory | head -n 10 | sed 's/^/Untracked, so left out: /'
"""


async def propose(errand: Errand) -> str | None:
    errand.check_steps()
    pull = await errand.turn.write(lambda tx, owner: tx.get_one(Pull, errand.job.operation["pull"]))
    if not errand.steps:
        await errand.turn.write(take_steps, script(_PACK, folder=folder(pull.repository), branch=pull.branch))
    elif len(errand.steps) == 1:
        await errand.turn.write(take_steps, {"type": "fetch", "paths": [_BUNDLE]})
    else:
        pull = await errand.turn.write(_record_intent, errand.steps[1].files[0])
        return f"{await _send(errand, pull, closing=False)}\n{errand.steps[0].output}".strip()
    return None


async def publish(errand: Errand) -> None:
    """Sends what was held until the session was done, or until a member approved."""
    closing = "report" in errand.job.operation
    waiting = await errand.turn.write(_waiting, closing)
    results = [await _send(errand, pull, closing=closing) for pull in waiting]
    await errand.turn.write(_published, "\n".join(results))


async def _send(errand: Errand, pull: Pull, *, closing: bool) -> str:
    turn, forge = errand.turn, errand.forge(pull.source)
    remote = await forge.remote(pull.repository)
    bundle, secrets = await turn.write(
        lambda tx, owner: (tx.get_one(File, pull.bundle_id).content, errand.vault.to_mask(tx, owner.space))
    )
    issues = await turn.write(lambda tx, owner: task.issues_of(tx, pull))
    guests = None if remote.public or pull.state in ("open", "approved") else await forge.guests(pull.repository)

    def inert(text: str) -> str:
        return forge_closing.inert(text, pull.repository, issues)

    async with git.scratch(remote) as repository:
        head, bases = await repository.unbundle(bundle)
        await filtered.refuse(repository, head, bases)
        new = head, "--not", *bases
        if secrets:
            written = await repository.run("log", "--text", "--patch", "-m", "--format=%an %ae %B", *new)
            if leaked := masking.found_in(written + f"{pull.title} {pull.body}".encode(), secrets):
                raise ErrandError(f"Nothing was pushed: this holds the secret {leaked}. Take it out of every commit.")
        changes = (await repository.run("log", "--stat=80", "--format=%h %s", *new)).decode(errors="replace")
        if held := await turn.write(_hold, pull, remote.public, closing, clip(changes, 3000), guests):
            return held
        head = await repository.reword(head, bases, lambda message: forge_text.inert_commit(inert(message)))
        try:
            await repository.push(head, pull.branch, pull.head)
        except ChannelError as error:
            if "stale info" not in str(error):
                raise
            raise ErrandError(
                f"Someone has pushed to your branch. Checkout again, and merge origin/{pull.branch}."
            ) from None
    await turn.write(_pushed, pull.id, head)
    if pull.state == "open":
        return f"Pushed {head[:10]} to {pull.url}"
    opened = await forge.open_pull_request(pull.repository, pull.branch, pull.base, inert(pull.title), inert(pull.body))
    await turn.write(_opened, pull.id, opened)
    return f"Opened {opened.url}"


def _record_intent(tx: Tx, owner: Owner, bundle: int) -> Pull:
    """New commits or words need a new approval."""
    operation = job_of(tx, owner).operation
    pull = tx.get_one(Pull, operation["pull"])
    if pull.state in ("merged", "closed"):
        raise ErrandError(f"{pull.url} has been {pull.state}. For more changes, checkout again and open a new one.")
    if pull.bundle_id != bundle and pull.state != "open":
        approvals.cancel(tx, pull_id=pull.id)
        pull.state, pull.title, pull.body = "new", operation["title"] or pull.title, operation["body"] or pull.body
    pull.bundle_id = bundle
    return pull


def _waiting(tx: Tx, owner: Owner, closing: bool) -> list[Pull]:
    job = job_of(tx, owner)
    waiting = pulls.of_session(tx, job.session, "held" if closing else "approved")
    return [pull for pull in waiting if closing or pull.id == job.operation["approved"]]


def _hold(
    tx: Tx, owner: Owner, read: Pull, public: bool, closing: bool, changes: str, guests: str | None = None
) -> str | None:
    """Why it may not go out yet. `read` is the pull request as it was when its commits were read."""
    pull = tx.get_one(Pull, read.id)
    if pull.bundle_id != read.bundle_id:
        return "Nothing was pushed: newer commits have taken the place of these."
    if pull.state in ("open", "approved"):
        return None
    if pull.session.silent and not closing:
        pull.state = "held"
        return "Held. Nobody asked for this, so it is opened only when you finish as done; its link is then added."
    if not (public or guests):
        return None
    if pull.state != "asked":
        approvals.ask_to_open(tx, pull, changes, guests)
    cause = "The repository is public" if public else "Outsiders may read the repository"
    return f"{cause}, so a member has been asked to approve it."


def _pushed(tx: Tx, owner: Owner, number: int, head: str) -> None:
    pull = tx.get_one(Pull, number)
    pull.earlier_heads = [commit for commit in [*pull.earlier_heads, pull.head] if commit not in ("", head)]
    pull.head = head


def _opened(tx: Tx, owner: Owner, number: int, opened: Opened) -> None:
    pull = tx.get_one(Pull, number)
    key = {"space": pull.space, "source": pull.source, "name": opened.thread}
    thread = tx.scalars(select(Thread).filter_by(**key)).first() or tx.insert(Thread(**key))
    thread.via, thread.address, thread.session = pull.source, dict(opened.address), pull.session
    pull.state, pull.number, pull.url, pull.thread = "open", opened.number, opened.url, thread
    inbox.link(pull.session, thread, asked=False).pull = True


def _published(tx: Tx, owner: Owner, result: str) -> None:
    """A session that has said its last needs no model to add a link."""
    job = job_of(tx, owner)
    session, operation = job.session, job.operation
    links = "\n".join(pull.url for pull in pulls.of_session(tx, session, "open") if pull.url)
    job.announce = not ("report" in operation or session.following)
    jobs.end_errand(tx, job, "exited", result or links, 0)
    if "report" in operation:
        sessions.conclude(tx, session, "done", f"{operation['report']}\n\n{links}".strip(), operation["files"])
    elif session.following and links:
        sessions.notify(tx, session, f"Opened {links}")
