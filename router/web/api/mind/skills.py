"""`/v1/skills`: the skills that Workers can load, and what is wrong with the rest."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from nightdesk.router.web.deps import Page, Served
from nightdesk.shared.base import spaces
from nightdesk.shared.domain.team import skills

routes = APIRouter(tags=["skills"])


class Skill(BaseModel):
    name: str
    source: Literal["team", "shipped"]
    state: Literal["ready", "broken", "overridden"]
    description: str
    faults: list[str] = Field(description="A skill that is ready may have some too")


@routes.get("/skills")
async def list_skills(service: Served) -> Page[Skill]:
    """List all skills, by name."""
    every = await service.store.read(skills.every, spaces.TEAM)
    return Page(items=[Skill.model_validate(skill, from_attributes=True) for skill in every], more=False)
