"""`/v1/audit`: reading and exporting the audit log. No route changes it."""

import csv
import io
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse
from pydantic import AwareDatetime, BaseModel, Field
from sqlalchemy import ColumnElement

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Filter, Page, Paged, Paging, Served, Service, matching, operator_only, page
from nightdesk.shared.base.text import json_line
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import AuditEntry
from nightdesk.shared.domain.history.audit import Action

_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_AT_ONCE = 1000

routes = APIRouter(tags=["audit"], dependencies=[Depends(operator_only)])


class Entry(BaseModel):
    id: str
    ts: datetime
    actor: str = Field(description="A person, `operator` for the operator's token, or `service`")
    action: str  # entries are kept for good, so an older version may have written one that `Action` lacks
    subject: str | None = Field(description="The id or name of what was acted on")
    acting_as: str | None = Field(description="Whom an operator spoke for")
    via: str = Field(description="`dashboard`, `api`, `command`, `machine`, `service`, or a channel")
    space: str | None
    detail: dict[str, Any]


@dataclass(frozen=True)
class Wanted:
    action: Action | None = None
    actor: Filter = None  # also finds what an operator did in this name
    subject: Filter = None
    since: Annotated[AwareDatetime | None, Query()] = None
    until: Annotated[AwareDatetime | None, Query()] = None

    @property
    def conditions(self) -> list[ColumnElement[bool]]:
        where = matching(AuditEntry, action=self.action, subject=self.subject)
        if self.actor:
            where.append((AuditEntry.actor == self.actor) | (AuditEntry.acting_as == self.actor))
        if self.since:
            where.append(AuditEntry.created_at >= self.since.timestamp())
        if self.until:
            where.append(AuditEntry.created_at < self.until.timestamp())
        return where


@routes.get("/audit")
async def list_entries(service: Served, paging: Paged, wanted: Annotated[Wanted, Depends()]) -> Page[Entry]:
    """List the audit log's entries."""
    return await service.store.read(page, AuditEntry, _view, paging, *wanted.conditions)


@routes.get("/audit/export", response_class=StreamingResponse)
async def export_entries(
    service: Served, wanted: Annotated[Wanted, Depends()], format: Literal["jsonl", "csv"] = "jsonl"
) -> StreamingResponse:
    """Download all the entries that match, as JSON lines or CSV."""
    headers = {"Content-Disposition": f'attachment; filename="nightdesk-audit.{format}"', "Cache-Control": "no-store"}
    return StreamingResponse(_export(service, wanted, format), media_type=_TYPES[format], headers=headers)


def _view(_: Tx, row: AuditEntry) -> Entry:
    return views.of(Entry, row)


async def _export(service: Service, wanted: Wanted, format: str) -> AsyncIterator[str]:
    if format == "csv":
        yield _csv([Entry.model_fields])
    paging: Paging | None = Paging(limit=_AT_ONCE)
    while paging:
        text, paging = await service.store.read(_part, wanted, format, paging)
        yield text


def _part(tx: Tx, wanted: Wanted, format: str, paging: Paging) -> tuple[str, Paging | None]:
    found = page(tx, AuditEntry, _view, paging, *wanted.conditions)
    entries = [entry.model_dump(mode="json") for entry in found.items]
    text = _csv(each.values() for each in entries) if format == "csv" else "".join(f"{json_line(e)}\n" for e in entries)
    return text, Paging(entries[-1]["id"], _AT_ONCE) if found.more else None


def _csv(rows: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := io.StringIO()).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    """Return a value as text. A spreadsheet would run one that starts like a formula."""
    text = json_line(value) if isinstance(value, dict) else value or ""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
