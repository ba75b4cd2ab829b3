"""`open_pull_request`: the sandbox bundles its commits, and the service checks them and pushes them."""

import base64
from dataclasses import dataclass, field

from nightdesk.router.access import masking
from nightdesk.router.channels.base import ChannelError, Remote
from nightdesk.router.channels.forge import closing_keywords, markdown
from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.scratch import Scratch
from nightdesk.router.intake import handover
from nightdesk.router.service_jobs.base import SPOOL, ServiceJob, folder, script, take_steps
from nightdesk.router.service_jobs.forge import branches, by_hand, changes, credit, details, filtered, task, writing
from nightdesk.router.service_jobs.forge.writing import paragraphs
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Command, Fetch, Propose, Publish
from nightdesk.shared.db.schema import Approval, Owner, Pull
from nightdesk.shared.domain.work import approvals, jobs, pulls, sessions
from nightdesk.shared.domain.work.pulls import Opened
from nightdesk.shared.turns import owners

_BUNDLE = f"{SPOOL}/commits.bundle"
_MOST_SCRIPT_CHARS = 100_000
_RETRIES = 2  # of a new pull request's details
_PACK = f"""\
cd "$HOME/$folder" 2>/dev/null || {{ echo "~/$folder is gone. Call checkout again."; exit 1; }}
git diff --quiet HEAD || {{ echo "Commit or discard these changes first:"; git status --short; exit 1; }}
mkdir -p {SPOOL} && : >{_BUNDLE}
[ -z "$(git rev-list -1 HEAD --not --remotes=origin)" ] || git bundle create -q {_BUNDLE} HEAD --not --remotes=origin
git ls-files --others --exclude-standard --directory --no-empty-directory |
    head -n 10 | sed 's/^/Untracked, so left out: /'
"""
# Only messages differ, so no file changes. HEAD stays if the Worker has moved it meanwhile.
_FOLLOW_SUIT = """\
cd "$HOME/$folder"
for commit in $commits; do printf %s "$commit" | base64 -d | git hash-object -w -t commit --stdin; done
[ -z "$pushed_to" ] || git update-ref "refs/remotes/origin/$pushed_to" "$head"
git update-ref HEAD "$head" "$bundled"
"""


@dataclass
class Sending:
    """One try at sending a pull request's commits and wishes. `pull` is its row as it was first read."""

    service_job: ServiceJob
    forge: HostedForge
    remote: Remote
    pull: Pull
    issues: set[str]  # that it may close
    guests: str | None
    credit: credit.Credit
    theirs: branches.Theirs | None = None
    bundled: str = ""  # the sandbox's head, or "" if there are no new commits
    head: str = ""  # the same, as reworded
    reworded: list[bytes] = field(default_factory=list)
    pushed: bool = False

    @property
    def branch(self) -> str:
        return self.theirs.branch if self.theirs else self.pull.branch

    @property
    def asked(self) -> Publish:
        operation = self.service_job.job.operation
        return operation if isinstance(operation, Publish) else Publish()

    def inert(self, text: str) -> str:
        return closing_keywords.inert(text, self.pull.repository, self.issues)


async def propose(service_job: ServiceJob) -> str | None:
    asked, steps, turn = Propose.of(service_job.job), service_job.steps, service_job.turn
    if asked.result is not None:
        return asked.result
    service_job.check_steps()
    if not steps:
        pull = await turn.write(lambda tx, owner: tx.get_one(Pull, asked.pull))
        first = {"paths": asked.commits, "message": asked.title or ""} if asked.by else {}
        pack = by_hand.COMMIT + _PACK if asked.by else _PACK
        await turn.write(take_steps, script(pack, folder=folder(pull.repository), **first))
    elif len(steps) == 1:
        await turn.write(take_steps, Fetch(paths=[_BUNDLE, *(asked.images or ())]))
    else:
        await writing.images(service_job, steps[1].files[1:])
        await writing.refuse_secrets(service_job, asked.title, asked.body, *asked.labels or (), *asked.reviewers or ())
        sending = await _begin(service_job, await turn.write(_record_intent, *steps[1].files))
        result = f"{await _send(sending)}\n{steps[0].output}".strip()
        commits = " ".join(base64.b64encode(commit).decode() for commit in sending.reworded)
        if not sending.bundled or len(commits) > _MOST_SCRIPT_CHARS:
            return result
        names = {"commits": commits, "head": sending.head, "bundled": sending.bundled}
        names |= {"folder": folder(sending.pull.repository), "pushed_to": sending.branch if sending.pushed else ""}
        await turn.write(_follow_suit, result, script(_FOLLOW_SUIT, **names))
    return None


