"""Chooses the branch that a session's commits go to, and keeps a push from replacing anything there.

That is the session's own, unless its commits build on a colleague's pull request.
"""

import re
from dataclasses import dataclass

from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.scratch import Scratch
from nightdesk.router.channels.forge.tracker import Item
from nightdesk.router.service_jobs.base import ServiceJob
from nightdesk.router.service_jobs.forge import task, writing
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Checkout
from nightdesk.shared.db.schema import Job, Owner, Pull, Trigger

_MOST_CANDIDATES = 10
_OVERTAKEN = re.compile(r"\[rejected\]|cannot lock ref")


class RefusedPushError(ChannelError):
    advice = "Your commits are still in your checkout. Mend what it names, or attach them to your report as a patch."


@dataclass(frozen=True)
class Theirs:
    """A colleague's pull request that the session may add to."""

    item: Item
    branch: str
    invited: bool  # its author asked on it or named it, and spoke last. If not, they must approve the push


def candidates(tx: Tx, owner: Owner, number: int) -> list[int]:
    """Return the pull requests that the session has checked out or was asked on, while it has none of its own."""
    pull = tx.get_one(Pull, number)
    if pull.number:
        return []
    asked = (job.operation for job in tx.rows(Job, session_id=pull.session_id, by_service=True, newest=True))
    refs = [each.ref or "" for each in asked if isinstance(each, Checkout) and each.repository == pull.repository]
    found = [int(ref[1:]) for ref in refs if re.fullmatch("[#!][0-9]{1,9}", ref)]
    places = (link.thread.address for link in pull.session.links if link.thread.via == pull.source and not link.pull)
    found += [place["number"] for place in places if place["pull"] and place["repository"] == pull.repository]
    return list(dict.fromkeys(found))[:_MOST_CANDIDATES]


async def built_on(forge: HostedForge, copy: Scratch, pull: Pull, numbers: list[int], head: str) -> Item | None:
    """Return the pull request whose own commits are in the history of `head`, if there is one.

    Raise if that history has others' commits that have since left their pull request, so that no second one gets them.
    """
    if not numbers or not (base := await copy.tip(pull.base)):
        return None
    where, ours, found = await forge.where(pull.repository), await copy.only_in(head, base), []
    for number in numbers:
        with tolerating(404), forge.answers():
            item = await forge.tracker.item(where, number, pull=True)
            if await copy.mirror.commit_of(item.head):
                shared = set(ours) & set(await copy.only_in(item.head, await copy.tip(item.base) or base))
                found += [(len(shared), item)] if shared else []
    if found:
        return max(found, key=lambda each: each[0])[1]
    published = "--glob=refs/forge/heads/*", "--glob=refs/forge/tags/*"
    if len(set(await copy.lines("log", "--format=%ce", head, "--not", *published))) > 1:
        raise ServiceJobError(
            "Nothing was pushed: the commits build on someone else's that are on no branch, as when a pull request "
            "has been rewritten.",
            "`checkout` it again, and move only your own commits onto it with `git rebase --onto`.",
        )
    return None


async def check(service_job: ServiceJob, forge: HostedForge, pull: Pull, item: Item, default: str) -> Theirs:
    """Return the pull request to push to, or raise with what the Worker can do instead."""
    session, asked = await writing.asked_of(service_job)
    nothing = f"Nothing was pushed: the commits build on {item.name}"
    anew = f"cherry-pick what you need onto origin/{item.base}, for a pull request of your own"
    if item.state != "open":
        raise ServiceJobError(f"{nothing}, which is {item.state}.", f"You can {anew}.")
    if not (branch := item.branch):
        raise ServiceJobError(f"{nothing}, whose branch is in a fork.", f"Suggest the change in a comment, or {anew}.")
    stacked = f"For a pull request into its branch, `checkout` with the ref {branch}, and call this again."
    with forge.answers():
        if branch == default or await forge.tracker.is_protected(pull.repository, branch):
            raise ServiceJobError(f"{nothing}, whose branch is protected or the default.", stacked)
    ours = (await forge.me()).same(item.author)  # any member may ask for more on one of ours
    authors = [each for each in asked if ours or each.sender == forge.sender(item.author)]
    invited = any(_is_about(each, pull.source, item) for each in authors) and authors[-1] is asked[-1]
    # An approval is asked of the requester, but for a public session of any member.
    may_approve = any(each.sender == session.requester for each in authors) and not spaces.is_public(session.space)
    if not (invited or may_approve):
        raise ServiceJobError(
            f"{nothing}, and only its author, {item.author.login}, can ask for a push there: on it, or from an "
            "account that [people] links to theirs.",
            stacked,
        )
    return Theirs(item, branch, invited)


def _is_about(request: Trigger, source: str, item: Item) -> bool:
    """A branch's name counts too, unless it is a plain word, such as `fix`."""
    words = re.findall(r"[\w/.-]*\w", request.text)
    by_branch = item.branch in words and not (item.branch or "").isalnum()
    return by_branch or task.is_made_on(request, source, item) or task.names(request, item)


async def is_needed(copy: Scratch, head: str, branch: str) -> bool:
    """Return whether the branch lacks any of these commits, or raise if pushing them would drop others."""
    if not (tip := await copy.tip(branch)):
        return True
    if not await copy.only_in(head, tip):
        return False
    if dropped := await copy.lines("log", "-5", "--format=%h %an: %s", tip, "--not", head):
        raise _overtaken(branch, "".join(f"\n> {headline(line)}" for line in dropped))
    return True


async def push(copy: Scratch, head: str, branch: str) -> None:
    try:
        await copy.push(head, branch)
    except ChannelError as error:
        if _OVERTAKEN.search(str(error)):
            raise _overtaken(branch, "") from None
        if not error.permanent:
            raise
        raise RefusedPushError(f"it refused the push. {error}", permanent=True) from None


def _overtaken(branch: str, commits: str) -> ServiceJobError:
    return ServiceJobError(
        f"Nothing was pushed: origin/{branch} has commits that these lack, and nothing is ever force-pushed.{commits}",
        f"Run `git fetch && git merge origin/{branch}`, even if you amended or rebased them, and call this again.",
    )
