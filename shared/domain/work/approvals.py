"""Approvals, each of one exact action by a named person. Granting one and acting on it are one transaction."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from sqlalchemy import select

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline, new_event, quoted
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Mcp, Merge, Publish
from nightdesk.shared.db.schema import Approval, File, Job, Message, Post, Pull, Schedule, Session, Thread, Trigger
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.domain.work import hosts, inbox, jobs, messages
from nightdesk.shared.domain.work.files import store
from nightdesk.shared.domain.work.messages import API
from nightdesk.shared.domain.work.plain_sight import visible
from nightdesk.shared.model.tools import Share, ToolError
from nightdesk.shared.turns import owners

ANY_MEMBER = "any member"
LIFETIME_SECONDS = 24 * 3600
MOST_PENDING = 5  # for one person in one space, so that a model can't bury them in requests
STANDING = ("host", "tool")  # the kinds that can be approved for a space from then on
_PENDING = Approval.state == "pending"
_CHAT_CHARS = 8000  # of a request's text. The whole of a longer one is attached
_STORED_CHARS = 200_000  # of that text, in lists of approvals
_SHOWN_BYTES = 100_000  # of a draft's file. Any that is larger is only attached
_CUT = "This is only the start: {:,} of {:,} characters. Read all of it first, in {} (GET /v1/files/{})."

Verdict = Literal["approved", "denied", "expired", "cancelled"]


def ask_to_share(tx: Tx, tool: Share, here: Thread, approver: str, session: Session | None) -> Approval:
    target = tool.space or spaces.TEAM
    if not spaces.is_wider(target, than=here.space):
        raise ToolError("you can share only from a private space to `team`, or from either to a `public:` one.")
    there = _thread(tx, target, tool.thread)
    if spaces.is_public(target) and there is None:
        raise ToolError("there is no such public thread.")
    if there is None and tool.thread.startswith(("#", "@")):
        raise ToolError("a room or person is looked up only for one member's own request, and there is none.")
    if there and target == spaces.TEAM and tx.count(Pull, Pull.thread_id == there.id):
        raise ToolError("that thread is a pull request, which more than the team may read. Share to another.")
    check_room(tx, here.space, approver)
    readers = "outsiders can read" if spaces.is_public(target) else "the whole team can read"
    new = ", as a new thread at home" if there is None else ""
    summary = f"post this in {tool.thread!r} ({target}{new}), which {readers}"
    approval = Approval(kind="share", summary=summary, text=tool.text, target_space=target, target_thread=tool.thread)
    return ask(tx, approval, here, approver, session)


def check_room(tx: Tx, space: str, approver: str) -> None:
    if tx.count(Approval, _PENDING, Approval.space == space, Approval.approver == approver) >= MOST_PENDING:
        raise ToolError(f"{approver} has {MOST_PENDING} requests to answer already.")


def ask_to_run(tx: Tx, job: Job, summary: str, text: str) -> None:
    """Ask to run a job, for a personal machine whose policy trusts the server's approvals. A repeat asks nothing."""
    if not tx.count(Approval, Approval.job_id == job.id):
        approval = Approval(kind="job", summary=summary, text=text, job_id=job.id)
        ask(tx, approval, job.session.audience[0], job.session.requester, job.session)


def ask_to_call(tx: Tx, job: Job, arguments: str) -> None:
    """Ask to make an MCP call. The job's tool and arguments never change, so what is approved is what is sent."""
    session, mcp = job.session, Mcp.of(job)
    summary = f"call the tool {mcp.call!r} of the MCP server {mcp.server} with these arguments"
    approval = Approval(kind="tool", summary=summary, text=arguments, job_id=job.id)
    approval.proposal = {"server": mcp.server, "tool": mcp.call}
    ask(tx, approval, session.audience[0], session.requester, session)


def standing(tx: Tx, **where: Any) -> list[Approval]:
    """Return the approvals that let a space call an MCP tool unasked. Clearing `always`, or a purge, ends one."""
    return [each for each in tx.rows(Approval, kind="tool", state="approved", always=True, **where) if each.proposal]


