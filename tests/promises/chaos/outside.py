"""The world around the service: a client that sends tasks, a model's script, and a webhook that takes replies."""

import contextlib
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from nightdesk.bench.model import call
from tests.promises.chaos.tally import UNKNOWN
from tests.support.scripts import done, job_events, route

_PATIENCE_SECONDS = 6  # shorter than many a freeze, so a router may wake up to a request that another has stored


def script(tasks):
    """Its calls take time, so that faults find turns under way. It never runs a command again by itself."""
    by_command = {task.command: task for task in tasks}

    def answer(request):
        if request.role == "watchdog":
            return call("verdict", state="progressing", reason="Its command is running.")
        if request.role == "summary":  # of a Router's history, once that is long
            return "Tasks were dispatched, and their answers passed on."
        if request.role == "router":
            time.sleep(0.3)
            return route(request)
        task = by_command[request.brief]
        time.sleep(task.thinks)
        if not request.step:
            return call(task.tool, command=task.command)
        if not (jobs := job_events(request)):
            return "Waiting."
        return done(UNKNOWN if jobs[-1]["state"] == "unknown" else jobs[-1]["output"].strip() or "(no output)")

    return answer


class Client:
    """Sends a task under one key, to one router after the other, until it is acknowledged."""

    def __init__(self, urls, token, over):
        self._urls, self._over = urls, over
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(headers=headers, timeout=_PATIENCE_SECONDS, trust_env=False)
        self.acknowledged, self.retried, self.duplicates = {}, set(), set()

    def send(self, task):
        body = {"thread": task.name, "key": task.name, "text": task.command, "space": task.space, "sender": "member-1"}
        for attempt in itertools.count(task.number):
            try:
                response = self.http.post(f"{self._urls[attempt % len(self._urls)]}/v1/triggers", json=body)
            except httpx.TransportError:
                response = None
            if response and response.status_code != 503:
                assert response.status_code == 202, f"{task.name} got {response.status_code}: {response.text}"
                self.acknowledged[task.name] = response.json()["id"]
                if response.json()["duplicate"]:
                    self.duplicates.add(task.name)
                return
            self.retried.add(task.name)
            if self._over.wait(0.5):
                return


class Webhook(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Receiver)
        self.url, self.deliveries = f"http://127.0.0.1:{self.server_port}/", []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(body := self.rfile.read(length)) < length:
            return  # its sender was killed
        self.server.deliveries.append(json.loads(body))
        time.sleep(0.2)  # time for a fault to fall between taking a reply and saying so
        with contextlib.suppress(ConnectionError):
            self.send_response(204)
            self.end_headers()

    def log_message(self, *_):
        pass
