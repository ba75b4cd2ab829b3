"""The probes, `/metrics` and `/v1/status`: whether the service is alive and ready, and what it is doing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field
from sqlalchemy import exists, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import aliased

from nightdesk.router.intake.filtering import rule_files
from nightdesk.router.outbox import views
from nightdesk.router.web import channel_faults, gauges
from nightdesk.router.web.api import events
from nightdesk.router.web.api.grants import machines
from nightdesk.router.web.deps import Filter, Served, Service, has_token
from nightdesk.shared.base.broker import CONNECTING, Broker
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Link, Message, Session, Thread, Trigger
from nightdesk.shared.domain.calls import model_retries
from nightdesk.shared.domain.standing.messages import IS_UNDELIVERED
from nightdesk.shared.domain.standing.sessions import IS_WORKING
from nightdesk.shared.domain.team import persona, placement
from nightdesk.shared.domain.work import budgets, listeners
from nightdesk.shared.domain.work.messages import API
from nightdesk.shared.settings.main import SANDBOX_PATH, Settings
from nightdesk.shared.settings.roles import NO_MODEL
from nightdesk.shared.turns import halt_state, heartbeats

T = TypeVar("T")

_PROBE_SECONDS = 4.5  # checks commonly give up after 5

routes = APIRouter(tags=["health"])
status_routes = APIRouter(tags=["health"])


class Readiness(BaseModel):
    ready: bool
    problems: list[str]


class ChannelHealth(BaseModel):
    source: str
    problem: str | None


class Status(Readiness):
    starting: bool = Field(description="Not ready yet, but about to be")
    has_model: bool
    halted: bool
    caller: str = Field(description="Whose token this is")
    machines: list[views.Machine]
    channels: list[ChannelHealth]
    mind_problems: list[str] = Field(description="Files of rules and prompts that are not used as written")
    login_problems: list[str] = Field(description="OAuth logins that give no token. Only an operator is told")
    pending_triggers: int
    working_sessions: int = Field(description="Live, and not waiting for a person")
    pending_messages: int
    failed_messages: int = Field(description="Not delivered, and not dismissed")
    last_event: int = Field(description="As Last-Event-ID, gives all that happens after this status")


NO_DATABASE = "The database is not answering, or is locked, so work waits."
LOADING = "The model client is still loading."
_DRAINING = "This process is shutting down."
_NO_WORKER = "No worker is running yet, so tasks wait."
_NO_MACHINE = "No machine is connected yet, so commands wait."


@routes.get("/healthz")
async def healthz() -> dict[str, bool]:
    """Say that the process is alive. This needs no token."""
    return {"alive": True}


@routes.get("/servingz", responses={503: {"model": Readiness}})
async def servingz(service: Served, response: Response) -> Readiness:
    """Say whether a load balancer should send requests to this router. This needs no token."""
    problems = [_DRAINING] if service.broker.draining else [LOADING] if service.model_problem() == LOADING else []
    # Only a read is tried. A write may be waiting for a lock, as it would be on any other router.
    if not problems and await probe(service.store, lambda tx: tx.now, writes=False) is None:
        problems = [NO_DATABASE]
    response.status_code = 503 if problems else 200
    return Readiness(ready=not problems, problems=problems)


@routes.get("/readyz", responses={503: {"model": Readiness}})
async def readyz(service: Served, response: Response) -> Readiness:
    """Say whether the service can run a task. This needs no token, so a provider's words are only in `/v1/status`."""
    problems = await probe(service.store, lambda tx: problems_of(tx, service, detailed=False))
    if problems is None:
        problems = [NO_DATABASE]
    response.status_code = 503 if problems else 200
    return Readiness(ready=not problems, problems=problems)


def admit_scraper(request: Request, api_token: str | None, settings: Settings) -> None:
    """Answer 401 unless the request may read metrics. No database is asked, so metrics work while it is down."""
    metrics_token = settings.metrics_token.get_secret_value() if settings.metrics_token else None
    if not (has_token(request, api_token) or has_token(request, metrics_token)):
        detail = "/metrics needs a bearer token: the operator's, or the setting metrics_token"
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