def ask_to_send(tx: Tx, draft: Message) -> None:
    draft.draft = "asked"
    files = f", with {len(draft.files)} attached" if draft.files else ""
    summary = f"send this to an outsider, in {headline(draft.thread.name)!r}{files}"
    with tx.everywhere():
        approval = Approval(kind="draft", summary=summary, text=_whole(tx, draft), message_id=draft.id)
        ask(tx, approval, messages.home(tx), attached=_unreadable(tx, draft))


def hold(tx: Tx, message: Message, readers: str) -> None:
    """Hold a message that its channel found outsiders would read, and ask for approval in the home thread."""
    public = spaces.is_public(message.space)
    with tx.everywhere():
        home = messages.home(tx, spaces.TEAM if public else message.space)
        if message.asks or message.quotes_outsider:  # for members' eyes only
            message.state, message.error = "failed", f"not posted, because {readers}"
            if message.thread is not home:
                again = messages.say(tx, home, message.text)
                again.asks, again.files, again.quotes_outsider = message.asks, message.files, True
            return
        message.draft = "asked"
        messages.tell_asker(tx, message.post_id, "The post in {place} waits for approval in the home thread.")
        files = f", with {len(message.files)} attached" if message.files else ""
        summary = f"post this in {headline(message.thread.name)!r}{files}, though {readers}"
        approval = Approval(kind="draft", summary=summary, text=_whole(tx, message), message_id=message.id)
        ask(tx, approval, home, ANY_MEMBER if public else _asker(tx, message), attached=_unreadable(tx, message))


def _whole(tx: Tx, message: Message) -> str:
    """Return the message's text with the contents of its files, which would go out too."""
    parts = [message.text]
    for file in (tx.get_one(File, number) for number in message.files):
        shown = file.content.decode(errors="backslashreplace") if file.size <= _SHOWN_BYTES else "It is not shown here."
        parts.append(f"Attached: {file.name} ({file.size:,} bytes, GET /v1/files/{file.ref})\n{shown}")
    return "\n\n".join(parts)


def _unreadable(tx: Tx, message: Message) -> list[int]:
    """Return the message's files that can't be judged as text, such as images."""
    files = (tx.get_one(File, number) for number in message.files)
    return [file.id for file in files if file.size > _SHOWN_BYTES or b"\0" in file.content]


def _asker(tx: Tx, message: Message) -> str:
    """Return the member whom the message answers, or ANY_MEMBER if there is none."""
    for trigger in tx.rows(Trigger, id=list(message.triggers)):
        if trigger.addressed and trigger.role == "member":
            return trigger.sender
    if message.session_id:
        requester = tx.get_one(Session, message.session_id).requester
        if tx.first(Trigger, session_id=message.session_id, sender=requester, role="member", addressed=True):
            return requester
    return ANY_MEMBER


def ask_to_open(tx: Tx, pull: Pull, summary: str, text: str, *, public: bool) -> Approval:
    """Ask to open a pull request, push to one or change it."""
    pull.state = "open" if pull.state == "open" else "asked"
    approval = Approval(kind="pull", summary=summary, text=text, pull_id=pull.id)
    approval.proposal = {"bundle": pull.bundle_id, "public": public}
    return _ask_to_publish(tx, approval, pull.session, pull.wishes.get("images", ()))


def ask_to_post(tx: Tx, job: Job, summary: str, text: str, images: Sequence[int]) -> Approval:
    """Ask to post on a forge. The job's words never change. Its session is told at once, so as not to wait idly."""
    session = job.session
    if session.awaited_job_id == job.id:
        session.await_until = tx.now
        owners.wake(tx, owners.SESSION.of(tx, session))
    return _ask_to_publish(tx, Approval(kind="post", summary=summary, text=text, job_id=job.id), session, images)


def _ask_to_publish(tx: Tx, approval: Approval, session: Session, images: Sequence[int]) -> Approval:
    """This is never asked of an outsider, or where one would read it."""
    with tx.everywhere():
        files = (tx.get_one(File, number) for number in images)
        approval.text += "".join(f"\n\nImage: {file.name} (GET /v1/files/{file.ref})" for file in files)
        if spaces.is_public(session.space):
            return ask(tx, approval, messages.home(tx), ANY_MEMBER, session, images)
        approver = ANY_MEMBER if session.read_only else session.requester
        return ask(tx, approval, session.audience[0], approver, session, images)


