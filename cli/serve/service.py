"""Puts a process together from the parts that it runs: all of them for `up`, or one."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Literal

import httpx
from fastapi import FastAPI
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import configure_mappers

from nightdesk.cli import folder
from nightdesk.cli.serve import child, connections, probes, purges
from nightdesk.cli.serve.server import Server, local_url
from nightdesk.cli.terminal import local_user
from nightdesk.router import process as router
from nightdesk.router.access import sign_in
from nightdesk.router.access.oauth.logins import Logins
from nightdesk.router.access.tokens import digest
from nightdesk.router.access.vault import Vault
from nightdesk.router.agent_files.thinkers.calls import Calls
from nightdesk.router.channels.forge.mirrors import Mirrors
from nightdesk.router.channels.running import Channels
from nightdesk.router.intake import idle_clock
from nightdesk.router.machines import registry
from nightdesk.router.search.meaning import finder
from nightdesk.router.web.app import create_app
from nightdesk.router.web.dashboard import login
from nightdesk.router.web.deps import Service
from nightdesk.router.web.health import LOADING
from nightdesk.shared.base import outbound
from nightdesk.shared.base.broker import Broker, LocalBroker
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Store, engine_of
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.domain.calls import model_health
from nightdesk.shared.domain.standing.base import Setup
from nightdesk.shared.domain.work import listeners
from nightdesk.shared.model.models import Models
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.tracing import spans
from nightdesk.shared.turns import halt_state, heartbeats
from nightdesk.shared.turns.background import Work, periodic
from nightdesk.shared.turns.runner import Turns
from nightdesk.watchdog.judge import loop as judge
from nightdesk.watchdog.sweep import old_rows, sweeper
from nightdesk.worker import loop as worker

Part = Literal["router", "worker", "watchdog"]


class Process:
    def __init__(self, settings: Settings, data: Path, parts: Collection[Part], local: child.Local | None) -> None:
        """With a `local` machine this is `nightdesk up`, which holds the data folder's lock."""
        self._settings, self._data, self._parts, self._local = settings, data, parts, local
        self._first_page = ""
        connections.raise_file_limit()
        outbound.prepare()
        self._chains, self._loaded = roles.choose(settings.models, os.environ), False
        self._models: Models | None = None
        self._service: Service | None = None  # in a router
        self._pool_token = settings.daemon.pool_token.get_secret_value() if settings.daemon.pool_token else None
        if local:
            self._pool_token = self._pool_token or secrets.token_hex(32)
        self._broker: Broker = LocalBroker()
        if settings.redis_url:
            from nightdesk.shared.turns.redis_broker import RedisBroker

            self._broker = RedisBroker(settings.redis_url.get_secret_value())
        engine = engine_of(settings, data)
        # SQLite doesn't wait for its lock while a new file is being switched to WAL.
        with nullcontext() if settings.database_url else folder.startup_lock(data):
            migrate(engine)
        engine.dispose()
        configure_mappers()  # or the first query would, in a transaction that has a time limit
        self._store = Store(engine_of(settings, data, serving=True), self._broker)
        patience = settings.watchdog.lease_seconds if settings.redis_url else None
        self._store.notes[Setup] = Setup(has_model=bool(self._chains), worker_seconds=patience)
        self._thinkers = Calls(self._store, settings, self._chains)
        # The lock makes `up` the only process of its name, so it can take its predecessor's leases at once.
        self._holder = f"{socket.gethostname()}:{data if local else secrets.token_hex(4)}"
        self._turns = Turns(self._store, self._broker, self._holder, settings.watchdog.lease_seconds)

    async def run(self, listener: socket.socket, greet: Callable[[str], None]) -> None:
        with spans.exported(self._settings.tracing, "up" if self._local else " ".join(self._parts)):
            await self._serve(listener, greet)

    async def _serve(self, listener: socket.socket, greet: Callable[[str], None]) -> None:
        probes.start_series()
        try:
            async with httpx.AsyncClient() as client:
                app, work = await self._start(client)
                server, url = Server(app), local_url(listener)
                if "router" in self._parts:
                    folder.write(self._data, folder.ADDRESS, url)
                greet(url + self._first_page)
                async with asyncio.TaskGroup() as tasks:
                    background = [tasks.create_task(each) for each in (*work, *self._work(url))]
                    await server.until_signalled(listener, partial(self._drain, server))
                    for task in background:
                        task.cancel()
            if self._service:
                await self._service.logins.finish()
            await asyncio.sleep(0)  # lets the last transactions' enqueues reach the broker
            await self._broker.flush()
        finally:
            self._store.close()

    async def _drain(self, server: Server) -> None:
        """Let turns end. A router that may be one of several also serves on, until a load balancer has noticed."""
        seconds, began = self._settings.worker.drain_seconds, time.monotonic()
        if self._local or not self._service:
            await self._turns.drain(seconds)
            return
        self._broker.draining = True
        self._broker.publish(listeners.TOPIC)
        server.turn_away()
        await asyncio.gather(self._turns.drain(seconds), asyncio.sleep(self._settings.router.linger_seconds))
        server.allow_last_requests(began + seconds - time.monotonic())

    async def _start(self, client: httpx.AsyncClient) -> tuple[FastAPI, list[Work]]:
        try:
            if self._local:
                await purges.rewrite_file(self._store, self._settings, self._data)
            await self._store.write(sweeper.take_over, self._holder)
            if self._local:
                await self._store.write(registry.keep_online, child.NAME, None, 0)
            if "router" in self._parts:
                return await self._router(client)
        except DBAPIError as error:
            raise UserError(f"The database failed during start-up: {headline(str(error.orig), 200)}") from None
        return probes.create_app(self._store, self._broker, self._model_problem, self._settings, self._data), []

    async def _router(self, client: httpx.AsyncClient) -> tuple[FastAPI, list[Work]]:
        """Return the router's HTTP app, and the background work of a router that needs no model."""
        settings, store = self._settings, self._store
        token = folder.secret(self._data, folder.TOKEN, settings.api_token, keep=True)  # local clients read it there
        vault = Vault(folder.secret(self._data, folder.SECRET_KEY, settings.secret_key, keep=False))
        await store.read(vault.check)
        await store.write(idle_clock.start, settings.idle)
        if self._local:
            self._first_page = login.link_path(await store.write(sign_in.issue, "link", digest(token), local_user()))
        logins = Logins(store, vault, settings)
        channels = Channels(settings, store, client, logins)
        service = self._service = Service(
            store,
            self._broker,
            settings,
            token,
            self._pool_token,
            self._model_problem,
            vault,
            logins,
            channels.open,
            self._thinkers,
            lambda: self._models,
            Mirrors(self._data, settings, channels.forges),
            finder.of(store, settings, self._data),
            workspaces={child.NAME: self._local.workspace} if self._local and self._local.workspace else {},
        )
        return create_app(service, connections.most()), router.work(service, channels, self._turns, self._data, client)

    def _model_problem(self) -> str | None:
        return None if self._loaded else LOADING if self._chains else roles.NO_MODEL

    def _work(self, url: str) -> list[Work]:
        settings, broker, often = self._settings, self._broker, self._settings.watchdog.lease_seconds / 3
        work: list[Work] = [periodic("The broker", broker.run)]
        work.append(periodic("Renewing leases", self._turns.renew_leases, often, broker.subscribe(halt_state.TOPIC)))
        if self._chains:  # with no model there are no turns to take, and triggers stay pending
            work.append(self._run_model_loops())
        if "router" in self._parts or "watchdog" in self._parts:
            work.append(periodic("The sweep", partial(sweeper.sweep, self._store, broker, settings), often))
            work.append(periodic("Retention", partial(old_rows.sweep, self._store, settings), old_rows.EVERY_SECONDS))
            work.append(periodic("Finishing purges", partial(purges.keep_finishing, self._store, settings, self._data)))
        if self._local and self._pool_token:
            daemon = partial(child.keep_running, url, self._pool_token, self._data, self._local, settings.sandbox)
            work.append(periodic("Running the daemon", daemon))
        return work

    async def _run_model_loops(self) -> None:
        settings, store, turns = self._settings, self._store, self._turns
        models = self._models = await Models.load(self._chains)
        self._thinkers.use(models)
        work = router.model_work(models, self._service, turns) if self._service else []
        often = settings.watchdog.lease_seconds / 3
        work.append(periodic("Storing the models' health", partial(model_health.save, store), often))
        if "worker" in self._parts:
            if settings.redis_url:  # tells routers that there is a worker. Without Redis, the only router is here
                beat = partial(store.write, heartbeats.beat, "worker")
                work.append(periodic("The heartbeat", beat, often))
            work.append(turns.serve(worker.WorkerLoop(models, settings), settings.worker.slots))
        if "watchdog" in self._parts:
            work.append(turns.serve(judge.JudgeLoop(models, settings), judge.SLOTS))
            wake = partial(judge.wake_judges, store, settings.watchdog)
            work.append(periodic("Waking the judge", wake, min(settings.watchdog.judge_seconds / 4, 15)))
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
            self._loaded = True
