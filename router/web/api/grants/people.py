"""`/v1/people` and `/v1/secrets`: the tokens and secrets that the operator grants."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Path
from pydantic import BaseModel, Field, ValidationInfo, field_validator
from sqlalchemy import select

from nightdesk.router.access import masking, people, vault
from nightdesk.router.outbox import views
from nightdesk.router.web.deps import Body, Page, Paged, Served, operator_only, page_by_name
from nightdesk.shared.base.host_patterns import Pattern
from nightdesk.shared.base.text import clean
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Person, Secret
from nightdesk.shared.settings.main import PERSON

PersonName = Annotated[str, Path(pattern=PERSON)]
SecretName = Annotated[str, Path(pattern=r"^[A-Z][A-Z0-9_]{0,63}$")]

routes = APIRouter(tags=["people and secrets"], dependencies=[Depends(operator_only)])


class NewToken(Body):
    spaces: list[Annotated[str, Field(pattern=r"^private:[^\s\x00]{1,200}$")]] | None = Field(
        None, description="Private spaces, besides their own, that they belong to. Default: unchanged"
    )
    replace: bool = Field(True, description="False: refuse if they have a token")


class Issued(BaseModel):
    name: str
    token: str


class PersonView(BaseModel):
    name: str
    spaces: list[str]
    revoked: bool
    token: bool = Field(description="They have one. If they sign on, it holds only while that does")
    sign_on: Literal["member", "operator", "ended", "refused"] | None = Field(
        description="Their role by single sign-on; `ended` until they sign on again; `refused` if the provider said "
        "no, which ends all their access; null if they never signed on"
    )


def person_view(tx: Tx, row: Person) -> PersonView:
    sign_on = (people.role_of(tx, row) or ("refused" if row.turned_away else "ended")) if row.account else None
    return views.of(PersonView, row, token=bool(row.token_hash), sign_on=sign_on)


class NewSecret(Body):
    value: str = Field(max_length=16_000)
    spaces: list[Annotated[str, Field(pattern=r"^(team|private:[^\s\x00]{1,200})$")]] = Field(min_length=1)
    hosts: list[Pattern] = Field(
        [], max_length=100, description="If any: jobs get a placeholder, and the proxy sends the value only to these"
    )
    investigate: bool = Field(False, description="It can only read, so investigations in its spaces get it too")
    replace: bool = Field(True, description="False: refuse if a secret has this name")

    @field_validator("value")
    @classmethod
    def _can_be_masked(cls, value: str) -> str:
        if len("".join(value.split())) < masking.SHORTEST or clean(value) != value:
            raise ValueError(f"must be text of at least {masking.SHORTEST} characters, so that it can be masked")
        return value

    @field_validator("hosts")
    @classmethod
    def _fits_a_header(cls, hosts: list[str], info: ValidationInfo) -> list[str]:
        value = info.data.get("value", "")
        if hosts and not (value.isprintable() and value == value.strip()):
            raise ValueError("a secret with hosts goes into a header, so it must be one line with no space at its ends")
        return hosts


class SecretView(BaseModel):
    name: str
    spaces: list[str]
    hosts: list[str]
    investigate: bool


@routes.post("/people/{name}/token", status_code=201)
async def issue_token(name: PersonName, service: Served, new: NewToken | None = None) -> Issued:
    """Issue a token, adding the person if they are new. It is shown only now, and ends any that they had."""
    if name == people.OPERATOR:
        raise HTTPException(422, f"name: {name} is the name of the operator's own token")

    def issue(tx: Tx, new: NewToken) -> str:
        if not new.replace and (person := tx.get(Person, name)) and person.token_hash:
            raise HTTPException(409, f"{name} has a token already, which a new one would end")
        return people.issue(tx, name, new.spaces)

    return Issued(name=name, token=await service.store.write(issue, new or NewToken()))


@routes.post("/people/{name}/revoke", status_code=204)
async def revoke_token(name: PersonName, service: Served) -> None:
    """End a person's token and sign-ins. Until `admit`, they are an outsider, and their machines and schedules wait."""

    def revoke(tx: Tx) -> None:
        if name in service.settings.people and not tx.get(Person, name):  # before they first sign on
            tx.insert(Person(name=name))
        people.revoke(tx, _person(tx, name))

    await service.store.write(revoke)


@routes.post("/people/{name}/admit", status_code=204)
async def admit_person(name: PersonName, service: Served) -> None:
    """Give a person their access back, and let any account at the provider take their name."""
    await service.store.write(lambda tx: people.admit(tx, _person(tx, name)))


def _person(tx: Tx, name: str) -> Person:
    if (person := tx.get(Person, name)) is None:
        raise HTTPException(404, f"There is no person {name}")
    return person


@routes.get("/people")
async def list_people(service: Served, paging: Paged) -> Page[PersonView]:
    """List everyone who has been given a token, or has signed on."""
    return await service.store.read(page_by_name, select(Person), Person.name, person_view, paging)


@routes.put("/secrets/{name}", status_code=204)
async def put_secret(name: SecretName, new: NewSecret, service: Served) -> None:
    """Store a secret. Commands in its spaces get it, or its placeholder, as `$name`. No route returns the value."""
    if name in ("PATH", "HOME"):
        raise HTTPException(422, f"name: commands need {name} for themselves")

    def put(tx: Tx) -> None:
        if not new.replace and tx.first(Secret, name=name, retired=False):
            raise HTTPException(409, f"{name} is stored already. Replace it, or choose another name")
        service.vault.put(tx, name, new.value, new.spaces, new.hosts, new.investigate)

    await service.store.write(put)


@routes.delete("/secrets/{name}", status_code=204)
async def delete_secret(name: SecretName, service: Served) -> None:
    """Stop giving a secret to commands. Its value is still masked."""
    if not await service.store.write(vault.retire, name):
        raise HTTPException(404, f"There is no secret {name}")


@routes.get("/secrets")
async def list_secrets(service: Served, paging: Paged) -> Page[SecretView]:
    """List the secrets' names, spaces and hosts."""
    query = select(Secret).where(~Secret.retired)
    return await service.store.read(page_by_name, query, Secret.name, lambda _, row: views.of(SecretView, row), paging)