def ask_to_merge(tx: Tx, session: Session, text: str, proposal: dict[str, object]) -> Approval:
    """Ask to merge a proposal. It takes the place of the session's earlier one, if that is still open."""
    cancel(tx, kind="merge", session_id=session.id)
    summary = f"change my own files, by merging the commit {str(proposal['commit'])[:10]}"
    approval = Approval(kind="merge", summary=summary, text=text, proposal=proposal)
    return ask(tx, approval, session.audience[0], ANY_MEMBER, session)


def awaited_by(tx: Tx, session: Session) -> bool:
    with tx.everywhere():
        return bool(tx.first(Approval, session_id=session.id, state="pending"))


def is_asked_in(approval: Approval, space: str) -> bool:
    """Return whether this space may answer. The home thread may be a mailbox or group, which is a private space."""
    at_home = approval.space == spaces.TEAM and approval.thread.via is None
    return approval.space == space or (at_home and not spaces.is_public(space))


def refusal(tx: Tx, approval: Approval, person: str, *, approve: bool = True, always: bool = False) -> str | None:
    """Return why this person can't decide the approval now, or None if they can."""
    if approval.approver not in (person, ANY_MEMBER):
        return f"Only {approval.approver} can decide {approval.ref}."
    if always and approval.kind not in STANDING:
        return f"{approval.ref} can be approved only once. Leave out `always`."
    if approval.state == "pending" and approval.expires_at <= tx.now:
        return f"{approval.ref} has expired."
    if approve and approval.state == "pending" and approval.suspended:
        return (
            f"{approval.ref} may have been decided after the backup that I was restored from. The operator can turn "
            "it on with `nightdesk reinstate`."
        )
    return None if approval.state == "pending" else f"{approval.ref} is already {approval.state}."


def decide(tx: Tx, approval: Approval, state: Verdict, *, by: str | None = None, always: bool = False) -> None:
    if state in ("approved", "denied"):
        audit.record(tx, state, approval.ref, by=by, space=approval.space, kind=approval.kind, always=always or None)
    approval.decided_by, approval.always = by, always
    with tx.everywhere():  # what is approved at home may belong to a public space
        _carry_out(tx, approval, state)
        tx.flush()


def _carry_out(tx: Tx, approval: Approval, state: Verdict) -> None:
    approval.state = state
    session = tx.get(Session, approval.session_id) if approval.session_id else None
    jobs.mark_decided(tx, approval)
    if approval.kind == "job":
        if session and session.machine_id:
            tx.topics.add(jobs.machine_topic(session.machine_id))
        return
    if approval.kind in ("tool", "post"):
        _decide_call(tx, approval)
        return
    if approval.kind == "host":
        hosts.decided(tx, approval)
        return
    if approval.message_id:
        _decide_draft(tx, tx.get_one(Message, approval.message_id), state)
    if approval.pull_id and session:
        pull = tx.get_one(Pull, approval.pull_id)
        if pull.state == "asked":
            pull.state = "approved" if state == "approved" else "new"
        if state == "approved":
            jobs.create_service_job(tx, session, Publish(approved=pull.id, **approval.proposal)).announce = True
            return
    if state == "approved" and approval.kind == "merge" and session:
        jobs.create_service_job(tx, session, Merge(approval=approval.id))
    if approval.kind == "share" and approval.proposal:
        _decide_post(tx, approval)
    if state == "approved" and approval.target_space and approval.target_thread:
        thread = _thread(tx, approval.target_space, approval.target_thread)
        thread = thread or tx.insert(Thread(space=approval.target_space, source=API, name=approval.target_thread))
        message = messages.say(tx, thread, approval.text)
        if spaces.is_public(thread.space):  # what was approved for the team was not for its guests
            message.draft = "approved"
    if session:
        inbox.put(tx, session, "job", new_event("approval", approval=approval.ref, state=state))


