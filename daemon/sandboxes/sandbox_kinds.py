"""Chooses a kind of sandbox."""

from collections.abc import Callable
from pathlib import Path

from nightdesk.daemon.isolation import Exposure, RefusedError, Sandbox
from nightdesk.daemon.sandboxes import cgroups
from nightdesk.daemon.sandboxes.bubblewrap import Bubblewrap
from nightdesk.daemon.sandboxes.docker.sandbox import Docker
from nightdesk.daemon.sandboxes.host import Host

KINDS: dict[str, Callable[[Exposure], Sandbox]] = {"docker": Docker, "bubblewrap": Bubblewrap, "host": Host}
AUTOMATIC = ["docker", "bubblewrap"]  # in order of preference; `host` is only ever chosen by name


def choose(kind: str, exposure: Exposure) -> Sandbox:
    """Returns a sandbox that has been seen to work, or raises `RefusedError`."""
    if kind != "auto" and kind not in KINDS:
        raise RefusedError(f"There is no sandbox kind {kind!r}: choose one of auto, {', '.join(KINDS)}.")
    remedies = []
    for name in AUTOMATIC if kind == "auto" else [kind]:
        sandbox = KINDS[name](exposure)
        if (remedy := sandbox.problem()) is None:
            return sandbox
        remedies.append(remedy)
    raise RefusedError(" ".join(dict.fromkeys(remedies)))


def collect_orphans(sandbox: Sandbox | str, sessions: Path) -> None:
    """Remove the containers and cgroups that earlier sandboxes left behind. Call it as the daemon starts."""
    if isinstance(sandbox, Docker):
        sandbox.collect_orphans(sessions)
    elif isinstance(sandbox, Bubblewrap):
        cgroups.remove_empty()


def problem(kind: str) -> str | None:
    """Return why this kind of sandbox does not work here, with the remedy, or None."""
    try:
        choose(kind, Exposure())
    except RefusedError as error:
        return str(error)
    return None
