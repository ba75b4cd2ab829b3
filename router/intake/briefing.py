"""What a session is told before its first step."""

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import Event, new_event, optional
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import InboxItem, Machine, Pull, Session
from nightdesk.shared.domain.team import grants, mcp_grants, placement, schedules, skills
from nightdesk.shared.domain.work import hosts, inbox, jobs, pulls
from nightdesk.shared.settings import repositories, roles
from nightdesk.shared.settings.main import Settings

_FOLLOW = (
    "Another session opened this pull request, and it is yours now. Answer its reviewers and fix its CI. Its branch "
    "has been checked out for you, as that job's event says. Don't guess at how it came about."
)


def brief_follower(tx: Tx, session: Session, settings: Settings) -> None:
    """Give a pull request's follower its task and its checkout, just before the first event that it has to read."""
    if not pulls.is_follower(session) or tx.first(InboxItem, session_id=session.id, kind="task"):
        return
    brief, *rest = opening_events(tx, session, settings)
    pull = tx.rows(Pull, session_id=session.id)[0]
    about = new_event("pull_request", text=_FOLLOW, repository=pull.repository, url=pull.url)
    about |= {"base": pull.base, "title": pull.title, "body": pull.body}
    brief = {key: value for key, value in brief.items() if key not in ("requester", "speculative")}
    for event in (brief, *rest, *skills.events(tx, session.space), about):
        inbox.put(tx, session, "task", event)
    checkout = operations.Checkout(source=pull.source, repository=pull.repository, ref=None, first=True)
    jobs.create_service_job(tx, session, checkout).announce = True


def opening_events(tx: Tx, session: Session, settings: Settings) -> list[Event]:
    secrets = grants.usable_by(tx, session)
    brief = new_event("brief", text=session.brief, requester=session.requester) | optional(
        speculative=session.speculative,
        investigating=session.investigating,
        secrets_in_environment=[secret.name for secret in secrets],
        secrets_only_for_hosts={secret.name: secret.hosts for secret in secrets if secret.hosts},
        fork_models=settings.worker.fork_depth and roles.choices(settings.models),
        repositories=list(repositories.granted(settings, session.space)),
        mcp_servers={name: server.description for name, server in mcp_grants.granted(settings, session).items()},
        network=hosts.briefing(tx, session, settings.sandbox) or _open_network(session),
        now=schedules.when(tx.now, settings.zone),
    )
    machine = session.machine or next(iter(placement.pool(tx)), None)
    if machine is None:
        return [brief]
    if machine.owner:
        text = (
            f"You are on {machine.id}, {machine.owner}'s own computer. These folders are their real files, not a copy; "
            "commands start in the first. You may use the file tools there, and run the listed commands (* is any "
            "further arguments), one at a time with no shell operators, optionally after `cd FOLDER &&`. Anything "
            "else waits for the owner's approval, so ask for little."
        )
        policy = {"folders": machine.folders, "commands": machine.commands}
        return [brief, _workspace(machine, machine.zone, text) | policy]
    copied = machine.workspace and not spaces.is_public(session.space)
    holds = "Your working directory is empty."
    if copied:
        holds = (
            f"Your working directory is a copy of {machine.workspace}. If you change it, say that "
            f"`nightdesk apply {session.ref}` brings the changes there."
        )
    zone = machine.zone if spaces.is_public(session.space) else settings.command_variables["TZ"]
    events: list[Event] = [brief, _workspace(machine, zone, holds)]
    if copied and machine.instructions:
        events.append(new_event("conventions", file="AGENTS.md", text=machine.instructions))
    return events


def _workspace(machine: Machine, zone: str | None, text: str) -> dict[str, object]:
    return new_event("workspace", system=machine.system, **optional(shell_zone=zone, tools=machine.tools), text=text)


def _open_network(session: Session) -> str:
    if session.machine and session.machine.sandbox == "host":
        return "Commands have the machine's own network."
    return "Commands reach the internet over HTTP and HTTPS, through a proxy."
