"""The embedded service's own machine: a daemon run as a child, with none of the service's keys."""

import asyncio
import logging
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from nightdesk.daemon.network import index_tools
from nightdesk.daemon.options import TOKEN_VARIABLE
from nightdesk.daemon.workspace.git import OWNERS_VARIABLES
from nightdesk.shared.settings.main import Sandbox

log = logging.getLogger(__name__)

NAME = "local"
_BASICS = ("PATH", "LANG", "LC_ALL", "TMPDIR", "TZ", "USER", "PYTHONPATH", "XDG_CACHE_HOME")
_ENGINES = ("DOCKER_HOST", "DOCKER_CONFIG", "DOCKER_CONTEXT", "CONTAINER_HOST", "XDG_RUNTIME_DIR")
_INHERITED = (*_BASICS, *_ENGINES, *OWNERS_VARIABLES)
# For the daemon's own connections. Like the rest, they go no further: a job's environment is made afresh.
_PROXY_VARIABLES = re.compile(
    r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
)


@dataclass(frozen=True)
class Local:
    kind: str
    workspace: Path | None


async def keep_running(url: str, token: str, data: Path, local: Local, sandbox: Sandbox) -> None:
    """Run the daemon, restarting it when it exits. It exits when we die, as its input closes. Its jobs carry on."""
    command = [sys.executable, "-P", "-m", "nightdesk.daemon", "--exit-with-stdin", f"--url={url}", f"--name={NAME}"]
    command += [f"--data={data / 'machine'}", f"--hide={data}", f"--sandbox={local.kind}"]
    command += ["--insecure", *sandbox_flags(sandbox)]  # the address is this machine's own, loopback or not
    command += [f"--workspace={local.workspace}"] if local.workspace else []
    environment = {name: value for name, value in os.environ.items() if _is_inherited(name)} | {TOKEN_VARIABLE: token}
    failures = 0
    while True:
        started = time.monotonic()
        daemon = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, env=environment, start_new_session=True, umask=0o022
        )
        try:
            status = await daemon.wait()
        except asyncio.CancelledError:
            if daemon.returncode is None:
                daemon.terminate()
                await daemon.wait()
            raise
        failures = failures + 1 if time.monotonic() - started < 30 else 1
        log.warning("The daemon exited with status %d; starting it again", status)
        await asyncio.sleep(min(0.25 * 2 ** min(failures, 7), 30))


def _is_inherited(name: str) -> bool:
    return name in _INHERITED or bool(_PROXY_VARIABLES.fullmatch(name) or index_tools.VARIABLES.fullmatch(name))


def sandbox_flags(sandbox: Sandbox) -> list[str]:
    flags = [f"--mount={mount.expanduser()}" for mount in sandbox.mounts]
    flags += [f"--allow-host={host}" for host in sandbox.allow_hosts]
    flags += [f"--allow-private={address}" for address in sandbox.allow_private]
    flags += [f"--allow-tcp={granted.to}" for granted in sandbox.tcp]
    plain = sandbox.model_dump(
        include={"network", "image", "memory_mb", "cpus", "processes", "disk_mb", "environments_mb"},
        exclude_unset=True,
    )
    return flags + [f"--{key.replace('_', '-')}={value}" for key, value in plain.items()]
