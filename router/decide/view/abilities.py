"""What Workers can and can't do in a space, so that the Router promises nothing else."""

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import Event, new_event, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.domain.team import grants, mcp_grants, skills
from nightdesk.shared.settings import repositories
from nightdesk.shared.settings.main import Settings

_MOST = 30  # names in one list


def event(tx: Tx, space: str, settings: Settings) -> Event:
    can, cannot = ["run commands in a sandbox"], ["reach the team's systems or accounts, except as listed"]
    sandbox = settings.sandbox
    if sandbox.network == "none":
        cannot.append("use the internet")
    elif sandbox.allow_hosts:
        can.append(f"reach only {', '.join(sandbox.allow_hosts[:_MOST])}")
    else:
        can.append("use the web")
    if repositories.granted(settings, space):
        can.append("read CI logs, rerun CI, open pull requests, comment and file issues")
        cannot.append("merge")
    else:
        cannot.append("open pull requests, as no repository is connected")
    own_skills = [skill.name for skill in skills.every(tx, space) if skill.state == "ready"]
    listed = optional(
        secrets=[secret.name for secret in grants.of_space(tx, space)][:_MOST],
        servers=[each.to for each in sandbox.tcp if space in each.spaces and not spaces.is_public(space)][:_MOST],
        tools={name: server.description for name, server in mcp_grants.in_space(settings, space).items()},
        skills=own_skills[:_MOST],
    )
    return new_event("workers", can=can, **listed, cannot=cannot)


def agents(space: str, settings: Settings) -> list[Event]:
    """Return the line on the agents that `delegate` reaches from here. With none set up, there is no such tool."""
    here = {name: agent.description for name, agent in settings.agents.items() if agent.serves(space)}
    return [new_event("agents", agents=here)] if settings.agents else []
