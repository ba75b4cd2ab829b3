"""The daemon's command line."""

import argparse
import json
import os
import platform
import re
from pathlib import Path

from nightdesk.daemon import link
from nightdesk.daemon.isolation import Container, Exposure, Network
from nightdesk.daemon.link import FatalError
from nightdesk.daemon.network import targets
from nightdesk.daemon.personal import pairing
from nightdesk.daemon.sandboxes import sandbox_kinds
from nightdesk.daemon.system import write_durably

TOKEN_VARIABLE = "NIGHTDESK_DAEMON__POOL_TOKEN"
URL_VARIABLE = "NIGHTDESK_DAEMON__URL"
DEFAULT_DATA = "~/.nightdesk-machine"
_REMEMBERED = "options.json"
_LIMITS = ("memory_mb", "cpus", "processes", "disk_mb", "environments_mb")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="nightdesk daemon",
        description="Run a Nightdesk service's jobs on this machine. A one-time --code pairs it as a personal "
        f"machine, under a policy of your own; {TOKEN_VARIABLE} joins the service's shared pool instead.",
    )
    add = parser.add_argument
    where = "the service's address, or several: repeat it, or use commas (a paired machine remembers them)"
    add("--url", action="append", default=[], help=where)
    add("--data", default=DEFAULT_DATA, type=_resolved, metavar="DIR", help=f"default: {DEFAULT_DATA}")
    add("--name", help="a pool machine's name (default: its host name, and a suffix)")
    add("--insecure", action="store_true", help="allow plain http:// to another machine")
    add("--exit-with-stdin", action="store_true", help="exit when standard input is closed")

    add = parser.add_argument_group("personal machines").add_argument
    add("--code", help="the pairing code from `nightdesk machine add`")
    add("--folder", action="append", default=[], type=_resolved, metavar="DIR", help="a new policy allows this folder")
    add("--allow", action="append", default=[], metavar="COMMAND", help="a new policy allows this command")
    add("--questions", action="store_true", help="print what the running daemon is asking you, and exit")
    add("--approve", metavar="ID", help="answer yes to a question, and exit")
    add("--deny", metavar="ID", help="answer no to a question, and exit")

    add = parser.add_argument_group("sandbox").add_argument
    kind = os.environ.get("NIGHTDESK_SANDBOX__KIND") or "auto"
    add("--sandbox", choices=["auto", *sandbox_kinds.KINDS], default=kind, help="the kind; host isolates nothing")
    add("--workspace", type=_resolved, metavar="DIR", help="give each session a copy of this folder")
    add(
        "--mount",
        action="append",
        default=[],
        type=os.path.abspath,
        metavar="DIR",
        help="let jobs read this folder, with its bin/ on PATH",
    )
    add("--hide", action="append", default=[], type=_resolved, metavar="DIR", help="keep this folder out of sandboxes")
    network = os.environ.get("NIGHTDESK_SANDBOX__NETWORK") or "ask"
    reach = "what sandboxed jobs can reach. With ask, the default, the service decides"
    add("--network", type=_network, default=network, metavar="{ask,internet,none}", help=reach)
    add("--allow-host", action="append", default=[], metavar="HOST", help="jobs may reach only these hosts")
    add("--allow-private", action="append", default=[], metavar="ADDRESS", help="a private address that jobs may reach")
    add("--allow-tcp", action="append", default=[], metavar="HOST:PORT", help="a server that sandbox.tcp may grant")
    add("--image", help="the Docker sandbox's image")
    add("--memory-mb", type=int, default=Container.memory_mb, metavar="N", help="each sandbox's memory")
    add("--cpus", type=float, default=Container.cpus, metavar="N", help="each Docker sandbox's processors")
    add("--processes", type=int, default=Container.processes, metavar="N", help="for each sandbox; threads count")
    add("--disk-mb", type=int, default=Container.disk_mb, metavar="N", help="what each session may add to its copy")
    kept = "the disk for projects' prepared environments"
    add("--environments-mb", type=int, default=Exposure.environments_mb, metavar="N", help=kept)
    remembered = parser.parse_args(argv).data / _REMEMBERED
    try:
        parser.set_defaults(**_upgraded(json.loads(remembered.read_text())) if remembered.exists() else {})
    except (OSError, ValueError, TypeError, AttributeError) as error:
        parser.error(f"{remembered} can't be read: {error}")
    return parser.parse_args(argv)


def _upgraded(kept: dict[str, object]) -> dict[str, object]:
    """Return saved options in today's format. The first format held `internet` whether or not anyone chose it."""
    if kept.pop("format", 1) == 1 and kept.get("network") == "internet":
        del kept["network"]
    return kept


def remember(options: argparse.Namespace) -> None:
    """Save the options, so that a personal machine that is started again with no flags keeps its limits."""
    kept = {key: getattr(options, key) for key in ("sandbox", "network", "image", *_LIMITS)}
    lists = {
        key: sorted(set(map(str, getattr(options, key)))) for key in ("mount", "hide", "allow_host", "allow_private")
    }
    write_durably(options.data / _REMEMBERED, json.dumps({"format": 2} | kept | lists, indent=2))


def addresses(options: argparse.Namespace) -> list[str]:
    """Return the service's addresses. A variable never sends a paired machine's token to another service."""
    given = options.url or [pairing.saved_url(options.data) or os.environ.get(URL_VARIABLE, "")]
    return link.addresses(given, insecure=options.insecure)


def exposure(options: argparse.Namespace) -> Exposure:
    mounts = tuple(dict.fromkeys(map(Path, options.mount)))
    hidden = (options.data, *map(Path, options.hide))
    for folder in filter(None, (options.workspace, *mounts)):
        if not folder.is_dir():
            raise FatalError(f"{folder} is not a folder.")
    if options.workspace in hidden:
        raise FatalError(f"{options.workspace} can't be both the workspace and a data folder.")
    for mount in mounts:
        if any(map(mount.resolve().is_relative_to, hidden)):
            raise FatalError(f"{mount} can't be mounted, because it is part of a data folder.")
    if not all(getattr(options, limit) > 0 for limit in _LIMITS):
        raise FatalError("--memory-mb, --cpus, --processes, --disk-mb and --environments-mb must be more than 0.")
    listed = tuple(options.allow_host), tuple(options.allow_private)
    network = Network(options.network != "none", *listed, options.network == "ask", tuple(options.allow_tcp))
    if fault := targets.problem(network):
        raise FatalError(fault)
    container = Container(options.image, options.memory_mb, options.cpus, options.processes, options.disk_mb)
    kept_mb = options.environments_mb
    return Exposure(options.workspace, mounts, hidden, network=network, container=container, environments_mb=kept_mb)


def _resolved(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _network(word: str) -> str:
    """Check the value of --network. `choices` would pass a mistyped variable, as argparse does not check defaults."""
    if word not in ("ask", "internet", "none"):
        raise argparse.ArgumentTypeError(f"must be ask, internet or none, not {word!r}")
    return word


def host_name() -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "-", platform.node()).lstrip("._-")[:56] or "machine"
