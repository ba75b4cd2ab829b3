"""Puts a router together: its turns and its background tasks."""

from functools import partial
from pathlib import Path

import httpx

from nightdesk.router.access.sso import rechecks
from nightdesk.router.agent_files import agent_folder
from nightdesk.router.agent_files.proposals.service_jobs import Proposals
from nightdesk.router.agent_files.thinkers.loop import run_thinkers
from nightdesk.router.channels.running import Channels
from nightdesk.router.decide import loop as decide
from nightdesk.router.decide import on_call
from nightdesk.router.decide.idle.loop import IdleLoop
from nightdesk.router.intake import reminders
from nightdesk.router.outbox import sender
from nightdesk.router.outbox.address_book import AddressBook
from nightdesk.router.outbox.api_channel import ApiChannel
from nightdesk.router.peers.loop import DelegationLoop
from nightdesk.router.search import index
from nightdesk.router.service_jobs import loop as service_jobs
from nightdesk.router.service_jobs import speak
from nightdesk.router.service_jobs.forge import checkout
from nightdesk.router.service_jobs.mcp.loop import McpLoop
from nightdesk.router.web.deps import Service
from nightdesk.shared.db.writer import CHANGES
from nightdesk.shared.domain.team import agent_files, schedules
from nightdesk.shared.domain.work import inbox
from nightdesk.shared.model.models import Models
from nightdesk.shared.turns.background import Work, periodic
from nightdesk.shared.turns.runner import Turns


def work(service: Service, channels: Channels, turns: Turns, data: Path, client: httpx.AsyncClient) -> list[Work]:
    """Return the work that needs no model, and so starts at once."""
    store, broker, settings = service.store, service.broker, service.settings
    channels.use(service.mirrors)
    outbox = sender.OutboxLoop(ApiChannel(settings.outbox, client), channels.open, channels.home, settings)
    more = Proposals(data, settings).kinds | {"checkout": partial(checkout.run, service.mirrors)}
    more |= {"recall": partial(service_jobs.run_recall, service.finder)}
    more["speak"] = partial(speak.run, AddressBook(store, channels.open, settings).find, settings.zone)
    jobs = service_jobs.ServiceJobLoop(channels.forges, service.vault, more)
    mcp = McpLoop(settings, service.vault, service.logins)
    agents = DelegationLoop(settings)
    edited, scheduled = broker.subscribe(agent_files.TOPIC), broker.subscribe(schedules.TOPIC)
    lease = settings.watchdog.lease_seconds  # how soon a lost signal or a jump of the clock is noticed
    return [
        turns.serve(outbox, sender.SLOTS),
        turns.serve(jobs, service_jobs.SLOTS),
        turns.serve(mcp, mcp.slots),
        turns.serve(agents, agents.slots),
        periodic("Running the channels", partial(channels.run, turns.holder, broker)),
        agent_folder.keep_copying(store, data),
        periodic("Running thinkers", partial(run_thinkers, store, broker, settings), lease, edited),
        periodic("Indexing", partial(index.keep_up, store), 4 * lease, broker.subscribe(CHANGES)),
        *([periodic("Embedding", service.finder.keep_up, index.EVERY_SECONDS)] if service.finder else []),
        *([rechecks.keep_asking(store, service.vault, settings)] if settings.sso.issuer else []),
        periodic("Evicting mirrors", service.mirrors.evict, 4 * lease),
        periodic("Firing schedules", partial(reminders.fire_due, store, settings), lease, scheduled),
        periodic(
            "Taking pages", partial(on_call.keep_watch, store, settings), lease, broker.subscribe(inbox.DUE_TOPIC)
        ),
    ]


def model_work(models: Models, service: Service, turns: Turns) -> list[Work]:
    """Return the work that starts once the models are loaded."""
    settings = service.settings
    places = AddressBook(service.store, service.channels, settings)
    idle = [turns.serve(IdleLoop(models, settings), 1)] if settings.idle.enabled else []
    return [turns.serve(decide.RouterLoop(models, settings, places.find, service.finder), decide.SLOTS), *idle]
