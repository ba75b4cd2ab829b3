"""`/v1/peers`, where the operator lets other agents in, and the A2A routes that those call."""

import asyncio
from importlib import import_module
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import select

from nightdesk.router.peers import registry
from nightdesk.router.web.api.grants.people import Issued
from nightdesk.router.web.deps import Body, Page, Paged, Served, bearer, operator_only, page_by_name
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Peer, Tally
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.settings.mcp import Name

PATH = "/a2a"
PeerName = Annotated[Name, Path()]

routes = APIRouter(tags=["other agents"], dependencies=[Depends(operator_only)])
open_routes = APIRouter(tags=["other agents"])


class NewPeer(Body):
    daily_usd: float | None = Field(None, ge=0, le=1e9, description="Default: unchanged, or 2")
    daily_tokens: int | None = Field(None, ge=0, le=10**15, description="Default: unchanged, or 5 million")


class PeerView(BaseModel):
    name: str
    space: str
    daily_usd: float
    daily_tokens: int
    usd: float = Field(description="Spent today")
    tokens: int = Field(description="Spent today")
    suspended: bool = Field(description="Its token is off since a restore")


def _view(tx: Tx, peer: Peer) -> PeerView:
    key = budgets.today(tx), f"person:{spaces.peer_sender(peer.name)}"
    spent = tx.get(Tally, key) or budgets.nothing_spent(*key)
    caps: dict[str, Any] = {name: getattr(peer, name) for name in ("daily_usd", "daily_tokens", "suspended")}
    return PeerView(name=peer.name, space=spaces.of_peer(peer.name), usd=spent.usd, tokens=spent.tokens, **caps)


@routes.post("/peers/{name}/token", status_code=201)
async def add_peer(name: PeerName, service: Served, new: NewPeer | None = None) -> Issued:
    """Let another agent give tasks. Its token is shown only now, and ends any that it had."""
    new = new or NewPeer()
    return Issued(name=name, token=await service.store.write(registry.add, name, new.daily_usd, new.daily_tokens))


@routes.get("/peers")
async def list_peers(service: Served, paging: Paged) -> Page[PeerView]:
    """List the peers, with their budgets and what they have spent today."""
    return await service.store.read(page_by_name, select(Peer), Peer.name, _view, paging)


@routes.delete("/peers/{name}", status_code=204)
async def remove_peer(name: PeerName, service: Served) -> None:
    """End a peer's token, and cancel its open tasks."""

    def remove(tx: Tx) -> None:
        if (peer := tx.get(Peer, name)) is None:
            raise HTTPException(404, f"There is no peer {name}")
        registry.remove(tx, peer, service.caller.name)

    await service.store.write(remove)


@open_routes.get("/.well-known/agent-card.json")
async def agent_card(request: Request, service: Served) -> dict[str, Any]:
    """Return the A2A agent card. It needs no token, and is 404 until there is a peer."""
    if not await service.store.read(lambda tx: tx.first(Peer)):
        raise HTTPException(404, "No agent may give tasks here. The operator adds one with `nightdesk peer add NAME`")
    await _load("card")
    from nightdesk.router.peers import card

    return card.build(service.settings, str(service.settings.public_url or request.base_url).rstrip("/") + PATH)


@open_routes.post(PATH)
async def agent_to_agent(request: Request, service: Served) -> Response:
    """Take an A2A request in JSON-RPC, of version 1.0 or 0.3, with a peer's token."""
    await _load("server")
    from nightdesk.router.peers import server

    return await server.Handler(service.store, service.broker, service.settings, request, bearer(request)).answer()


async def _load(module: str) -> None:
    """Import in a thread, as the SDK takes a second to load."""
    await asyncio.to_thread(import_module, f"nightdesk.router.peers.{module}")
