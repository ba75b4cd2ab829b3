"""`/v1/network`: the hosts that jobs may reach, and the connections that a session has made."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field
from sqlalchemy import func, select

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Acting, Body, Filter, Page, Paged, Served, found, page
from nightdesk.shared.base import spaces
from nightdesk.shared.base.host_patterns import Pattern, is_within
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Connection, Host, Machine, Session
from nightdesk.shared.domain.work import hosts
from nightdesk.shared.settings.main import Settings

CURRENT = Host.session_id.is_(None) | Host.session_id.in_(select(Session.id).where(Session.state.in_(LIVE)))
_WEEK, _REFUSED = 7 * 86400, 10

routes = APIRouter(tags=["network"])


class Network(BaseModel):
    mode: str = Field(description="The service's sandbox.network")
    only: list[str] = Field(description="Its sandbox.allow_hosts. If there are any, no other host is allowed")
    indexes: list[str] = Field(description="The machines' package indexes, which are allowed for downloads")
    refused: list[str] = Field(description="Hosts that were refused in the last week, and are not listed now")


class NewHost(Body):
    host: Pattern = Field(description="A name, an address, or *.example.com")
    space: str = Field(spaces.TEAM, pattern=spaces.PATTERN)
    downloads_only: bool = False


@routes.get("/network")
async def get_network(service: Served) -> Network:
    """Return the network's mode, the package indexes, and the hosts that were lately refused."""
    return await service.store.read(describe, service.settings)


def describe(tx: Tx, settings: Settings) -> Network:
    indexes = sorted({index for machine in tx.rows(Machine, owner=None) for index in machine.indexes})
    latest = func.max(Connection.last_at)
    lately = select(Connection.host).where(Connection.refused > 0, Connection.last_at > tx.now - _WEEK)
    lately = lately.where(Connection.host.not_in(select(Host.pattern).filter_by(access="open", session_id=None)))
    refused = tx.scalars(lately.group_by(Connection.host).order_by(latest.desc()).limit(_REFUSED)).all()
    sandbox = settings.sandbox
    return Network(mode=sandbox.network, only=sandbox.allow_hosts, indexes=indexes, refused=list(refused))


@routes.get("/network/hosts")
async def list_hosts(service: Served, paging: Paged, space: Filter = None) -> Page[views.Host]:
    """List the allowed hosts. A host that was allowed for one task is listed while that task is live."""
    return await service.store.read(page, Host, views.host, paging, CURRENT, *([Host.space == space] if space else []))


@routes.post("/network/hosts", status_code=201)
async def allow_host(new: NewHost, service: Served, person: Acting) -> views.Host:
    """Allow a host at once. The operator may do so for any space, and a person for their private ones."""
    audience, only = service.caller.audience, service.settings.sandbox.allow_hosts
    if audience and not (spaces.person_of(new.space) and audience.sees(new.space)):
        raise HTTPException(403, f"Only the operator's token may allow a host for {new.space}")
    if service.settings.sandbox.network == "none":
        raise HTTPException(409, 'No host can be allowed while sandbox.network is "none"')
    if only and not any(is_within(new.host, pattern) for pattern in only):
        raise HTTPException(409, f"sandbox.allow_hosts is set, and only those hosts are allowed. Add {new.host} there")
    access = "downloads" if new.downloads_only else "open"
    row = {"space": new.space, "pattern": new.host, "access": access, "allowed_by": person}
    return await service.store.write(lambda tx: views.host(tx, hosts.allow(tx, Host(**row))))


@routes.delete("/network/hosts", status_code=204)
async def remove_host(host: Annotated[Pattern, Query()], service: Served, space: Filter = spaces.TEAM) -> None:
    """Remove a host from a space's list, also for single tasks and projects, and cut its open connections."""

    def remove(tx: Tx) -> None:
        if not (rows := tx.rows(Host, space=space, pattern=host)):
            raise HTTPException(404, f"{host} is not on the list of {space}")
        for row in rows:
            hosts.remove(tx, row)

    await service.store.write(remove)


@routes.get("/sessions/{id}/connections")
async def list_connections(id: str, service: Served, paging: Paged) -> Page[views.Connection]:
    """List a session's connections, with one item for each host."""
    return await service.store.read(
        lambda tx: page(tx, Connection, views.connection, paging, Connection.session_id == found(tx, Session, id).id)
    )
