"""The dependencies that routes are given, such as the service and the caller, and helpers for paging."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, HTTPException, Query
from fastapi.requests import HTTPConnection
from pydantic import AfterValidator, BaseModel, ConfigDict
from sqlalchemy import ColumnElement, Select, select
from sqlalchemy.orm import InstrumentedAttribute

from nightdesk.router.access import people, sign_in
from nightdesk.router.access.oauth.logins import Logins
from nightdesk.router.access.openings import Openings
from nightdesk.router.access.people import Caller
from nightdesk.router.access.sign_in import Visitor
from nightdesk.router.access.tokens import digest
from nightdesk.router.access.vault import Vault
from nightdesk.router.agent_files.thinkers.calls import Calls
from nightdesk.router.channels.base import Channel
from nightdesk.router.channels.forge.mirrors import Mirrors
from nightdesk.router.search.meaning.finder import Finder
from nightdesk.shared.base.broker import Broker
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Job, Thread
from nightdesk.shared.db.tx import Row
from nightdesk.shared.domain.standing import rows as standings
from nightdesk.shared.model.models import Models
from nightdesk.shared.settings.main import Settings

View = TypeVar("View", bound=BaseModel)

_ROWS_AT_ONCE = 101
_PAGE_CHARS = 8 * 2**20  # a page ends early once it has this many characters


@dataclass(frozen=True)
class Service:
    store: Store
    broker: Broker
    settings: Settings
    api_token: str
    pool_token: str | None
    model_problem: Callable[[], str | None]  # why this process can't call models yet
    vault: Vault
    logins: Logins
    channels: Mapping[str, Channel]
    thinkers: Calls
    models: Callable[[], Models | None]  # returns None until the models are loaded
    mirrors: Mirrors
    finder: Finder | None  # if an embedding model is set
    workspaces: Mapping[str, Path] = field(default_factory=dict)  # by machine, those that are this process's to write
    caller: Caller = field(default_factory=Caller)
    openings: Openings = field(default_factory=Openings)


async def served(connection: HTTPConnection) -> Service:
    """Return the service as this caller may see it. `Guard` has identified everyone who reaches `/v1`.

    An operator's store has no space filter. In its place, the audit log is told of each private space that is read.
    """
    service: Service = connection.app.state.service
    if not (caller := connection.scope.get("caller")):
        return service
    store = service.store.seen_by(caller.audience)
    if caller.is_operator:
        store = store.watched_by(partial(service.openings.record, service.store, caller, connection.scope["path"]))
    return replace(service, store=store, caller=caller)


Served = Annotated[Service, Depends(served)]


async def operator_only(service: Served) -> None:
    if not service.caller.is_operator:
        raise HTTPException(403, "Only an operator may do this")


def acting_as(caller: Caller, sender: str | None) -> str:
    if sender not in (None, caller.name) and not caller.is_operator:
        raise HTTPException(403, f"This token is {caller.name}'s. Only the operator's may name another person")
    return sender or caller.name


async def _acting(service: Served, sender: Annotated[str | None, Query(max_length=200)] = None) -> str:
    return acting_as(service.caller, sender)


Acting = Annotated[str, Depends(_acting)]


async def identify(service: Service, connection: HTTPConnection) -> Caller | None:
    if has_token(connection, service.api_token):
        return Caller()
    if token := bearer(connection):
        return await service.store.read(people.identify, digest(token))
    visitor = await visitor_of(service, connection)
    return visitor.caller if visitor else None


async def visitor_of(service: Service, connection: HTTPConnection) -> Visitor | None:
    """Return who is signed in by cookie, or None. A write must also bring the CSRF token.

    Another site can make a browser send its cookie, but can't read the page that holds that token.
    """
    cookie = connection.cookies.get(sign_in.cookie_name(connection))
    if not (visitor := await service.store.read(sign_in.identify, cookie, service.api_token) if cookie else None):
        return None
    proof = connection.headers.get(sign_in.CSRF_HEADER, "").encode()
    reads = connection.scope.get("method") in ("GET", "HEAD")
    return visitor if reads or secrets.compare_digest(proof, visitor.csrf.encode()) else None


def bearer(connection: HTTPConnection) -> str:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def has_token(connection: HTTPConnection, token: str | None) -> bool:
    return bool(token and secrets.compare_digest(bearer(connection).encode(), token.encode()))


class Body(BaseModel):
    """A request's JSON. Unknown fields and values of the wrong type are refused."""

    model_config = ConfigDict(strict=True, extra="forbid")


class Page(BaseModel, Generic[View]):
    items: list[View]
    more: bool


@dataclass(frozen=True)
class Paging:
    after: Annotated[str | None, Query(description="Start after the item with this id")] = None
    limit: Annotated[int, Query(ge=1, le=1000)] = 100


Paged = Annotated[Paging, Depends()]
Filter = Annotated[Annotated[str, AfterValidator(clean)] | None, Query()]


def matching(table: type[Row], **filters: object) -> list[ColumnElement[bool]]:
    """Return a condition for each filter that was given: a column's value, or for `thread` a thread's name."""
    return [
        table.__table__.c.thread_id.in_(Thread.named(str(value))) if name == "thread" else getattr(table, name) == value
        for name, value in filters.items()
        if value is not None
    ]


def page(
    tx: Tx, table: type[Row], view: Callable[[Tx, Row], View], paging: Paging, *where: ColumnElement[bool]
) -> Page[Any]:
    after = table.number_of(paging.after) if paging.after else 0
    if after is None:
        raise HTTPException(422, f"after: must be an id such as {table.ref_of(41)}")
    items, size = list[View](), 0
    while True:
        wanted = min(_ROWS_AT_ONCE, paging.limit + 1 - len(items))
        rows = tx.scalars(select(table).where(table.id > after, *where).order_by(table.id).limit(wanted)).all()
        standings.read_ahead(tx, rows)
        for row in rows:
            if len(items) == paging.limit or size > _PAGE_CHARS:
                return Page(items=items, more=True)
            items.append(item := view(tx, row))
            after, size = row.id, size + len(item.model_dump_json())
        if len(rows) < wanted:
            return Page(items=items, more=False)


def page_by_name(
    tx: Tx, query: Select[Any], name: InstrumentedAttribute[str], view: Callable[[Tx, Any], View], paging: Paging
) -> Page[Any]:
    rows = tx.scalars(query.where(name > (paging.after or "")).order_by(name).limit(paging.limit + 1)).all()
    return Page(items=[view(tx, row) for row in rows[: paging.limit]], more=len(rows) > paging.limit)


def found(tx: Tx, table: type[Row], ref: str) -> Row:
    """Return the row with this id, such as `s7`, or answer 404."""
    row = tx.find(table, ref)
    if row is None:
        raise HTTPException(404, f"There is no {table.__name__.lower()} {headline(clean(ref), 40)}")
    return row


async def job_ended(service: Service, number: int, seconds: float, late: str) -> None:
    """Wait for a job that a route gave a machine, or answer 504 with the text `late`."""
    deadline = time.monotonic() + seconds
    with service.broker.subscribe(Job.ref_of(number)) as wakeup:
        while await service.store.read(lambda tx: tx.get_one(Job, number).state) == "open":
            if time.monotonic() > deadline:
                raise HTTPException(504, late)
            await wakeup.next(1)
