"""`/v1/mcp/standing`: the MCP tools that people have approved for their space from then on."""

from typing import Any

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from nightdesk.router.web.deps import Page, Paged, Served, found, page
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval
from nightdesk.shared.domain.work import approvals

routes = APIRouter(tags=["approvals"])


class Standing(BaseModel):
    id: str = Field(description="The approval's")
    space: str
    server: str
    tool: str
    approved_by: str | None
    suspended: bool = Field(description="A restore brought it back, and it counts only once it is reinstated")


def _view(_: Tx, row: Approval) -> Standing:
    return Standing(id=row.ref, space=row.space, approved_by=row.decided_by, suspended=row.suspended, **row.proposal)


@routes.get("/mcp/standing", response_model=Page[Standing])
async def list_standing(service: Served, paging: Paged) -> Page[Any]:
    """List the MCP tools that were approved with `always`."""

    def load(tx: Tx) -> Page[Any]:
        return page(tx, Approval, _view, paging, Approval.id.in_([each.id for each in approvals.standing(tx)]))

    return await service.store.read(load)


@routes.delete("/mcp/standing/{id}", status_code=204)
async def end_standing(id: str, service: Served) -> None:
    """End a standing approval, so that the tool's next call asks again. Anyone in its space may."""

    def end(tx: Tx) -> None:
        if (approval := found(tx, Approval, id)) not in approvals.standing(tx):
            raise HTTPException(409, f"{approval.ref} is not a standing approval of a tool")
        approval.always = False

    await service.store.write(end)
