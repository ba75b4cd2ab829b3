"""`open_pull_request`: the sandbox bundles its commits, and the service pushes them to the session's own branch."""

from nightdesk.router.access import masking
from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge import closing_keywords, markdown, scratch
from nightdesk.router.intake import handover
from nightdesk.router.service_jobs.base import SPOOL, ServiceJob, folder, script, take_steps
from nightdesk.router.service_jobs.forge import changes, filtered, task
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Fetch, Propose, Publish
from nightdesk.shared.db.schema import Approval, Owner, Pull
from nightdesk.shared.domain.work import approvals, jobs, pulls, sessions
from nightdesk.shared.domain.work.pulls import Opened
from nightdesk.shared.turns import owners

_BUNDLE = f"{SPOOL}/commits.bundle"
_PACK = f"""\
cd "$HOME/$folder" 2>/dev/null || {{ echo "~/$folder is gone. Call checkout again."; exit 1; }}
git diff --quiet HEAD || {{ echo "Commit or discard these changes first:"; git status --short; exit 1; }}
[ -n "$(git rev-list -1 HEAD --not --remotes=origin)" ] || {{ echo "There are no new commits."; exit 1; }}
if git rev-parse -q --verify "refs/remotes/origin/$branch" >/dev/null; then
    lost=$(git log --format='%h %an %ae' "HEAD..refs/remotes/origin/$branch" | grep -v " $own$" || true)
    [ -z "$lost" ] || {{ echo "Merge origin/$branch first. It has other people's commits:"; echo "$lost"; exit 1; }}
fi
mkdir -p {SPOOL} && git bundle create -q {_BUNDLE} HEAD --not --remotes=origin
git ls-files --others --exclude-standard --directory | head -n 10 | sed 's/^/Untracked, so left out: /'
"""


async def propose(service_job: ServiceJob) -> str | None:
    service_job.check_steps()
    pull = await service_job.turn.write(lambda tx, owner: tx.get_one(Pull, Propose.of(service_job.job).pull))
    if not service_job.steps:
        own = "-" if await service_job.turn.write(_is_shared, pull.id) else "nightdesk@localhost"
        pack = script(_PACK, folder=folder(pull.repository), branch=pull.branch, own=own)
        await service_job.turn.write(take_steps, pack)
    elif len(service_job.steps) == 1:
        await service_job.turn.write(take_steps, Fetch(paths=[_BUNDLE]))
    else:
        pull = await service_job.turn.write(_record_intent, service_job.steps[1].files[0])
        return f"{await _send(service_job, pull)}\n{service_job.steps[0].output}".strip()
    return None


async def publish(service_job: ServiceJob) -> None:
    """Send the pull requests that were held until the session was done, or until a member approved."""
    results = [await _send(service_job, pull) for pull in await service_job.turn.write(_waiting)]
    await service_job.turn.write(_published, "\n".join(results))


async def _send(service_job: ServiceJob, pull: Pull) -> str:
    turn, forge = service_job.turn, service_job.forge(pull.source)
    remote = await forge.remote(pull.repository)
    bundle, secrets = await service_job.file_and_secrets(pull.bundle_id)
    issues = await turn.write(lambda tx, owner: task.issues_of(tx, pull))
    asked = service_job.job.operation if isinstance(service_job.job.operation, Publish) else Publish()
    approved, closing = asked.approved, asked.report is not None
    if remote.public and asked.public is False:
        raise ServiceJobError(
            "Nothing was pushed: the repository has become public since this was approved. Ask again."
        )
    guests = None if remote.public or approved else await forge.guests(pull.repository)
    readers = None if approved else guests or await turn.write(_wider_readers, pull.id, remote.public)

    def inert(text: str) -> str:
        return closing_keywords.inert(text, pull.repository, issues)

    async with scratch.scratch(remote) as repository:
        head, bases = await repository.unbundle(bundle)
        await filtered.refuse(repository, head, bases)
        new = head, "--not", *bases
        shown = await changes.describe(repository, head, bases) if readers else ""
        if secrets:
            written = await repository.run("log", "--text", "--patch", "-m", "--format=%an %ae %cn %ce %B", *new)
            if leaked := masking.found_in(written + f"{pull.title} {pull.body} {shown}".encode(), secrets):
                raise ServiceJobError(
                    f"Nothing was pushed: this holds the secret {leaked}. Take it out of every commit."
                )
        if held := await turn.write(_hold, pull, closing, readers, shown, remote.public):
            return held
        head = await repository.reword(head, bases, lambda message: markdown.inert_commit(inert(message)))
        try:
            await repository.push(head, pull.branch, pull.head)
        except ChannelError as error:
            if "stale info" not in str(error):
                raise
            raise ServiceJobError(
                f"Someone has pushed to your branch. Checkout again, and merge origin/{pull.branch}."
            ) from None
    await turn.write(_pushed, pull.id, head)
    if pull.number:
        return f"Pushed {head[:10]} to {pull.url}"
    opened = await forge.open_pull_request(pull.repository, pull.branch, pull.base, inert(pull.title), inert(pull.body))
    return await turn.write(_opened, pull, opened, forge.space_of(pull.repository))