def _decide_call(tx: Tx, approval: Approval) -> None:
    """Wake the service job, which reads the decision. `always` also approves other waiting calls to the same tool."""
    owners.wake(tx, owners.of_service_job(tx, tx.get_one(Job, approval.job_id)))
    for other in tx.rows(Approval, kind="tool", state="pending", space=approval.space) if approval.always else []:
        if other.proposal == approval.proposal and not other.suspended:
            decide(tx, other, "approved", by=approval.decided_by)


def _decide_post(tx: Tx, approval: Approval) -> None:
    """Act on a decision about a post, or about a schedule's place. Either may have been purged since."""
    if schedule := tx.get(Schedule, approval.proposal.get("schedule", 0)):
        schedules.decided(schedule, approval.state)
    elif (post := tx.get(Post, approval.proposal.get("post", 0))) and approval.state == "approved":
        messages.post(tx, post, approval.text, approval.proposal["files"], approved=True)
    elif post and approval.state == "expired":
        messages.tell_asker(tx, post.id, f"I posted nothing in {{place}}: {approval.ref} has expired.")


def _decide_draft(tx: Tx, draft: Message, state: Verdict) -> None:
    if state == "approved":
        draft.draft = "approved"
    else:
        draft.state, draft.error = "failed", f"the draft was {state}"
        messages.tell_asker(tx, draft.post_id, f"I couldn't post in {{place}}: {draft.error}.")
    owners.wake(tx, owners.OUTBOX.of(tx, draft.thread))


def cancel(tx: Tx, *, spared: Collection[str] = (), **where: Any) -> None:
    """Cancel the pending approvals that match `where`, except those of a `spared` kind."""
    with tx.everywhere():
        for approval in tx.rows(Approval, state="pending", **where):
            if approval.kind not in spared:
                decide(tx, approval, "cancelled")


def overdue(tx: Tx) -> list[Approval]:
    return list(tx.scalars(select(Approval).where(_PENDING, Approval.expires_at <= tx.now)))


def expire(tx: Tx) -> None:
    for approval in overdue(tx):
        decide(tx, approval, "expired")


def ask(
    tx: Tx,
    approval: Approval,
    here: Thread,
    approver: str = ANY_MEMBER,
    session: Session | None = None,
    attached: Sequence[int] = (),
) -> Approval:
    """Store the approval and post its request. Code words the request, and puts it before any of the model's words."""
    approval.space, approval.thread, approval.approver = here.space, here, approver
    approval.session_id, approval.state = session.id if session else None, "pending"
    approval.created_at, approval.expires_at = tx.now, tx.now + LIFETIME_SECONDS
    shown, files = _for_chat(tx, approval)
    ref = tx.insert(approval).ref
    who = "Anyone" if approver == ANY_MEMBER else headline(messages.name_of(tx, approver))
    yes = f"/approve {ref}"
    if approval.kind in STANDING:
        yes += f" (once), /approve {ref} always (for this space)"
    request = f"{who}: reply {yes} or /deny {ref}. May I {approval.summary}?"
    message = messages.say(tx, here, f"{request}\n\n{shown}", session=session)
    message.asks, message.files, message.quotes_outsider = ref, [*files, *attached], here.source == messages.HOME
    tx.flush()
    return approval


def _for_chat(tx: Tx, approval: Approval) -> tuple[str, list[int]]:
    """Return the text that the request shows, and a file with the whole if it is long. A cut is never silent."""
    whole, describes = visible(approval.text), approval.kind in ("pull", "tool", "draft", "post")
    if describes:  # this text is not itself what gets posted or run, so it is stored as it is shown
        approval.text = whole
    if len(whole) <= _CHAT_CHARS or not describes:
        return quoted(whole), []
    file = store(tx, approval.space, "to-approve.txt", whole.encode(errors="replace"), approval.session_id)
    if len(whole) > _STORED_CHARS:
        approval.text = f"{_CUT.format(_STORED_CHARS, len(whole), file.name, file.ref)}\n\n{whole[:_STORED_CHARS]}"
    return f"{_CUT.format(_CHAT_CHARS, len(whole), file.name, file.ref)}\n\n{quoted(whole[:_CHAT_CHARS])}", [file.id]


def _thread(tx: Tx, space: str, name: str) -> Thread | None:
    with tx.everywhere():
        return tx.first(Thread, space=space, name=name, newest=True)
