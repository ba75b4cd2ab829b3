"""`nightdesk demo`: plays `bench.team` against a real `nightdesk up`, from the outside, as any client could."""

import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from textwrap import indent

import click

from nightdesk.bench import service, team
from nightdesk.bench.model import ScriptedModel
from nightdesk.cli.client.http import Client, Json, path
from nightdesk.cli.terminal import show
from nightdesk.daemon.sandboxes import sandbox_kinds
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline

_PATIENCE_SECONDS = 120
_INTRODUCTION = """\
This demo's model is SCRIPTED: it follows a fixed plan and makes no judgements of its own.
The rest is real: the service, its store, the commands, git and the project's tests.
It works in a scratch folder, needs no key, and talks to no channel."""


def run() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the service and its folder go too
    show(_INTRODUCTION, "yellow")
    with (
        tempfile.TemporaryDirectory(prefix="nightdesk-demo-") as scratch,
        ScriptedModel(team.script, sift=team.script) as model,
    ):
        team.create_project(project := Path(scratch, "tally"))
        with _service(Path(scratch, "data"), project, model.url) as client:
            show(f"Watch it on the dashboard: {client.link()}")
            narrator = Narrator(client)
            started = time.monotonic()
            for line in team.CONVERSATION:
                narrator.until(partial(_is_due, client, line, started))
                _speak(client, line)
            narrator.until(lambda: _quiet(client.get(path("status"))))
            _sum_up(client, sum(request.role == "router" for request in model.requests))
            click.pause("The dashboard stays up for you to look around. Press a key to end.")  # in a terminal


class Narrator:
    """Prints what the service has done since it last looked."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._told: set[str] = set()

    def until(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            finished = done()
            self._look()
            if finished:
                return
            time.sleep(0.4)
        raise UserError(f"The demo made no progress for {_PATIENCE_SECONDS} s")

    def _look(self) -> None:
        for trigger in self._client.items(path("triggers")):
            if trigger["kind"] != "report" and trigger["state"] != "pending":
                to = f" to {trigger['session']}" if trigger["session"] else ""
                self._tell(trigger["id"], f"#{trigger['thread']}: {trigger['state']}{to}")
        for session in self._client.items(path("sessions")):
            for step in self._client.items(path("sessions", session["id"], "steps")):
                if step["type"] == "reply" and step["content"].startswith(("bash", "start", "edit")):
                    self._tell(step["id"], f"{session['id']}: {headline(step['content'], 90)}")
            if session["state"] in ("done", "failed"):
                silent = ", and nobody is told" if session["speculative"] and session["state"] == "failed" else ""
                self._tell(session["id"], f"{session['id']}: {session['state']}{silent}")
        for message in self._client.items(path("messages")):
            if message["id"] not in self._told:
                self._told.add(message["id"])
                show(f"\n#{message['thread']}  Nightdesk:\n{indent(message['text'], '    ')}", "green")

    def _tell(self, key: str, text: str) -> None:
        if key not in self._told:
            self._told.add(key)
            click.secho(f"      {text}", dim=True)


@contextmanager
def _service(data: Path, project: Path, model_url: str) -> Iterator[Client]:
    kind = "host" if sandbox_kinds.problem("bubblewrap") else "bubblewrap"  # Docker would first have to build its image
    if kind == "host":
        show("There is no sandbox here, so the script's fixed commands run directly, in the scratch folder.", "yellow")
    settings = {**service.on_model(model_url), "router__batch_seconds": 0.5, "sandbox__kind": kind}
    # The project's tests need a Python, and this one is sure to exist.
    if sys.base_prefix not in ("/usr", "/usr/local"):
        settings["sandbox__mounts"] = json.dumps([sys.base_prefix])
    click.secho("Starting the service ...", dim=True)
    with service.running(data, settings, [*service.NIGHTDESK, "up", f"--workspace={project}"]) as running:
        service.ready(running)
        yield Client(data, use_environment=False)


def _speak(client: Client, line: team.Line) -> None:
    click.secho(f"\n#{line.thread}  {line.sender}: {line.text}", bold=True)
    click.secho(f"    ({line.note})", fg="cyan")
    body = {"thread": line.thread, "sender": line.sender, "text": line.text, "addressed": line.addressed}
    client.post(path("triggers"), body)


def _is_due(client: Client, line: team.Line, started: float) -> bool:
    parked = client.items(path("sessions"), thread=line.thread, state=["waiting", "done", "failed"])
    return time.monotonic() - started >= line.seconds and (not line.when_waiting or any(parked))


def _quiet(status: Json) -> bool:
    return not (status["pending_triggers"] or status["working_sessions"] or status["pending_messages"])


def _sum_up(client: Client, decisions: int) -> None:
    heard = [trigger for trigger in client.items(path("triggers")) if trigger["kind"] != "report"]
    outcomes = [session["state"] for session in client.items(path("sessions"))]
    said = len(list(client.items(path("messages"))))
    show(
        f"\nNightdesk heard {len(heard)} messages, made {decisions} Router calls, ran {len(outcomes)} sessions "
        f"({outcomes.count('done')} done, {outcomes.count('failed')} failed) and spoke {said} times."
    )
    expected = (
        [line.expected_state for line in team.CONVERSATION],
        sorted(line.expected_outcome for line in team.CONVERSATION if line.expected_outcome),
        sum(line.expected_answer for line in team.CONVERSATION),
    )
    if ([trigger["state"] for trigger in heard], sorted(outcomes), said) != expected:
        raise UserError("That is not how the story should go. The lines above show where it differed")
    show("That was a scripted model. For a real one, export your provider's key and run: nightdesk up --workspace DIR")
