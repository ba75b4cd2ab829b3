"""Stored rows as the API and the channels show them."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from nightdesk.shared.db import schema
from nightdesk.shared.db.database import Tx
from nightdesk.shared.domain.work import sessions
from nightdesk.shared.model.replies import calls_of


class Trigger(BaseModel):
    id: str
    source: str
    kind: str
    thread: str
    space: str
    sender: str
    role: schema.SenderRole
    text: str
    addressed: bool
    state: schema.TriggerState
    reason: str | None = Field(description="The rule that dropped it, or why it is in its state")
    session: str | None
    ts: datetime


class File(BaseModel):
    id: str
    name: str
    size: int
    url: str


class Message(BaseModel):
    id: str
    source: str
    thread: str
    space: str
    text: str
    triggers: list[str] = Field(description="The triggers that it answers")
    session: str | None
    files: list[File]
    state: schema.MessageState
    error: str | None = Field(description="Why the last try to deliver it failed")
    ts: datetime


class Session(BaseModel):
    id: str
    space: str
    parent: str | None = Field(description="The session that forked it")
    requester: str
    brief: str
    threads: list[str]
    speculative: bool
    machine: str | None
    state: schema.SessionState
    question: str | None = Field(description="What it is waiting for a person to answer")
    waiting_for: str | None = Field(
        description="What only a person can give it: an answer, an approval, budget, review"
    )
    result: str | None
    ts: datetime


class Step(BaseModel):
    id: str
    trajectory: str
    type: schema.StepType
    ts: datetime
    source: str
    content: str


class Machine(BaseModel):
    name: str
    owner: str | None = Field(description="Null for a machine of the shared pool")
    state: Literal["unpaired", "online", "offline", "revoked"]
    online: bool
    system: str | None
    sandbox: str | None
    workspace: str | None
    folders: list[str]
    commands: list[str]


class Approval(BaseModel):
    id: str
    space: str
    thread: str
    session: str | None
    approver: str
    kind: str = Field(description="share, job, draft, pull, merge, host or tool")
    always: bool = Field(description="It was approved for its space from then on")
    summary: str
    text: str = Field(description="Exactly what would be posted or run")
    state: schema.ApprovalState
    expires: datetime


class Host(BaseModel):
    id: str
    host: str
    space: str
    downloads_only: bool
    session: str | None = Field(description="The one task that it is allowed for")
    project: str | None = Field(description="The one workspace or repository that it is allowed for")
    allowed_by: str | None = Field(description="Null if that project's setup used it")
    suspended: bool = Field(description="It is off since a restore, until `nightdesk reinstate`")
    ts: datetime


class Connection(BaseModel):
    id: str
    host: str
    allowed: int
    refused: int
    approval: str | None
    ts: datetime = Field(description="Of the last one")


def host(tx: Tx, row: schema.Host) -> Host:
    return Host(
        id=row.ref,
        host=row.pattern,
        space=row.space,
        downloads_only=row.access == "downloads",
        session=_session_ref(row.session_id),
        project=row.project,
        allowed_by=row.allowed_by,
        suspended=row.suspended,
        ts=_time(row.created_at),
    )


def connection(tx: Tx, row: schema.Connection) -> Connection:
    asked = schema.Approval.ref_of(row.approval_id) if row.approval_id else None
    counts = {"allowed": row.allowed, "refused": row.refused}
    return Connection(id=row.ref, host=row.host, **counts, approval=asked, ts=_time(row.last_at))


def approval(tx: Tx, row: schema.Approval) -> Approval:
    return Approval(
        id=row.ref,
        space=row.space,
        thread=row.thread.name,
        session=_session_ref(row.session_id),
        approver=row.approver,
        kind=row.kind,
        always=row.always,
        summary=row.summary,
        text=row.text,
        state=row.state,
        expires=_time(row.expires_at),
    )


def machine(tx: Tx, row: schema.Machine) -> Machine:
    online = row.online(tx.now)
    return Machine(
        name=row.id,
        owner=row.owner,
        state="revoked" if row.revoked else "online" if online else "offline" if row.journal else "unpaired",
        online=online,
        system=row.system,
        sandbox=row.sandbox,
        workspace=row.workspace,
        folders=row.folders,
        commands=row.commands,
    )


def trigger(tx: Tx, row: schema.Trigger) -> Trigger:
    return Trigger(
        id=row.ref,
        source=row.source,
        kind=row.kind,
        thread=row.thread.name,
        space=row.space,
        sender=row.sender,
        role=row.role,
        text=row.text,
        addressed=row.addressed,
        state=row.state,
        reason=row.reason,
        session=_session_ref(row.session_id),
        ts=_time(row.created_at),
    )


def file(tx: Tx, number: int) -> File:
    row = tx.get_one(schema.File, number)
    return File(id=row.ref, name=row.name, size=row.size, url=f"/v1/files/{row.ref}")


def message(tx: Tx, row: schema.Message) -> Message:
    return Message(
        id=row.ref,
        source=row.thread.source,
        thread=row.thread.name,
        space=row.space,
        text=row.text,
        triggers=[schema.Trigger.ref_of(number) for number in row.triggers],
        session=_session_ref(row.session_id),
        files=[file(tx, number) for number in row.files],
        state=row.state,
        error=row.error,
        ts=_time(row.created_at),
    )


def session(tx: Tx, row: schema.Session) -> Session:
    return Session(
        id=row.ref,
        space=row.space,
        parent=_session_ref(row.parent_id),
        requester=row.requester,
        brief=row.brief,
        threads=[link.thread.name for link in row.links],
        speculative=row.speculative,
        machine=row.machine_id,
        state=row.state,
        question=row.question,
        waiting_for=sessions.waiting_for(tx, row),
        result=row.result,
        ts=_time(row.created_at),
    )


def step(tx: Tx, row: schema.Step) -> Step:
    calls = [f"{call.name}({call.arguments})" for call in calls_of(row.data)] if row.type == "reply" else []
    content = "\n".join(part for part in (row.content, *calls) if part)
    return Step(
        id=row.ref,
        trajectory=row.owner_id,
        type=row.type,
        ts=_time(row.created_at),
        source=row.source,
        content=content,
    )


def _session_ref(number: int | None) -> str | None:
    return schema.Session.ref_of(number) if number else None


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