def _follow_suit(tx: Tx, owner: Owner, result: str, step: Command) -> None:
    """Give the checkout its commits as they were reworded, so that the Worker builds on what the forge has."""
    job = owners.SERVICE_JOB.subject(tx, owner)
    job.operation = job.operation.changed(result=result)
    take_steps(tx, owner, step)


async def publish(service_job: ServiceJob) -> None:
    """Send the pull requests that were held until the session was done, or until a member approved."""
    results = [await _send(await _begin(service_job, pull)) for pull in await service_job.turn.write(_waiting)]
    await service_job.turn.write(_published, "\n".join(results))


async def _begin(service_job: ServiceJob, pull: Pull) -> Sending:
    forge = writing.hosted(service_job, pull.source)
    remote = await forge.remote(pull.repository)
    issues = await service_job.turn.write(lambda tx, owner: task.issues_of(tx, pull))
    guests = None if remote.public else await forge.guests(pull.repository)
    owed = await credit.of(service_job, forge, pull, outsiders=remote.public or bool(guests))
    return Sending(service_job, forge, remote, pull, issues, guests, owed)


async def _send(sending: Sending) -> str:
    service_job, pull, turn = sending.service_job, sending.pull, sending.service_job.turn
    if sending.remote.public and sending.asked.public is False:
        raise ServiceJobError(
            "Nothing was pushed: the repository has become public since this was approved. Ask again."
        )
    bundle, secrets = await service_job.file_and_secrets(pull.bundle_id)
    if not (bundle or (pull.head and (pull.wishes or not pull.number))):
        raise ServiceJobError("There are no new commits.")
    others = await turn.write(branches.candidates, pull.id) if bundle else []
    async with sending.forge.scratch(sending.remote, *others) as copy:
        if bundle:
            await _take_in(sending, copy, bundle, others)
        if not (pull.number or pull.title or sending.theirs):
            raise ServiceJobError("A new pull request needs a `title`.")
        readers = None if sending.asked.approved else await turn.write(_wider_readers, sending)
        is_needed = bool(bundle) and await branches.is_needed(copy, sending.head, sending.branch)
        if bundle and not sending.theirs and await copy.tip(pull.branch) == sending.head:  # as after a crash
            await turn.write(_pushed, pull.id, sending.head)
        if not (is_needed or pull.wishes) and pull.number:
            return f"Pushed already: {pull.url} has all of your commits."
        shown = await _checked(sending, copy, secrets, describe=bool(readers)) if is_needed else ""
        if held := await turn.write(_hold, sending, readers, shown):
            return held
        if is_needed:
            await branches.push(copy, sending.head, sending.branch)
    sending.pushed = bool(bundle)
    if sending.theirs:
        left = " Nothing else of it was changed, since it is not yours." if pull.title or details.describe(pull) else ""
        return f"Pushed {sending.head[:10]} to {sending.theirs.item.url}.{left}"
    if is_needed:
        await turn.write(_pushed, pull.id, sending.head)
    return await _open_or_change(sending)


