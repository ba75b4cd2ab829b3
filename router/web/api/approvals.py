"""`/v1/approvals`: listing and deciding the actions that wait for a person's approval."""

from typing import Any, Literal

from fastapi import APIRouter, HTTPException

from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Acting, Page, Paged, Served, found, page
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, ApprovalState
from nightdesk.shared.domain.work import approvals

routes = APIRouter(tags=["approvals"])


@routes.get("/approvals", response_model=Page[views.Approval])
async def list_approvals(service: Served, paging: Paged, state: ApprovalState | None = None) -> Page[Any]:
    return await service.store.read(
        page, Approval, views.approval, paging, *([Approval.state == state] if state else [])
    )


@routes.get("/approvals/{id}")
async def get_approval(id: str, service: Served) -> views.Approval:
    return await service.store.read(lambda tx: views.approval(tx, found(tx, Approval, id)))


@routes.post("/approvals/{id}/{decision}")
async def decide(
    id: str, decision: Literal["approve", "deny"], service: Served, person: Acting, always: bool = False
) -> views.Approval:
    """Approve or deny, once, as the `approver`. `always` approves a host or a tool for its space from then on."""
    always = always and decision == "approve"

    def settle(tx: Tx) -> views.Approval:
        approval = found(tx, Approval, id)
        if refusal := approvals.refusal(tx, approval, person, approve=decision == "approve", always=always):
            raise HTTPException(409 if approval.approver in (person, approvals.ANY_MEMBER) else 403, refusal)
        approvals.decide(tx, approval, "approved" if decision == "approve" else "denied", by=person, always=always)
        return views.approval(tx, approval)

    return await service.store.write(settle)
