"""`comment`: posts a comment or a review, or files an issue. A repeat first looks for what it may have sent."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nightdesk.router.channels.forge import closing_keywords, markdown
from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.events import Place
from nightdesk.router.channels.forge.tracker import Item, Remark
from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.service_jobs.base import ServiceJob, take_steps
from nightdesk.router.service_jobs.forge import issues, writing
from nightdesk.router.service_jobs.forge.writing import paragraphs
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Fetch, Post
from nightdesk.shared.db.schema import Approval, Owner, Session, Thread, Trigger
from nightdesk.shared.domain.work import approvals, pulls
from nightdesk.shared.turns import owners

_REMARK = re.compile(r"(?s)\s*(.+?):([1-9][0-9]{0,8}):\s*(\S.*)")
_UNASKED = "Nothing was sent: writing outside this task's own thread takes a member's request. Say it in your report."


@dataclass(frozen=True)
class Draft:
    """What would be posted, and where."""

    place: Place  # with no number for a new issue
    act: str
    text: str
    files: Sequence[int]
    outsiders: str | None  # who else would read it, though the repository may be private


async def run(service_job: ServiceJob) -> str | None:
    asked, turn = Post.of(service_job.job), service_job.turn
    forge, public = writing.hosted(service_job, asked.source), spaces.is_public(service_job.job.space)
    if asked.images and not service_job.steps:
        await turn.write(take_steps, Fetch(paths=asked.images))
        return None
    service_job.check_steps()
    files = service_job.steps[0].files if asked.images else []
    images = await writing.images(service_job, files)
    await writing.refuse_secrets(service_job, asked.title, asked.text, *(asked.inline or ()), *(i.name for i in images))
    where = await issues.reachable(forge, asked.repository, public=public)
    with forge.answers():
        item = await issues.find(forge, where, asked.on, public=public) if asked.on else None
        remarks = await _remarks(forge, item, asked.inline) if item and asked.inline else []
        place = item.place if item else where
        act = f"post this on {item.url}" if item else f"file this issue in {where.repository}"
        text = paragraphs(asked.title, asked.text, *(asked.inline or ()))
        if not await turn.write(_may, Draft(place, act, text, files, await forge.unapproved_readers(place.address))):
            return None
        if item:
            return await _comment(service_job, forge, item, remarks, images)
        return await _file(service_job, forge, where, images)


async def _remarks(forge: HostedForge, item: Item, inline: Sequence[str]) -> list[Remark]:
    """Return the inline comments, or raise if any has no place, so that a review is never posted in part."""
    if not item.place.pull:
        raise ServiceJobError(f"Nothing was sent: {item.name} is an issue, and only a pull request takes `inline`.")
    patches, remarks = await forge.tracker.patches(item), []
    for given in inline:
        if not (found := _REMARK.fullmatch(given)):
            raise ServiceJobError(f"Nothing was sent: write {headline(given, 40)!r} as PATH:LINE: TEXT.")
        path, line = found[1].removeprefix("./"), int(found[2])
        if not (lines := patches[path].lines if path in patches else {}):
            raise ServiceJobError(f"Nothing was sent: the diff shows no lines of {path}. Say that one in `text`.")
        if line not in lines:
            nearest = min(lines, key=lambda other: abs(other - line))
            raise ServiceJobError(f"Nothing was sent: the diff lacks {path}:{line}. Its nearest line is {nearest}.")
        remarks.append(Remark(path, line, found[3]))
    return remarks


def _own_thread(session: Session, source: str, place: Place) -> Thread | None:
    threads = (link.thread for link in session.links if (link.asked or link.pull) and link.thread.via == source)
    return next((thread for thread in threads if place.number and thread.name == place.thread(source)), None)


def _why_ask(tx: Tx, session: Session, own: Thread | None, draft: Draft) -> str | None:
    """Return why a member must approve this, or None."""
    if draft.outsiders:
        return draft.outsiders
    if session.investigating:
        return f"it comes from an investigation{', and the repository is public' * draft.place.public}"
    if spaces.is_public(session.space):
        heard = tx.count(Trigger, Trigger.session_id == session.id, Trigger.role == "outsider")
        return "an outsider has had a say in this work" if (own.drafts if own else heard) else None
    if draft.place.public:
        return "the repository is public"
    return None if own or session.space == spaces.TEAM else "it comes from a private conversation"


def _may(tx: Tx, owner: Owner, draft: Draft) -> bool:
    """Return whether this may go out now. If it must wait for an approval, ask for one and park."""
    job = owners.SERVICE_JOB.subject(tx, owner)
    own = _own_thread(job.session, Post.of(job).source, draft.place)
    if not (own or job.session.investigating or writing.requests(tx, job.session)):
        raise ServiceJobError(_UNASKED)
    reason = _why_ask(tx, job.session, own, draft)
    with tx.everywhere():
        approval = tx.first(Approval, job_id=job.id)
    if approval is None and reason:
        approval = approvals.ask_to_post(tx, job, f"{draft.act}, though {reason}", draft.text, draft.files)
        approval.proposal = {"reason": reason}
    if approval is None:
        return True
    if approval.state == "pending":
        owners.park(tx, owner)
        return False
    if approval.state != "approved":
        raise ServiceJobError(f"Nothing was sent: the request for approval was {approval.state}.")
    if approval.suspended or reason not in (None, approval.proposal.get("reason")):
        raise ServiceJobError("Nothing was sent: things have changed since this was approved. Ask again.")
    return True


def _note(tx: Tx, owner: Owner, changes: dict[str, object]) -> None:
    job = owners.SERVICE_JOB.subject(tx, owner)
    job.operation = job.operation.changed(**changes)


def _gist(text: str) -> str:
    """Return a text without its spacing, which a forge may change."""
    return "".join(text.split())


async def _comment(
    service_job: ServiceJob, forge: HostedForge, item: Item, remarks: list[Remark], images: list[Attachment]
) -> str:
    asked, place = Post.of(service_job.job), item.place
    me = await forge.me()
    words = await forge.inert_comment(place, asked.text)
    remarks = [replace(remark, text=await forge.inert_comment(place, remark.text)) for remark in remarks]
    there = {_gist(event.text) for event, _ in await forge.talk(item) if me.same(event.author)} if asked.sent else set()
    footer = asked.footer or await forge.show(place, images)
    await service_job.turn.write(_note, {"sent": True, "footer": footer})
    text = paragraphs(words, footer)
    if remarks:
        await forge.tracker.review(item, text, remarks, lambda each: _gist(each) in there)
    elif _gist(text) not in there:
        await forge.comment(place, text)
    await service_job.turn.write(_answered, place)
    return f"Posted on {item.url}"


def _answered(tx: Tx, owner: Owner, place: Place) -> None:
    """A comment in the task's own thread answers what was asked at its top, so no report has to say it again."""
    job = owners.SERVICE_JOB.subject(tx, owner)
    own = _own_thread(job.session, Post.of(job).source, place)
    owed = tx.rows(Trigger, id=list(job.session.owed))
    job.session.owed = [each.id for each in owed if each.thread is not own or pulls.is_inline(each)]


async def _file(service_job: ServiceJob, forge: HostedForge, where: Place, images: list[Attachment]) -> str:
    asked = Post.of(service_job.job)
    title = markdown.inert_title(closing_keywords.inert(asked.title or "", where.repository, ()))
    body = await forge.inert(closing_keywords.inert(asked.text, where.repository, ()))
    earlier = await forge.tracker.issues_by(where, await forge.me()) if asked.sent else []
    same = (each for each in earlier if _gist(each.title) == _gist(title) and _gist(each.body).startswith(_gist(body)))
    await service_job.turn.write(_note, {"sent": True})
    item = next(same, None) or await forge.tracker.file_issue(where, title, body)
    with writing.noting(notes := list[str](), "The images were not added"):
        if images and _gist(item.body) == _gist(body):  # a forge may keep images only for an issue that exists
            await forge.tracker.edit(item, None, paragraphs(body, await forge.show(item.place, images)))
    return "\n".join([f"Filed {item.url}", *notes])
