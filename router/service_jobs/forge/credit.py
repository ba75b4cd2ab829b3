"""Credits whoever asked for a change, in its commits and its pull request, as far as its readers may know that."""

import re
from dataclasses import dataclass
from urllib.parse import quote

from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Place
from nightdesk.router.service_jobs.base import ServiceJob
from nightdesk.router.service_jobs.forge import writing
from nightdesk.shared.base import spaces
from nightdesk.shared.db.schema import Pull, Thread
from nightdesk.shared.settings.main import Settings

_TRAILERS = re.compile(r"\n\n(?:[\w-]+: .*\n)+\Z")


@dataclass(frozen=True)
class Credit:
    line: str = ""  # for the description
    trailer: str = ""

    def added_to(self, message: str) -> str:
        if not self.trailer or self.trailer in message.split("\n"):
            return message
        message = message.rstrip("\n") + "\n"
        return message + ("" if _TRAILERS.search(message) else "\n") + self.trailer + "\n"


async def of(service_job: ServiceJob, forge: HostedForge, pull: Pull, *, outsiders: bool) -> Credit:
    """Outsiders learn only of a request that they could read. A private conversation is never linked."""
    session, asked = await writing.asked_of(service_job)
    request = next((each for each in asked if each.sender == session.requester), None)
    if request is None:
        return Credit()
    # A follower's requester may comment as anyone does, but it was not there that they asked for the change.
    in_the_open = spaces.is_public(pull.space) and request.thread.via == pull.source and request.state == "dispatched"
    if outsiders and not in_the_open:
        return Credit()
    accounts = (each.partition(":") for each in [request.sender, *forge.settings.people.get(request.sender, ())])
    known = {source: account for source, _, account in accounts}
    login, address = known.get(pull.source), None if outsiders else known.get("email")
    name = " ".join(re.sub(r"[^\w .'-]", " ", request.name or login or request.sender).split()) or "a member"
    if login:
        with tolerating(403, 404), forge.answers():
            address = await forge.tracker.commit_address(pull.repository, login)
    address = address or re.sub(r"[^a-z0-9]+", "-", name.lower()) + "@nightdesk.invalid"
    link = None if spaces.person_of(pull.space) else _link(forge.settings, request.thread, pull, session.ref)
    return Credit(f"Requested by {name}{f' in {link}' if link else ''}.", f"Co-authored-by: {name} <{address}>")


def _link(settings: Settings, thread: Thread, pull: Pull, session: str) -> str | None:
    address = thread.address
    if thread.via == pull.source:
        return Place.at(address).thread(pull.source)
    if thread.via == "slack" and address.get("thread_ts"):
        return f"https://slack.com/archives/{address['channel']}/p{address['thread_ts'].replace('.', '')}"
    if thread.via == "matrix" and address.get("root"):
        return f"https://matrix.to/#/{quote(address['room'], safe='')}/{quote(address['root'], safe='')}"
    return f"{str(settings.public_url).rstrip('/')}/sessions/{session}" if settings.public_url else None
