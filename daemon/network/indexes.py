"""The package indexes that this machine's own tools are set to. Jobs are pointed at them, and may download."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import time
from pathlib import Path
from urllib.parse import urlsplit

from nightdesk.daemon.isolation import Exposure
from nightdesk.daemon.network.index_tools import PROGRAMS, VARIABLES, Answers, Tools
from nightdesk.daemon.network.targets import Target
from nightdesk.daemon.system import discard, in_thread

log = logging.getLogger(__name__)

KEPT_SECONDS = 600
_PORTS = {"http": 80, "https": 443}
# Some hosted indexes take their token as a part of the path.
_TOKEN = re.compile(r"(?=[A-Za-z]*[0-9]|[a-z]+[A-Z]|[A-Z]+[a-z]+[A-Z])[A-Za-z0-9]{16,}|(?i:/(auth|token)[/=])")
_WORDS = re.compile(r"\b[A-Z]?[a-z]{2,}([A-Z][a-z]{2,})+\d{0,4}\b")  # a name such as PythonPackages, which is no token
# Where the tools usually keep their settings. These are only watched for changes, never read.
_SETTINGS = """/etc/pip.conf /etc/xdg/pip/pip.conf /etc/uv/uv.toml /etc/npmrc /etc/gemrc ~/.pip/pip.conf ~/.npmrc
~/.yarnrc ~/.yarnrc.yml ~/.gemrc ~/.cargo/config.toml ~/.config/pip/pip.conf ~/.config/uv/uv.toml ~/.config/go/env"""
_BELOW_A_VARIABLE = ("", "pip/pip.conf", "uv/uv.toml", "go/env", "config.toml")
_BESIDE_A_PROGRAM = ("", "../../pip.conf", "../../etc/npmrc")


class Indexes:
    """Asks the package tools for their indexes when they are first needed, and remembers the answers."""

    def __init__(self, exposure: Exposure) -> None:
        self._exposure = exposure
        self._asking: asyncio.Task[Answers] | None = None

    async def addresses(self) -> Answers:
        """Return each tool's index addresses, without credentials."""
        self._asking = self._asking or asyncio.create_task(in_thread(lambda: find(self._exposure)))
        return await asyncio.shield(self._asking)

    async def targets(self) -> frozenset[Target]:
        return frozenset(target(url) for urls in (await self.addresses()).values() for url in urls)


def find(exposure: Exposure) -> Answers:
    """Return each tool's index addresses. Asking blocks for seconds, so recent answers are cached on disk."""
    variables = _variables(exposure)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nightdesk")
    kept = folder / f"indexes-{_fingerprint(variables)}.json"
    may_keep = folder.is_absolute() and not _within(str(folder), exposure.folders)
    with contextlib.suppress(OSError, ValueError):
        if may_keep and _is_fresh(kept):
            return dict(json.loads(kept.read_text()))
    tools = Tools(variables)
    found = {key: usable for key, urls in tools.ask().items() if (usable := [*filter(None, map(_bare, urls))])}
    if tools.late:
        log.warning("These did not say in time which package index they use: %s", ", ".join(tools.late))
    elif may_keep:
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            discard(*(old for old in folder.glob("indexes-*.json") if not _is_fresh(old)))
            kept.write_text(json.dumps(found))
    return found


def target(url: str) -> Target:
    """Return the URL's host and port. Raise `ValueError` unless it is an HTTP address."""
    parts = urlsplit(url.removeprefix("sparse+"))
    if parts.scheme not in _PORTS:
        raise ValueError("not an HTTP address")
    return Target.parse(parts.netloc, _PORTS[parts.scheme])


def _bare(url: str) -> str | None:
    """Return the address without its user, password and query, or None if jobs can't use it."""
    bare = re.split("[?#]", re.sub("(?<=://)[^/]*@", "", url, count=1))[0]
    try:
        host = target(bare).host
    except ValueError:
        return None
    if _TOKEN.search(_WORDS.sub("name", urlsplit(bare).path)):
        log.warning("Jobs are not given the package index at %s, as its path seems to hold a token", host)
        return None
    return bare if re.fullmatch(r"[\w.~:/%+,=@\[\]-]+", bare, re.ASCII) else None


def _variables(exposure: Exposure) -> dict[str, str]:
    """Return the tools' environment, without paths to the workspace's programs or to what a job could have written."""
    variables = {name: value for name, value in os.environ.items() if VARIABLES.fullmatch(name)}
    variables = {name: value for name, value in variables.items() if not _within(value, exposure.folders)}
    path = [*os.get_exec_path(), *(str(mount / "bin") for mount in exposure.mounts)]
    shunned = (*exposure.folders, *exposure.hidden, *filter(None, [exposure.workspace]))
    variables["PATH"] = ":".join(entry for entry in path if os.path.isabs(entry) and not _within(entry, shunned))
    return variables


def _within(path: str, folders: tuple[Path, ...]) -> bool:
    forms = (Path(path), Path(os.path.realpath(path))) if os.path.isabs(path) else ()
    return any(form.is_relative_to(folder) for form in forms for folder in folders)


def _fingerprint(variables: dict[str, str]) -> str:
    programs = filter(None, (shutil.which(name, path=variables["PATH"]) for name in PROGRAMS))
    files = [os.path.expanduser(file) for file in _SETTINGS.split()]
    files += [os.path.join(value, below) for value in sorted(variables.values()) for below in _BELOW_A_VARIABLE]
    files += [os.path.join(program, beside) for program in programs for beside in _BESIDE_A_PROGRAM]
    changed = [(file, os.stat(file).st_ctime_ns) for file in map(os.path.normpath, files) if os.path.isfile(file)]
    return hashlib.sha256(json.dumps([sorted(variables.items()), changed]).encode()).hexdigest()[:32]


def _is_fresh(kept: Path) -> bool:
    return 0 <= time.time() - kept.stat().st_mtime < KEPT_SECONDS
