"""`/v1/memories`: the agent's memories, for people to read and correct."""

from datetime import datetime

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Acting, Body, Filter, Page, Paged, Served, found, matching, page
from nightdesk.shared.base import spaces
from nightdesk.shared.db import schema
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import MemoryKind
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.team import memories
from nightdesk.shared.domain.work.messages import API

routes = APIRouter(tags=["memories"])


class Memory(BaseModel):
    id: str
    space: str
    kind: MemoryKind
    text: str
    source: str = Field(description="The trigger or session that gave rise to it, or `api`")
    person: str = Field(description="Whose words or work that was")
    ts: datetime = Field(description="When it was last changed")
    replaced_by: str | None = Field(description="The memory that contradicts it. Models no longer see this one")


class NewMemory(Body):
    text: str = Field(min_length=1, max_length=memories.LONGEST)
    kind: MemoryKind = "fact"
    space: str = Field(spaces.TEAM, pattern=spaces.PATTERN)
    replaces: str | None = Field(None, max_length=40, description="A memory of that space which it contradicts")


class Edit(Body):
    text: str | None = Field(None, min_length=1, max_length=memories.LONGEST)
    kind: MemoryKind | None = None


@routes.get("/memories")
async def list_memories(
    service: Served, paging: Paged, space: Filter = None, kind: MemoryKind | None = None
) -> Page[Memory]:
    """List the memories of your spaces."""
    where = ~schema.Memory.forgotten, *matching(schema.Memory, kind=kind, space=space)
    return await service.store.read(page, schema.Memory, _view, paging, *where)


@routes.post("/memories", status_code=201)
async def add_memory(new: NewMemory, service: Served, person: Acting) -> Memory:
    """Add a memory. A repeat returns the memory that is already there."""
    if service.caller.audience and not service.caller.audience.sees(new.space):
        raise HTTPException(403, f"{person} may add memories only to their own spaces")

    def add(tx: Tx) -> Memory:
        if (old := _kept(tx, new.replaces) if new.replaces else None) and old.space != new.space:
            raise HTTPException(422, f"{old.ref} is in {old.space}, so only a memory there can replace it")
        memory = memories.add(tx, new.space, new.kind, new.text, source=API, person=person, replaces=old)
        if old or memory.created_at == tx.now:  # or it is a repeat
            audit.record(tx, "memory-added", memory.ref, by=person, space=memory.space, replaces=old and old.ref)
        return _view(tx, memory)

    return await service.store.write(add)


@routes.get("/memories/{id}")
async def get_memory(id: str, service: Served) -> Memory:
    """Return a memory, with its space and source."""
    return await service.store.read(lambda tx: _view(tx, _kept(tx, id)))


@routes.patch("/memories/{id}")
async def edit_memory(id: str, edit: Edit, service: Served, person: Acting) -> Memory:
    """Change a memory's text or kind. Whoever edits it becomes its source, and one that was replaced holds again."""
    if not (edit.text or edit.kind):
        raise HTTPException(422, "Give a new text or kind")

    def change(tx: Tx) -> Memory:
        memory = memories.edit(tx, _kept(tx, id), text=edit.text, kind=edit.kind, source=API, person=person)
        audit.record(tx, "memory-changed", memory.ref, by=person, space=memory.space)
        return _view(tx, memory)

    return await service.store.write(change)


@routes.delete("/memories/{id}", status_code=204)
async def delete_memory(id: str, service: Served) -> None:
    """Erase a memory's text. Steps and conversations that hold the same words stay as they are."""

    def forget(tx: Tx) -> None:
        memories.forget(tx, memory := _kept(tx, id))
        audit.record(tx, "memory-forgotten", memory.ref, space=memory.space)

    await service.store.write(forget)


def _kept(tx: Tx, ref: str) -> schema.Memory:
    if (memory := found(tx, schema.Memory, ref)).forgotten:
        raise HTTPException(404, f"{memory.ref} has been deleted")
    return memory


def _view(tx: Tx, row: schema.Memory) -> Memory:
    replaced_by = schema.Memory.ref_of(row.replaced_by) if row.replaced_by else None
    return views.of(Memory, row, ts=views.utc(row.updated_at), replaced_by=replaced_by)
