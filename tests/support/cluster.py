"""Starts a distributed service: real `nightdesk router`, `worker`, `watchdog` and `daemon` processes."""

import json
import signal
import subprocess
import time
from collections import ChainMap

import httpx

from tests.support import launch
from tests.support.programs import Redis, free_port
from tests.support.service import NIGHTDESK, Service, client, environment, eventually

METRICS_TOKEN = "metrics-token-for-tests"
POOL_TOKEN = "pool-token-for-tests"
_HTTP = client()


class Part:
    """One process. It keeps its port when it is started again."""

    def __init__(self, name, arguments, settings, log_path, *, listens=True):
        self.name, self._settings, self._log_path = name, settings, log_path
        self.port = free_port() if listens else None
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [NIGHTDESK, *map(str, arguments), *(["--port", str(self.port)] if listens else [])]
        self.start()

    def start(self):
        with self._log_path.open("a") as log:
            options = {"env": environment(**self._settings), "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = launch.start(self._command, cwd=self._log_path.parent, **options)

    def ready(self):
        assert self.process.poll() is None, self._log_path.read_text()
        return self.answers_ready()

    def answers_ready(self):
        try:
            return self.port is None or _HTTP.get(f"{self.url}/readyz").is_success
        except httpx.TransportError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def metrics(self):
        headers = {"Authorization": f"Bearer {METRICS_TOKEN}"}
        lines = _HTTP.get(f"{self.url}/metrics", headers=headers).raise_for_status().text.splitlines()
        return {name: float(value) for name, _, value in (line.rpartition(" ") for line in lines if line[0] != "#")}


class Cluster(Service):
    """Extra `arguments` go to the daemons. Clients talk to the first router."""

    def __init__(self, data, *arguments, routers=1, workers=1, watchdogs=1, daemons=1, **settings):
        super().__init__(data, *arguments, **settings)
        self._counts = {"router": routers, "worker": workers, "watchdog": watchdogs, "daemon": daemons}
        self.parts = {kind: [] for kind in self._counts}

    def start(self):
        self.redis = Redis()
        self.settings |= {"redis_url": self.redis.url, "daemon__pool_token": POOL_TOKEN, "metrics_token": METRICS_TOKEN}
        try:
            for kind, count in self._counts.items():
                for _ in range(count):
                    self.add(kind)
            # Each look takes CPU from the processes that are starting.
            eventually(lambda: all(part.ready() for part in self.everything()) or time.sleep(0.3), 400)
            self.process = self.parts["router"][0].process
            self.connect(self.parts["router"][0].url)
            eventually(
                lambda: sum(machine["online"] for machine in self.items("/v1/machines")) == self._counts["daemon"]
            )
        except BaseException:
            self.end()
            raise
        return self

    def add(self, kind):
        number = len(self.parts[kind])
        if kind == "daemon":
            name, routers, first = f"local{number or ''}", self.parts["router"], number % len(self.parts["router"])
            urls = ",".join(self.route(name, "router", router.url) for router in routers[first:] + routers[:first])
            arguments = ["daemon", "--url", urls, "--name", name, "--data", self.data / f"machine{number or ''}"]
            own = {key: self.settings[key] for key in ("daemon__pool_token", "sandbox__kind")}
            part = Part(name, [*arguments, *self.arguments], own, self.log_path, listens=False)
        else:
            name, stores = f"{kind}{number}", {"database_url": "postgres", "redis_url": "redis"}
            own = {
                key: self.route(name, peer, self.settings[key])
                for key, peer in stores.items()
                if self.settings.get(key)
            }
            part = Part(name, [kind, "--data", self.data], ChainMap(own, self.settings), self.log_path)
        self.parts[kind].append(part)
        return part

    def route(self, name, peer, url):
        """The address at which the process of this name reaches a peer. Replace it to put something between them."""
        return url

    def everything(self):
        return [part for parts in self.parts.values() for part in parts]

    def log_lines(self):
        return [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]

    def __exit__(self, error, *_):
        try:
            if not error:
                self.stop_sessions()
        finally:
            self.end()
            self.close()
        if error:
            print(self.log[-20_000:])
        else:
            assert "Traceback" not in self.log, self.log[self.log.find("Traceback") - 300 :][:5000]

    def end(self):
        for part in self.everything():
            part.kill()
        self.redis.stop()