@routes.get("/metrics", response_class=Response, dependencies=[Depends(HTTPBearer(auto_error=False))])
async def prometheus_metrics(request: Request, service: Served) -> Response:
    """Give this process's counters and the service's gauges. Needs the operator's token or the metrics token."""
    admit_scraper(request, service.api_token, service.settings)
    families = await probe(service.store, gauges.read) or []
    families.append(gauges.plain("store_up", "1 if this router can use the database", bool(families)))
    families.append(
        gauges.plain("broker_up", "1 if this router reaches Redis, or needs none", not service.broker.problem)
    )
    return Response(generate_latest() + generate_latest(gauges.Snapshot(families)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@routes.get(SANDBOX_PATH, include_in_schema=False)
async def sandbox_settings(request: Request, service: Served) -> dict[str, object]:
    """Give the `[sandbox]` settings to a pool machine, which must not have the settings file and its keys."""
    if not has_token(request, service.pool_token):
        raise HTTPException(401, "This needs daemon.pool_token", {"WWW-Authenticate": "Bearer"})
    return service.settings.sandbox.model_dump(mode="json", exclude_unset=True, exclude={"kind", "variables"})


@status_routes.get("/status")
async def status(service: Served, thread: Filter = None) -> Status:
    """Report health and pending work, optionally of one `thread`. When all counts are zero, nothing more is coming."""
    return await service.store.read(status_of, service, thread)


async def probe(store: Store, read: Callable[[Tx], T], *, writes: bool = True) -> T | None:
    """Return the result of `read`, or None if the database fails or is too slow for a health check."""
    with suppress(DBAPIError, TimeoutError):
        async with asyncio.timeout(_PROBE_SECONDS):
            if writes:
                await store.check()
            return await store.read(read)
    return None


def status_of(tx: Tx, service: Service, thread: str | None) -> Status:
    triggers, messages, sessions = [], [], []
    if thread is not None:
        threads = Thread.named(thread)
        triggers, messages = [Trigger.thread_id.in_(threads)], [Message.thread_id.in_(threads)]
        sessions = [Session.id.in_(select(Link.session_id).where(Link.thread_id.in_(threads)))]
    draft = aliased(Message)  # it waits for a person, and so does all that follows it in its thread
    behind_draft = exists().where(
        draft.thread_id == Message.thread_id, draft.id <= Message.id, draft.state == "pending", draft.draft == "asked"
    )
    problems = problems_of(tx, service, detailed=service.caller.is_operator)
    sources = [*service.channels, *([API] if listeners.problem(tx, API) else [])]  # the latter is the reply webhook
    return Status(
        ready=not problems,
        starting=bool(problems) and set(problems) <= {LOADING, CONNECTING, _NO_MACHINE, _NO_WORKER},
        caller=service.caller.name,
        halted=halt_state.current(tx) is not None,
        has_model=NO_MODEL not in problems,
        problems=problems,
        machines=machines.unrevoked(tx, service.caller),
        channels=[
            ChannelHealth(source=name, problem=channel_faults.shown(tx, name, service.settings)) for name in sources
        ],
        mind_problems=[*rule_files.problems(tx), *persona.problems(tx)],
        login_problems=service.logins.problems(tx) if service.caller.is_operator else [],
        pending_triggers=tx.count(Trigger, Trigger.state == "pending", *triggers),
        working_sessions=tx.count(Session, IS_WORKING, *sessions),
        pending_messages=tx.count(Message, Message.state == "pending", ~behind_draft, *messages),
        failed_messages=tx.count(Message, IS_UNDELIVERED, *messages),
        last_event=events.latest(tx),
    )


def own_problems(broker: Broker, model_problem: Callable[[], str | None]) -> list[str]:
    draining = _DRAINING if broker.draining else None
    return [problem for problem in (model_problem(), broker.problem, draining) if problem]


def problems_of(tx: Tx, service: Service, *, detailed: bool) -> list[str]:
    problems = [NO_DATABASE] if service.store.stuck else []
    problems += own_problems(service.broker, service.model_problem)
    needs_worker = service.settings.redis_url and NO_MODEL not in problems  # without Redis, it is this process
    if needs_worker and tx.now - heartbeats.last(tx, "worker") > service.settings.watchdog.lease_seconds:
        problems.append(_NO_WORKER)
    if halted := halt_state.current(tx):
        problems.append(f"All work is halted{f' by {halted.by}' if detailed else ''}, until `nightdesk resume`.")
    if budgets.is_spent(tx, service.settings.budget):
        problems.append("Today's budget is spent. Work goes on after midnight UTC, or with a higher budget.")
    problems += [model_retries.describe(pause, detailed=detailed) for pause in model_retries.current(tx)]
    online = [machine for machine in placement.pool(tx) if machine.online(tx.now)]
    if not online:
        problems.append(_NO_MACHINE)
    elif not any(machine.sandbox for machine in online):
        problems.append(f"Commands are refused. {online[0].problem}")
    return problems
