"""`nightdesk daemon`: turns the settings into the daemon's flags, since the daemon itself reads none."""

import argparse
import os
import sys
import time

from nightdesk.cli.serve.child import sandbox_flags
from nightdesk.cli.terminal import aside
from nightdesk.daemon import link, options
from nightdesk.shared.base import host_patterns, outbound
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings.main import SANDBOX_PATH, Sandbox, Settings

_RETRY_SECONDS = 1


def run(arguments: list[str]) -> None:
    """Replace this process with the daemon, which sheds our imports. Flags that were typed come last, and win."""
    given = options.parse(arguments)
    for pattern in given.allow_host:
        try:
            host_patterns.checked(pattern, hosting=True)
        except ValueError as error:
            raise UserError(f"--allow-host: {error}") from None
    outbound.prepare()
    settings = settings_file.load(given.data, warn=aside)
    if settings.daemon.url:
        os.environ[options.URL_VARIABLE] = settings.daemon.url
    flags = sandbox_flags(_followed(given, settings) if settings.daemon.follow_service else settings.sandbox)
    flags += [f"--sandbox={settings.sandbox.kind}"] if "kind" in settings.sandbox.model_fields_set else []
    if token := settings.daemon.pool_token:
        os.environ[options.TOKEN_VARIABLE] = token.get_secret_value()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "nightdesk.daemon", *flags, *arguments])


def _followed(given: argparse.Namespace, settings: Settings) -> Sandbox:
    """Return the service's `[sandbox]` settings, overridden by this machine's own."""
    try:
        if not ((urls := options.addresses(given)) and settings.daemon.pool_token):
            raise UserError("daemon.follow_service is for a pool machine, with --url and daemon.pool_token")
        theirs = Sandbox.model_validate_json(_fetch(urls, settings.daemon.pool_token.get_secret_value()))
    except link.FatalError as error:
        raise UserError(str(error)) from None
    except ValueError:
        raise UserError("The service's [sandbox] settings can't be read. Run the same version here as there") from None
    mounts = [mount for mount in theirs.mounts if mount.expanduser().is_dir()]
    for mount in set(theirs.mounts) - set(mounts):
        aside(f"Warning: sandbox.mounts names {mount}, which is no folder here, so jobs go without it.")
    own = settings.sandbox.model_dump(exclude_unset=True)
    return Sandbox(**theirs.model_dump(exclude_unset=True) | {"mounts": mounts} | own)


def _fetch(urls: list[str], token: str) -> bytes:
    """Fetch the service's sandbox settings, waiting while it is down: without them jobs would have no limits."""
    import httpx

    headers, told, refusing = {"Authorization": f"Bearer {token}"}, False, set()
    while True:
        for url in urls:
            try:
                answer = httpx.get(url + SANDBOX_PATH, headers=headers, trust_env=not link.is_loopback(url))
            except httpx.TransportError as error:
                problem = str(error)
                continue
            if answer.is_success:
                return answer.content
            if answer.status_code == 401:
                refusing.add(url)
            problem = f"HTTP {answer.status_code}"
        if refusing == set(urls):
            raise UserError("The service refused this machine's token. Set daemon.pool_token alike on both sides")
        if not told:
            aside(f"Waiting for the service's [sandbox] settings: {problem}")
            told = True
        time.sleep(_RETRY_SECONDS)
