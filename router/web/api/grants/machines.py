"""`/v1/machines`: adding, listing and revoking machines; and the daemon itself, as a download."""

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel, Field
from sqlalchemy import Select, select

from nightdesk.daemon.protocol import frames
from nightdesk.router.access.people import Caller
from nightdesk.router.machines import pairing, zipapp
from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Body, Page, Paged, Served, acting_as, page_by_name
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Machine

routes = APIRouter(tags=["machines"])
open_routes = APIRouter(tags=["machines"])


class NewMachine(Body):
    name: str = Field(pattern=pairing.NAME)
    owner: str = Field(pattern=r"^[^\s\x00]{1,200}$", description="Serves this sender, in the space private:OWNER")


class Invitation(BaseModel):
    code: str
    seconds: int = Field(description="How long the code lasts")
    url: str | None = Field(description="The service's public_url")


@routes.post("/machines", status_code=201)
async def add_machine(new: NewMachine, service: Served) -> Invitation:
    """Make a one-time code that pairs a personal machine."""
    code = await service.store.write(pairing.invite, new.name, acting_as(service.caller, new.owner))
    url = service.settings.public_url
    return Invitation(code=code, seconds=pairing.CODE_SECONDS, url=str(url).rstrip("/") if url else None)


@routes.get("/machines")
async def list_machines(service: Served, paging: Paged) -> Page[views.Machine]:
    """List machines by name, which is also what `after` takes."""
    return await service.store.read(page_by_name, visible_to(service.caller), Machine.id, views.machine, paging)


def visible_to(caller: Caller) -> Select[Machine]:
    own = Machine.owner.is_(None) | (Machine.owner == caller.name)
    return select(Machine) if caller.is_operator else select(Machine).where(own)


def unrevoked(tx: Tx, caller: Caller) -> list[views.Machine]:
    return [
        views.machine(tx, row) for row in tx.scalars(visible_to(caller).where(~Machine.revoked).order_by(Machine.id))
    ]


@routes.post("/machines/{name}/revoke")
async def revoke_machine(name: str, service: Served) -> views.Machine:
    """Cut a personal machine off at once, and fail its sessions."""

    def revoke(tx: Tx) -> views.Machine:
        if (machine := tx.scalars(visible_to(service.caller).where(Machine.id == name)).first()) is None:
            raise HTTPException(404, f"There is no machine {headline(clean(name), 64)}")
        if machine.owner is None:
            raise HTTPException(409, f"{name} is a pool machine. Stop its daemon, or change daemon.pool_token")
        pairing.revoke(tx, machine)
        return views.machine(tx, machine)

    return await service.store.write(revoke)


@open_routes.get(frames.ZIPAPP_PATH, response_class=Response)
def download_daemon() -> Response:
    """Download the daemon as one file. It holds no secret, so this needs no token."""
    return Response(zipapp.build(), media_type="application/octet-stream")