async def _take_in(sending: Sending, copy: Scratch, bundle: bytes, others: list[int]) -> None:
    """Import and reword the commits, and find out whose branch they are for."""
    pull, forge = sending.pull, sending.forge
    sending.bundled = await copy.unbundle(bundle)
    sending.head, sending.reworded = await copy.reword(
        sending.bundled, lambda message: sending.credit.added_to(markdown.inert_commit(sending.inert(message)))
    )
    item = await branches.built_on(forge, copy, pull, others, sending.head)
    if sending.asked.approved and pull.wishes.get("onto") != (item and item.url):
        raise ServiceJobError("Nothing was pushed: this would now go elsewhere than was approved. Ask again.")
    if item and by_hand.asks_for(sending.service_job.job):  # they were offered a new one, on a branch of its own
        raise ServiceJobError(
            f"Nothing was pushed: these changes build on {item.name}. Send a follow-up to have them added there."
        )
    if item:
        sending.theirs = await branches.check(sending.service_job, forge, pull, item, sending.remote.default_branch)


async def _checked(sending: Sending, copy: Scratch, secrets: list[tuple[str, str]], *, describe: bool) -> str:
    """Raise if the commits must not be pushed. With `describe`, return all that they would publish."""
    bases = await copy.bases(sending.head)
    await filtered.refuse(copy, sending.head, bases)
    shown = await changes.describe(copy, sending.head, bases) if describe else ""
    if secrets:
        whole = "--text", "--patch", "-m", "--format=%an %ae %cn %ce %B"
        written = await copy.run("log", *whole, sending.head, "--not", *bases)
        if leaked := masking.found_in(written + shown.encode(), secrets):
            raise ServiceJobError(
                f"Nothing was pushed: this holds the secret {leaked}.", "Take it out of every commit."
            )
    return shown


async def _open_or_change(sending: Sending) -> str:
    pull, forge, turn = sending.pull, sending.forge, sending.service_job.turn
    number, footer, opened, notes = pull.number, pull.footer, None, list[str]()
    if not number:
        footer, draft = sending.credit.line, bool(pull.wishes.get("draft"))
        words = sending.inert(pull.title), paragraphs(sending.inert(pull.body), footer)
        opened = await forge.open_pull_request(pull.repository, pull.branch, pull.base, *words, draft=draft)
        number = opened.number
    if pull.wishes:
        images = await writing.images(sending.service_job, pull.wishes.get("images", ()))
        try:
            with forge.answers():
                item = await forge.tracker.item(await forge.where(pull.repository), number, pull=True)
                footer, notes = await details.apply(forge, item, pull, footer, images, sending.inert)
        except ChannelError as error:  # nobody follows a new pull request until it is recorded
            if not opened or not (error.permanent or await turn.write(lambda tx, owner: owner.failures) >= _RETRIES):
                raise
            cause = "." if spaces.is_public(pull.space) else f": {error}"
            notes = [f"Its images, labels and reviewers may be missing, since the forge failed{cause}"]
    link = await turn.write(_sent, pull, footer, opened, forge.space_of(pull.repository))
    done = "Opened" if opened else f"Pushed {sending.head[:10]} to" if sending.pushed else "Updated"
    return "\n".join([f"{done} {link}", *notes])


def _record_intent(tx: Tx, owner: Owner, bundle: int, *images: int) -> Pull:
    """Record the commits and words to be sent. Each call has a bundle of its own, and cancels any pending approval."""
    asked = Propose.of(owners.SERVICE_JOB.subject(tx, owner))
    pull = tx.get_one(Pull, asked.pull)
    if pull.state in ("merged", "closed"):
        raise ServiceJobError(
            f"{pull.url} has been {pull.state}.", "For more changes, checkout again and open a new one."
        )
    if pull.bundle_id != bundle:
        approvals.cancel(tx, pull_id=pull.id)
        pull.state = "open" if pull.state == "open" else "new"
        wishes = optional(reviewers=asked.reviewers, labels=asked.labels, images=list(images))
        wishes |= {} if asked.draft is None else {"draft": asked.draft}
        if pull.number:  # words that are only given again must not undo what a person has made of them
            title, body = asked.title != pull.title and asked.title, asked.body != pull.body and asked.body
            pull.wishes = wishes | optional(title=title, body=body)
        else:
            pull.title, pull.body = asked.title or pull.title, asked.body or pull.body
            pull.wishes = {name: wish for name, wish in pull.wishes.items() if name != "onto"} | wishes
    pull.bundle_id = bundle
    return pull


