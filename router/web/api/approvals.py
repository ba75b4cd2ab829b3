"""`/v1/approvals`: deciding the actions that wait for approval. `/v1/mcp/standing`: the tools approved for good."""

from typing import Any, Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Acting, Page, Paged, Served, found, matching, page
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, ApprovalState
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import approvals

routes = APIRouter(tags=["approvals"])


class Standing(BaseModel):
    id: str = Field(description="The approval's")
    space: str
    server: str
    tool: str
    approved_by: str | None
    suspended: bool = Field(description="A restore brought it back, and it counts only once it is reinstated")


@routes.get("/approvals")
async def list_approvals(service: Served, paging: Paged, state: ApprovalState | None = None) -> Page[views.Approval]:
    """List requests for approval, whether open or decided."""
    return await service.store.read(page, Approval, views.approval, paging, *matching(Approval, state=state))


@routes.get("/approvals/{id}")
async def get_approval(id: str, service: Served) -> views.Approval:
    """Return what an approval asks for, and its state."""
    return await service.store.read(lambda tx: views.approval(tx, found(tx, Approval, id)))


@routes.post("/approvals/{id}/{decision}")
async def decide(
    id: str, decision: Literal["approve", "deny"], service: Served, person: Acting, always: bool = False
) -> views.Approval:
    """Decide an approval that waits for you. `always` allows a host or a tool in its space from then on."""
    always = always and decision == "approve"

    def settle(tx: Tx) -> views.Approval:
        approval = found(tx, Approval, id)
        if refusal := approvals.refusal(tx, approval, person, approve=decision == "approve", always=always):
            raise HTTPException(409 if approval.approver in (person, approvals.ANY_MEMBER) else 403, refusal)
        approvals.decide(tx, approval, "approved" if decision == "approve" else "denied", by=person, always=always)
        return views.approval(tx, approval)

    return await service.store.write(settle)


def _standing(_: Tx, row: Approval) -> Standing:
    return views.of(Standing, row, approved_by=row.decided_by, **row.proposal)


@routes.get("/mcp/standing")
async def list_standing(service: Served, paging: Paged) -> Page[Standing]:
    """List the MCP tools that were approved with `always`."""

    def load(tx: Tx) -> Page[Any]:
        return page(tx, Approval, _standing, paging, Approval.id.in_([each.id for each in approvals.standing(tx)]))

    return await service.store.read(load)


@routes.delete("/mcp/standing/{id}", status_code=204)
async def end_standing(id: str, service: Served) -> None:
    """End a standing approval, so that the tool's next call asks again. Anyone in its space may."""

    def end(tx: Tx) -> None:
        if (approval := found(tx, Approval, id)) not in approvals.standing(tx):
            raise HTTPException(409, f"{approval.ref} is not a standing approval of a tool")
        audit.record(tx, "approval-ended", approval.ref, space=approval.space)
        approval.always = False

    await service.store.write(end)
