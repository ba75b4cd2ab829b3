"""A check of what jobs can reach, and what they have been refused."""

import contextlib
from pathlib import Path

from nightdesk.cli.client import network
from nightdesk.cli.client.http import Client, path
from nightdesk.cli.setup.checks.checking import Check, FaultError
from nightdesk.daemon.isolation import Exposure
from nightdesk.daemon.network import indexes
from nightdesk.daemon.system import in_thread
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings.main import Sandbox

_ALLOW = 'To allow a host beforehand: nightdesk network allow HOST. To allow all: sandbox.network = "internet".'


def check(sandbox: Sandbox, data: Path) -> Check:
    def look() -> str:
        if sandbox.kind == "host":
            return "Jobs have this machine's whole network, as they run with no sandbox."
        if sandbox.network == "internet" and not sandbox.allow_hosts:
            detail = "A job can send what it holds to any public host."
            raise FaultError(detail, "Unset sandbox.network, and each new host asks a person.", state="warning")
        asks = sandbox.network == "ask" and not sandbox.allow_hosts
        found = {indexes.target(url).host for urls in indexes.find(Exposure()).values() for url in urls} if asks else ()
        state = {"mode": sandbox.network, "only": sandbox.allow_hosts, "indexes": sorted(found), "refused": []}
        with contextlib.suppress(UserError):  # the check of the service says why
            state["refused"] = Client(data).get(path("network"))["refused"]
        return "\n".join([*network.describe(state), *([_ALLOW] if asks else [])])

    return Check("network", lambda: in_thread(look), "See docs/reference/network.md.")
