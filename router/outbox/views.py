"""Stored rows as the API and the channels show them."""

from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field

from nightdesk.shared.db import schema
from nightdesk.shared.db.database import Tx
from nightdesk.shared.domain.standing import base, rows, sessions
from nightdesk.shared.model.replies import calls_of

View = TypeVar("View", bound=BaseModel)


class Standing(BaseModel):
    """How something stands now, in the words that the dashboard shows."""

    code: str = Field(description="A short name for programs, such as `machine` or `halted`")
    label: str
    tone: base.Tone = Field(description="`waiting` if it is held up, and `running` if it goes on by itself")
    detail: str = Field(description="Why, and what to do about it. It may be empty")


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
    standing: Standing
    dismissed: bool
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
    standing: Standing
    dismissed: bool
    ts: datetime


class Session(BaseModel):
    id: str
    space: str
    parent: str | None = Field(description="The session that forked it")
    requester: str
    brief: str
    threads: list[str]
    speculative: bool
    investigating: bool
    machine: str | None
    agent: str | None = Field(description="The other agent that does the work, in place of a Worker")
    state: schema.SessionState
    question: str | None = Field(description="What it is waiting for a person to answer")
    waiting_for: str | None = Field(description="What it needs from a person: an answer, an approval, budget, review")
    standing: Standing
    dismissed: bool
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
    last_seen: datetime | None = Field(description="Now, if it is online. Null if it never was")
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


def of(view: type[View], row: Any, **others: object) -> View:
    """Return the row as `view`. A field that is not in `others` is the row's attribute of that name."""
    return view(**{name: others[name] if name in others else _field(row, name) for name in view.model_fields})


def _field(row: Any, name: str) -> object:
    match name:
        case "id":
            return row.ref
        case "ts":
            return utc(row.created_at)
        case "thread":
            return row.thread.name
        case "session" | "parent":
            return schema.Session.ref_of(number) if (number := getattr(row, f"{name}_id")) else None
    return getattr(row, name)


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def host(tx: Tx, row: schema.Host) -> Host:
    return of(Host, row, host=row.pattern, downloads_only=row.access == "downloads")


def connection(tx: Tx, row: schema.Connection) -> Connection:
    asked = schema.Approval.ref_of(row.approval_id) if row.approval_id else None
    return of(Connection, row, approval=asked, ts=utc(row.last_at))


def approval(tx: Tx, row: schema.Approval) -> Approval:
    return of(Approval, row, expires=utc(row.expires_at))


def machine(tx: Tx, row: schema.Machine) -> Machine:
    online = row.online(tx.now)
    state = "revoked" if row.revoked else "online" if online else "offline" if row.journal else "unpaired"
    last_seen = utc(min(row.online_until, tx.now)) if row.online_until else None
    return of(Machine, row, name=row.id, state=state, online=online, last_seen=last_seen)


def standing(tx: Tx, row: schema.Session | schema.Trigger | schema.Message) -> Standing:
    return of(Standing, rows.of(tx, row))


def trigger(tx: Tx, row: schema.Trigger) -> Trigger:
    return of(Trigger, row, standing=standing(tx, row))


def file(tx: Tx, number: int) -> File:
    row = tx.get_one(schema.File, number)
    return of(File, row, url=f"/v1/files/{row.ref}")


def message(tx: Tx, row: schema.Message) -> Message:
    answered, files = list(map(schema.Trigger.ref_of, row.triggers)), [file(tx, number) for number in row.files]
    return of(Message, row, source=row.thread.source, triggers=answered, files=files, standing=standing(tx, row))


def session(tx: Tx, row: schema.Session) -> Session:
    threads, facts = [link.thread.name for link in row.links], sessions.facts_about(tx, row)
    stands, waiting_for = of(Standing, sessions.derive(tx, row, facts)), sessions.waiting_for(row, facts)
    return of(Session, row, threads=threads, machine=row.machine_id, waiting_for=waiting_for, standing=stands)


def step(tx: Tx, row: schema.Step) -> Step:
    calls = [f"{call.name}({call.arguments})" for call in calls_of(row.data)] if row.type == "reply" else []
    return of(Step, row, trajectory=row.owner_id, content="\n".join(filter(None, [row.content, *calls])))