def _waiting(tx: Tx, owner: Owner) -> list[Pull]:
    """Return the pull requests to send now. An approval holds only for the commits that it showed."""
    job = owners.SERVICE_JOB.subject(tx, owner)
    if not (pull := jobs.approved_pull(tx, job)):
        return pulls.of_session(tx, job.session, "held")
    shown = Publish.of(job).bundle in (None, pull.bundle_id)
    return [pull] if shown and pull.state in ("approved", "open") else []


def _wider_readers(tx: Tx, owner: Owner, sending: Sending) -> str | None:
    """Return why this needs an approval, or None."""
    pull = tx.get_one(Pull, sending.pull.id)
    if sending.guests:
        return sending.guests
    if pull.session.investigating:
        return f"it comes from an investigation{', and the repository is public' * sending.remote.public}"
    if not sending.remote.public:
        if handover.is_needed(tx, pull, public=False):
            return "it comes from a private conversation"
        return "its author has not plainly asked for it" if sending.theirs and not sending.theirs.invited else None
    if pull.state == "open" and spaces.is_public(pull.space):
        uninvited = "it is public, and neither a member, failed CI nor a conflict called for this"
        return None if pulls.is_push_invited(tx, pull) else uninvited
    return "the repository is public"


def _hold(tx: Tx, owner: Owner, sending: Sending, readers: str | None, shown: str) -> str | None:
    """Return why it must wait, or None, asking for approval if needed."""
    pull = tx.get_one(Pull, sending.pull.id)
    if pull.bundle_id != sending.pull.bundle_id:
        return "Nothing was pushed: newer commits have taken the place of these."
    if pull.session.silent and sending.asked.report is None and pull.state not in ("open", "approved"):
        pull.state = "held"
        return "Held. Nobody asked for this, so it is opened only when you finish as done; its link is then added."
    if not readers:
        return None
    with tx.everywhere():
        asked = tx.rows(Approval, pull_id=pull.id, state=["pending", "approved"])
    if not any(each.proposal.get("bundle") == pull.bundle_id for each in asked):
        if sending.theirs:
            pull.wishes, act, text = (
                {"onto": sending.theirs.item.url},
                f"push these commits to {sending.theirs.item.url}",
                shown,
            )
        elif pull.number:
            act = f"push these commits to {pull.url}" if shown else f"make these changes to {pull.url}"
            text = paragraphs(details.describe(pull), shown)
        else:
            act, route = f"open this pull request in {pull.repository}", f"From {pull.branch} into {pull.base}:"
            text = paragraphs(pull.title, pull.body, sending.credit.line, details.describe(pull), route, shown)
        approvals.ask_to_open(tx, pull, f"{act}, though {readers}", text, public=sending.remote.public)
    return f"Nothing is pushed yet: a member has been asked to approve it, since {readers}."


def _pushed(tx: Tx, owner: Owner, number: int, head: str) -> None:
    pull = tx.get_one(Pull, number)
    pull.earlier_heads = [commit for commit in [*pull.earlier_heads, pull.head] if commit not in ("", head)]
    pull.head = head


def _sent(tx: Tx, owner: Owner, sent: Pull, footer: str, there: Opened | None, granted_to: str) -> str:
    """Record the words that were sent, so that a follower gets no later, unsent ones. Return the link."""
    pull = tx.get_one(Pull, sent.id)
    pull.title, pull.body = sent.wishes.get("title", sent.title), sent.wishes.get("body", sent.body)
    pull.footer = footer
    if not there:
        return pull.url or ""
    handover.opened(tx, pull, there, granted_to)
    return _link(tx, pull)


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
