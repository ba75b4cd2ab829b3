"""`/v1/logins`: the service's own OAuth logins. No route returns a token."""

from fastapi import APIRouter, Depends, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from nightdesk.router.access.oauth import logins
from nightdesk.router.web.deps import Body, Page, Served, operator_only
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.db.database import Tx

routes = APIRouter(tags=["logins"], dependencies=[Depends(operator_only)])


class LoginView(BaseModel):
    name: str = Field(description="`email`, or `mcp:` and a server's name")
    problem: str | None = Field(description="Why it gives no token, as far as is known")


class Tokens(BaseModel):
    """As `nightdesk oauth login` gets them, with all that is needed to refresh them."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    access_token: str = Field(pattern="^[!-~]+$")
    authorization_server: dict[str, object]
    issued_at: float
    expires_at: float | None


class NewLogin(Body):
    target: str
    tokens: Tokens


@routes.get("/logins")
async def list_logins(service: Served) -> Page[LoginView]:
    """List the OAuth logins that the settings call for."""

    def load(tx: Tx) -> list[LoginView]:
        return [LoginView(name=name, problem=service.logins.problem(tx, name)) for name in service.logins.wanted]

    return Page(items=await service.store.read(load), more=False)


@routes.put("/logins/{name}", status_code=204)
async def put_login(name: str, new: NewLogin, service: Served) -> None:
    """Store the tokens that `nightdesk oauth login` has got."""
    await service.store.write(service.logins.put, headline(clean(name), 60), new.target, new.tokens.model_dump())


@routes.delete("/logins/{name}", status_code=204)
async def delete_login(name: str, service: Served) -> None:
    """Delete a login's tokens. The provider is not told."""
    if not await service.store.write(logins.remove, name := headline(clean(name), 60)):
        raise HTTPException(404, f"There is no login {name}")
