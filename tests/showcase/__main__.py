"""`make showcase`: the stack of `test_story.py` on your own model, with this terminal as a client of its room."""

import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from textwrap import indent

import click
import pytest

from nightdesk.cli.terminal import show
from nightdesk.daemon.sandboxes import sandbox_kinds
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings import roles
from tests.showcase.stack import COMPLAINT, ROOM, Stack
from tests.support.paths import ROOT
from tests.support.service import ENDED, Service
from tests.support.services import gitea_server, synapse_server

# Your other settings stay out, so that the showcase can't reach your own channels or store.
PASSED_ON = re.compile(r"NIGHTDESK_(MODELS|SANDBOX|BUDGET)__.*|(?!NIGHTDESK_).*_API_KEY")
NO_MODEL = f"""\
The showcase needs a model. Export one of {", ".join(roles.DEFAULTS)}, and run it again.
For your own endpoint, export NIGHTDESK_MODELS__ROUTER, __WORKER, __API_BASE and __API_KEY in its place.
`make demo` needs no key."""
GUIDE = """
Nightdesk is in the Matrix room #{room}, and can work on the repository {repository}. You are member-1.
{models}

1. Complain, without asking it for anything. Type this here, and press Enter:
       {complaint}
   If it takes that up, it works in silence, and says one thing once it has opened a pull request.
   To ask it outright, begin with @nightdesk.
2. Open {gitea}/user/login and sign in as member-1, with the password {gitea_password}
3. Open the pull request, and leave a comment that asks for a change. It pushes that, and answers there.
4. Merge it. The session ends, and the room hears nothing more.

Watch it work, by a link that signs you in once: {dashboard}
For a real Matrix client, the homeserver is {synapse}, with the user member-1 and the password {matrix_password}

What you type here goes to the room. Begin with > to answer in the thread of its last message.
Ctrl-C stops everything and deletes it."""


class Terminal:
    """Shows the room's messages, and what the service makes of them."""

    def __init__(self, stack, service):
        self._stack, self._service = stack, service
        self._shown, self._states, self._thread = set(), {}, None

    def run(self):
        while self._service.process.poll() is None:
            self._look()
            if select.select([0], [], [], 1)[0]:
                if not (typed := os.read(0, 65536)):
                    return
                for line in filter(None, map(str.strip, typed.decode(errors="replace").splitlines())):
                    thread = self._thread if line.startswith(">") else None
                    said = self._stack.member.say(self._stack.room, line.removeprefix(">").strip(), thread=thread)
                    self._shown.add(said)
        raise UserError(f"Nightdesk has stopped. It said:\n{self._service.log[-3000:]}")

    def _look(self):
        for trigger in self._service.items("/v1/triggers"):
            is_noise = trigger["state"] == "dropped" and trigger["source"] != "matrix"
            if trigger["kind"] in ("message", "review") and trigger["state"] != "pending" and not is_noise:
                why = f" ({trigger['reason']})" if trigger["reason"] else ""
                self._once(trigger["id"], f"      {trigger['id']}, from {trigger['source']}: {trigger['state']}{why}")
        for session in self._service.items("/v1/sessions"):
            live = f"waiting for {session['waiting_for']}" if session["waiting_for"] else "working"
            state = session["state"] if session["state"] in ENDED else live
            if self._states.get(session["id"]) != state:
                self._states[session["id"]] = state
                show(f"      {session['id']}: {state}")
        for event in self._stack.member.events(self._stack.room):
            ours, text = event["sender"] == self._stack.agent.id, str(event["content"].get("body", "(deleted)"))
            self._thread = synapse_server.thread_of(event) if ours else self._thread
            self._once(event["event_id"], f"\n{event['sender']}\n{indent(text, '    ')}\n", "green" if ours else None)

    def _once(self, key, text, colour=None):
        if key not in self._shown:
            self._shown.add(key)
            show(text, colour)


def main(held):
    folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="nightdesk-showcase-")))
    settings = settings_file.load(folder)
    if not (chains := roles.choose(settings.models, os.environ)):
        raise UserError(NO_MODEL)
    install = ["sh", ROOT / "scripts" / "install-programs.sh", "bubblewrap", "gitea", "synapse"]
    subprocess.run(install, check=False)
    if problem := sandbox_kinds.problem(settings.sandbox.kind):
        raise UserError(f"The showcase needs a sandbox. {problem}")
    show("Starting Synapse, Gitea and Nightdesk, which only this machine can reach ...")
    stack = Stack(held.enter_context(synapse_server.Synapse()), held.enter_context(gitea_server.Gitea()))
    own = {name: value for name, value in os.environ.items() if PASSED_ON.fullmatch(name)}
    service = Service(folder / "data", env=own, cold=True)
    (service.data / "nightdesk.toml").write_text(stack.settings())
    held.callback(stop, service)
    stack.connect(service.start())
    guide = GUIDE.format(
        room=ROOM,
        repository=stack.repository.repository,
        models=roles.describe(chains),
        complaint=COMPLAINT,
        gitea=stack.repository.url,
        gitea_password=gitea_server.PASSWORD,
        dashboard=re.search(r"signs you in once: (\S+)", service.log)[1],
        synapse=stack.synapse.url,
        matrix_password=synapse_server.PASSWORD,
    )
    show(guide)
    Terminal(stack, service).run()


def stop(service):
    show("Stopping ...")
    if service.process:
        service.stop()
    if service.http:
        service.close()


for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.default_int_handler)
try:
    with suppress(KeyboardInterrupt), ExitStack() as held:
        main(held)
except (UserError, pytest.skip.Exception) as error:
    click.echo(error, err=True)
    sys.exit(1)
