"""Starts the real `nightdesk up`, and talks to it as a client does."""

import copy
import shutil
import subprocess
import time
from pathlib import Path

import httpx

from tests.support import launch
from tests.support.launch import NIGHTDESK, environment

ENDED = ("done", "failed", "stopped")
START_SECONDS = 180  # a start takes a few seconds on an idle machine, and far longer on a busy one
PATIENCE_SECONDS = 120


def eventually(check, seconds=PATIENCE_SECONDS):
    """The first true result of `check`."""
    started = time.monotonic()
    while not (result := check()):
        waited = time.monotonic() - started
        assert waited < seconds, f"not true after {seconds} s: line {check.__code__.co_firstlineno}"
        time.sleep(min(0.05 + waited / 5, 0.4))  # asking often would take the processor from what is awaited
    return result


def on_model(model):
    return {
        "models__router": "openai/light",
        "models__worker": "openai/strong",
        "models__api_base": model.url,
        "models__api_key": "model-key-for-tests",
        "router__batch_seconds": 0.3,
    }


def client(url="", token=None):
    """Loading certificates, which plain HTTP never uses, would cost more than most tests' requests."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)


class Service:
    def __init__(self, data, *arguments, command=(NIGHTDESK,), env=None, cold=False, **settings):
        self.data, self.arguments, self.command = Path(data), arguments, command
        self.settings, self.env, self.cold = settings, env or {}, cold
        self.data.mkdir(parents=True, exist_ok=True)
        self.log_path = self.data.with_name(self.data.name + ".log")
        self.process = self.http = None
        self.space, self.name, self.client_settings = "team", "member-1", {}

    def start(self, *, ready=True):
        address = self.data / "address"
        address.unlink(missing_ok=True)
        with self.log_path.open("a") as log:
            self.process = launch.start(
                [*self.command, "up", "--data", self.data, "--port", "0", *self.arguments],
                env=environment(**self.settings) | self.env,
                cold=self.cold,
                cwd=self.data.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        eventually(lambda: address.exists() or self.process.poll() is not None, START_SECONDS)
        assert self.process.poll() is None, self.log
        return self.connect(address.read_text().strip(), ready=ready)

    def connect(self, url, *, ready=True):
        self.url = url
        self.token = (self.data / "api_token").read_text().strip()
        if self.http:
            self.http.close()
        self.http = client(self.url, self.token)
        if ready:
            eventually(self._started, START_SECONDS)
        return self

    def _started(self):
        """While litellm loads on a busy machine, a short lease's limit on transactions can make this a 503."""
        response = self.http.get("/v1/status")
        return response.status_code != 503 and not response.raise_for_status().json()["starting"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Returns the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()

    def __enter__(self):
        return self if self.process else self.start()

    def __exit__(self, error, *_):
        try:
            if not error and self.process.poll() is None:
                self.stop_sessions()
                self.stop()
        finally:
            self.kill()
            self.close()
        if error:
            print(self.log)
        else:
            assert "Traceback" not in self.log, self.log

    def close(self):
        self.http.close()
        for machine in self.data.glob("machine*"):
            shutil.rmtree(machine, ignore_errors=True)  # which ends any sandbox that a test left running

    @property
    def log(self):
        return self.log_path.read_text()

    def run(self, *arguments, **options):
        """Run a client command against this service."""
        command = [*self.command, *arguments, "--data", self.data]
        return launch.run(command, env=environment(**self.client_settings), **options)

    def get(self, route, **params):
        return self.http.get(route, params=params).raise_for_status().json()

    def page(self, path):
        """A page of the dashboard, as this person gets it."""
        with client(self.url) as browser:
            browser.post("/signin", data={"token": self.token})
            return browser.get(path).raise_for_status().text

    def items(self, route, **params):
        found = []
        while True:
            page = self.get(route, limit=1000, **params)
            found += page["items"]
            if not page["more"]:
                return [item for item in found if item.get("space", self.space) == self.space]
            params["after"] = found[-1]["id"]

    def say(self, text, thread="main", **fields):
        body = {"thread": thread, "text": text, "sender": self.name, "space": self.space} | fields
        response = self.http.post("/v1/triggers", json=body)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def person(self, name, **fields):
        """The same service, as someone with a new token of their own sees it."""
        view = copy.copy(self)
        view.token = self.http.post(f"/v1/people/{name}/token", json=fields).raise_for_status().json()["token"]
        view.http = client(self.url, view.token)
        view.name, view.space = name, f"private:{name}"
        view.client_settings = {"url": self.url, "api_token": view.token}
        return view

    def trigger(self, ref):
        return self.get(f"/v1/triggers/{ref}")

    def settled(self, ref):
        return eventually(lambda: (trigger := self.trigger(ref))["state"] != "pending" and trigger)

    def session_of(self, trigger):
        return self.settled(trigger)["session"]

    def reaches(self, session, *states):
        return eventually(lambda: (found := self.get(f"/v1/sessions/{session}"))["state"] in states and found)

    def steps(self, session):
        return self.items(f"/v1/sessions/{session}/steps")

    def messages(self, thread=None):
        return self.items("/v1/messages", **({"thread": thread} if thread else {}))

    def texts(self, thread=None):
        return [message["text"] for message in self.messages(thread)]

    def hears(self, thread="main", count=1, seconds=PATIENCE_SECONDS):
        return eventually(lambda: len(texts := self.texts(thread)) >= count and texts, seconds)

    def quiet(self, seconds=PATIENCE_SECONDS):
        """Wait until nothing more is coming, so that a test can assert what did not happen."""
        counts = ("pending_triggers", "working_sessions", "pending_messages")
        eventually(lambda: not any(map(self.get("/v1/status").get, counts)), seconds)

    def stop_sessions(self):
        live = self.get("/v1/sessions", limit=1000, state=["queued", "running", "waiting"])["items"]
        for session in live:
            self.http.post(f"/v1/sessions/{session['id']}/stop").raise_for_status()

    def workspace_file(self, session, name):
        """Where a session's file lies on this machine, for tests that watch or release a running job."""
        (folder,) = eventually(lambda: list(self.data.glob(f"machine*/sessions/{session}-*/*/workspace")))
        return folder / name