def _is_shared(tx: Tx, owner: Owner, number: int) -> bool:
    """Return whether another session pushes to this branch as the same author. Then no commit may be rewritten."""
    pull = tx.get_one(Pull, number)
    with tx.everywhere():
        opener_went_on = any(first.earlier_heads for first in pulls.of_opener(tx, pull))
    return opener_went_on or bool(pull.number and pull.state != "open")


def _record_intent(tx: Tx, owner: Owner, bundle: int) -> Pull:
    """Record the commits and words to be pushed. New commits cancel any pending approval."""
    operation = Propose.of(owners.SERVICE_JOB.subject(tx, owner))
    pull = tx.get_one(Pull, operation.pull)
    if pull.state in ("merged", "closed"):
        raise ServiceJobError(f"{pull.url} has been {pull.state}. For more changes, checkout again and open a new one.")
    if pull.bundle_id != bundle:
        approvals.cancel(tx, pull_id=pull.id)
        pull.state = "open" if pull.state == "open" else "new"
        if not pull.number:
            pull.title, pull.body = operation.title or pull.title, operation.body or pull.body
    pull.bundle_id = bundle
    return pull


def _waiting(tx: Tx, owner: Owner) -> list[Pull]:
    """Return the pull requests to send now. An approval holds only for the commits that it showed."""
    job = owners.SERVICE_JOB.subject(tx, owner)
    if not (pull := jobs.approved_pull(tx, job)):
        return pulls.of_session(tx, job.session, "held")
    shown = Publish.of(job).bundle in (None, pull.bundle_id)
    return [pull] if shown and pull.state in ("approved", "open") else []


def _wider_readers(tx: Tx, owner: Owner, number: int, public: bool) -> str | None:
    """Return why this push needs an approval, or None. The caller has checked the repository's guests."""
    pull = tx.get_one(Pull, number)
    if not public:
        return "it comes from a private conversation" if handover.is_needed(tx, pull, public=False) else None
    if pull.state == "open" and spaces.is_public(pull.space):
        uninvited = "it is public, and neither a member nor failed CI called for this"
        return None if pulls.is_push_invited(tx, pull) else uninvited
    return "the repository is public"


def _hold(tx: Tx, owner: Owner, read: Pull, closing: bool, readers: str | None, shown: str, public: bool) -> str | None:
    """Return why the push must wait, or None, asking for approval if needed. `read` is the row as first read."""
    pull = tx.get_one(Pull, read.id)
    if pull.bundle_id != read.bundle_id:
        return "Nothing was pushed: newer commits have taken the place of these."
    if pull.session.silent and not closing and pull.state not in ("open", "approved"):
        pull.state = "held"
        return "Held. Nobody asked for this, so it is opened only when you finish as done; its link is then added."
    if not readers:
        return None
    with tx.everywhere():
        asked = tx.rows(Approval, pull_id=pull.id, state=["pending", "approved"])
    if not any(each.proposal.get("bundle") == pull.bundle_id for each in asked):
        approvals.ask_to_open(tx, pull, shown, readers, public=public)
    return f"Nothing is pushed yet: a member has been asked to approve it, since {readers}."


def _pushed(tx: Tx, owner: Owner, number: int, head: str) -> None:
    pull = tx.get_one(Pull, number)
    pull.earlier_heads = [commit for commit in [*pull.earlier_heads, pull.head] if commit not in ("", head)]
    pull.head = head


def _opened(tx: Tx, owner: Owner, sent: Pull, there: Opened, granted_to: str) -> str:
    """Record the opened pull request with the words that were sent, so that a follower gets no later, unsent ones."""
    pull = tx.get_one(Pull, sent.id)
    pull.title, pull.body = sent.title, sent.body
    handover.opened(tx, pull, there, granted_to)
    return f"Opened {_link(tx, pull)}"


def _link(tx: Tx, pull: Pull) -> str:
    if follower := pulls.follower_of(tx, pull):
        return (
            f"{pull.url}\n{follower.ref}, which knows nothing of this conversation, answers its reviewers and fixes CI."
        )
    return pull.url or ""


def _published(tx: Tx, owner: Owner, result: str) -> None:
    """End the job and announce the links. This needs no model, since the session may have given its last report."""
    job = owners.SERVICE_JOB.subject(tx, owner)
    session, operation = job.session, Publish.of(job)
    links = "\n".join(_link(tx, pull) for pull in pulls.of_session(tx, session) if pull.url)
    job.announce = operation.report is None and not session.following
    jobs.end_service_job(tx, job, "exited", result or links, 0)
    if operation.report is not None:
        sessions.conclude(tx, session, "done", f"{operation.report}\n\n{links}".strip(), operation.files)
    elif session.following:
        if result or links:
            sessions.notify(tx, session, result or f"Opened {links}")
        sessions.end_if_idle(tx, session)
