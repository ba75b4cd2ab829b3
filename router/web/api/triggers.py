"""`/v1/triggers` and `/v1/chat`: sending the agent a trigger, and seeing what became of it."""

import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Request
from pydantic import AfterValidator, BaseModel, Field, field_validator

from nightdesk.router.intake import chat, pipeline, release
from nightdesk.router.intake.incoming import MAX_FILES_BYTES, MAX_TEXT_CHARS, Attachment, Incoming
from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Acting, Body, Filter, Page, Paged, Served, acting_as, found, matching, page
from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import clean
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import SenderRole, Trigger, TriggerState
from nightdesk.shared.domain.standing.triggers import IS_HELD
from nightdesk.shared.domain.work.messages import API
from nightdesk.shared.model.tools import Text
from nightdesk.shared.tracing import spans

Name = Annotated[Text, Field(max_length=200)]
Kind = Literal["message", "ci", "alert", "reminder", "echo", "join", "reaction", "link_preview", "auto_reply", "bounce"]

MAX_FILES = 20
MAX_BODY_BYTES = 28 * 2**20  # the files in base64, and the rest

routes = APIRouter(tags=["triggers"])


class _Cleaned(Body):
    @field_validator("*", mode="before")
    @classmethod
    def _clean(cls, value: object) -> object:
        return clean(value) if isinstance(value, str) else value


class NewFile(_Cleaned):
    name: Name = Field(description="An image is known by its ending, such as .png")
    content: bytes = Field(description="In base64", json_schema_extra={"format": "byte"})

    @field_validator("content", mode="before")
    @classmethod
    def _decode(cls, value: object) -> bytes:
        try:
            if isinstance(value, str):
                return base64.b64decode(value.replace("\r", "").replace("\n", ""), validate=True)
        except ValueError:
            pass
        raise ValueError("must be the file's bytes in base64")


def _within_limit(files: list[NewFile]) -> list[NewFile]:
    if sum(len(file.content) for file in files) > MAX_FILES_BYTES:
        raise ValueError(f"are over the limit of {MAX_FILES_BYTES // 2**20} MiB in all")
    return files


Files = Annotated[
    list[NewFile], Field(max_length=MAX_FILES, description="20 MiB in all"), AfterValidator(_within_limit)
]


class NewTrigger(_Cleaned):
    thread: Name
    text: Text = Field(max_length=MAX_TEXT_CHARS)
    sender: Name | None = None
    key: Name | None = Field(None, description="A trigger with a key that you have used before is not stored again")
    addressed: bool = Field(True, description="False for talk that the agent only overhears")
    space: str = Field(spaces.TEAM, pattern=spaces.PATTERN)
    role: SenderRole = "member"
    kind: Kind = "message"
    room: Name | None = Field(None, description="Groups threads; a new thread's Worker sees the room's latest")
    status: Literal["success", "failure", "skipped", "cancelled", "queued", "running"] | None = Field(
        None, description="Of a CI run"
    )
    files: Files = Field([])


class ChatMessage(_Cleaned):
    text: Text = Field(max_length=MAX_TEXT_CHARS)
    space: str = Field(spaces.TEAM, pattern=spaces.PATTERN)
    reply_to: Name | None = Field(None, description="A message, trigger or session of that space, such as m12 or s3")
    conversation: Name = Field(chat.ROOM, description="Its threads have this name, or begin with it and a slash")
    key: Name | None = Field(None, description="A message with a key that you have used before is not stored again")
    files: Files = Field([])


class Accepted(BaseModel):
    id: str
    duplicate: bool


class Placed(Accepted):
    thread: str = Field(description="Where its answers come")


@routes.post("/triggers", status_code=202)
async def post_trigger(new: NewTrigger, service: Served, request: Request) -> Accepted:
    """Store a trigger, and only then answer 202 with `id` and `duplicate`."""
    caller = service.caller
    if caller.audience and (new.role != "member" or not caller.audience.sees(new.space)):
        raise HTTPException(403, f"{caller.name} may speak only as a member, and only in their own spaces")
    mine: dict[str, Any] = {"sender": acting_as(caller, new.sender), "key": new.key and f"{caller.name}:{new.key}"}
    mine["files"] = [Attachment(file.name, file.content) for file in new.files]
    mine["trace"] = spans.of_traceparent(request.headers.get("traceparent"))
    incoming = Incoming(source=API, room_name=new.room, **new.model_dump() | mine)
    # The operator can name any sender, so a limit on the members and bots that it relays would hold nobody back.
    limit: pipeline.Limit | None = None if caller.is_operator and new.role != "outsider" else "refuse"
    store = service.store.planned(pipeline.plan(incoming, limit=limit, settings=service.settings))
    store = store.watched_by(None)  # the answer shows nothing of the space
    trigger, duplicate = await store.write(pipeline.accept, incoming, service.settings, limit=limit)
    return Accepted(id=trigger.ref, duplicate=duplicate)


@routes.post("/chat", status_code=202)
async def post_to_chat(new: ChatMessage, service: Served, person: Acting) -> Placed:
    """Write in a flat chat. A new message goes to the Router, and one with `reply_to` straight to that task."""
    caller = service.caller
    if caller.audience and not caller.audience.sees(new.space):
        raise HTTPException(403, f"{caller.name} may speak only in their own spaces")
    key, files = new.key and f"{caller.name}:{new.key}", [Attachment(file.name, file.content) for file in new.files]
    incoming = Incoming(API, new.space, new.conversation, person, "member", new.text, True, key=key, files=files)

    def place(tx: Tx) -> Placed:
        limit: pipeline.Limit | None = None if caller.is_operator else "refuse"
        trigger, duplicate = chat.accept(tx, incoming, new.reply_to, service.settings, limit)
        return Placed(id=trigger.ref, duplicate=duplicate, thread=trigger.thread.name)

    return await service.store.write(place)


@routes.get("/triggers")
async def list_triggers(
    service: Served,
    paging: Paged,
    thread: Filter = None,
    state: TriggerState | None = None,
    reason: Filter = None,
    held: bool = False,
) -> Page[views.Trigger]:
    """List triggers, with what became of each. With `held`, only outsiders' messages that wait for a member."""
    where = [*matching(Trigger, state=state, reason=reason, thread=thread), *([IS_HELD] if held else [])]
    return await service.store.read(page, Trigger, views.trigger, paging, *where)


@routes.get("/triggers/{id}")
async def get_trigger(id: str, service: Served) -> views.Trigger:
    """Return a trigger, with its `state` and `reason`."""
    return await service.store.read(lambda tx: views.trigger(tx, found(tx, Trigger, id)))


@routes.post("/triggers/{id}/release", status_code=202)
async def release_trigger(id: str, service: Served, person: Acting) -> Accepted:
    """Pass an outsider's message on as a member's own request: where it was held, or else in the team's space."""

    def pass_on(tx: Tx) -> Accepted:
        request = release.as_request(tx, found(tx, Trigger, id).ref, person, None)
        trigger, duplicate = pipeline.accept(tx, request, service.settings)
        return Accepted(id=trigger.ref, duplicate=duplicate)

    return await service.store.write(pass_on)
