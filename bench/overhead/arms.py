"""The floor and the services that are measured against it."""

import random
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import httpx

from nightdesk.bench import filling, service
from nightdesk.bench.overhead.measures import Subject
from nightdesk.bench.overhead.stage import Stage
from nightdesk.bench.results import Run
from nightdesk.bench.service import NIGHTDESK, Settings

STEPS_EACH = 101


class Arms(ExitStack):
    """Starts the processes to measure, which run until the block ends. Each first does a task, which loads much."""

    def __init__(self, run: Run, stage: Stage) -> None:
        super().__init__()
        self._run, self._stage = run, stage
        self._cluster: Settings = {}

    def floor(self) -> Subject:
        return self._warm(self._bare("floor", "floor", self._stage.settings))

    def row_floor(self, database_url: str | None = None) -> Subject:
        if database_url:
            return self._bare("row_floor", "distributed-rows", {"database_url": database_url})
        return self._bare("row_floor", "rows", {})

    def embedded(self, sandbox: str, name: str | None = None, more: Settings | None = None) -> Subject:
        settings = {**self._stage.settings, "sandbox__kind": sandbox, **(more or {})}
        started = self.enter_context(service.running(self._run.folder / (name or sandbox), settings))
        return self._warm(Subject(self._run, self._stage, started))

    def grown(self, parked: int, settings: Settings | None = None) -> Subject:
        """Start a service whose store is full of parked sessions, all in the space that is measured."""
        chance = random.Random(1)
        self._run.progress(f"Storing {parked:,} parked sessions, with {STEPS_EACH} steps each")
        (self._run.folder / "grown").mkdir()
        with filling.opened(self._run.folder / "grown" / "nightdesk.db") as tx:
            filling.add_work(tx, parked, parked, chance, parked=parked)
            for number in range(1, parked + 1):
                filling.add_trajectory(tx, f"s{number}", STEPS_EACH, chance)
            filling.skip_indexing(tx)
        return self.embedded("host", "grown", settings)

    def distributed(self, database_url: str, redis_url: str) -> Subject:
        """Start a router, a worker, a watchdog and a daemon."""
        return self.with_another_worker(self.without_workers(database_url, redis_url))

    def without_workers(self, database_url: str, redis_url: str) -> Subject:
        own = {"database_url": database_url, "redis_url": redis_url, "daemon__pool_token": "bench-pool-token"}
        self._cluster = {**self._stage.settings, **own, "sandbox__kind": "host"}
        data = self._run.folder / "distributed"
        router = self.enter_context(service.running(data, self._cluster, (*NIGHTDESK, "router")))
        subject = Subject(self._run, self._stage, router)
        subject = self._add(subject, "daemon", f"--url={router.http.base_url}", f"--data={data / 'machine'}")
        return self._add(subject, "watchdog", "--port=0", f"--data={data}")

    def with_another_worker(self, subject: Subject) -> Subject:
        return self.enter_context(self.worker(subject))

    @contextmanager
    def worker(self, subject: Subject, slots: int | None = None) -> Iterator[Subject]:
        """Give the service one more worker, for the block."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port, running = probe.getsockname()[1], subject.service
        command = [*NIGHTDESK, "worker", f"--port={port}", f"--data={running.data}"]

        def is_ready() -> bool:
            with suppress(httpx.TransportError):
                return running.http.get(f"http://127.0.0.1:{port}/readyz").is_success
            return False

        with service.process(
            command + [f"--slots={slots}"] * bool(slots), self._cluster, running.data / "output"
        ) as child:
            service.until(is_ready, "a worker to be ready")
            yield self._warm(replace(subject, service=replace(running, pids=[*running.pids, child.pid])))

    def _bare(self, module: str, name: str, settings: Settings) -> Subject:
        command = (sys.executable, "-P", "-m", f"nightdesk.bench.overhead.{module}")
        started = self.enter_context(service.running(self._run.folder / name, settings, command))
        return Subject(self._run, self._stage, service.ready(started), is_floor=True)

    def _add(self, subject: Subject, *arguments: str) -> Subject:
        running = subject.service
        child = self.enter_context(service.process([*NIGHTDESK, *arguments], self._cluster, running.data / "output"))
        return replace(subject, service=replace(running, pids=[*running.pids, child.pid]))

    def _warm(self, subject: Subject) -> Subject:
        self._run.progress(f"Starting {subject.service.data.name}")
        service.ready(subject.service)
        subject.settle()
        subject.step_gap()
        return subject
