"""`nightdesk machine`: adding and listing machines."""

import secrets
import shlex
from collections.abc import Sequence

from nightdesk.cli.client.http import Client, Json, path
from nightdesk.cli.terminal import aside, show
from nightdesk.shared.base.errors import UserError


def add(
    client: Client, name: str | None, owner: str | None, url: Sequence[str], policy: list[str], *, insecure: bool
) -> None:
    """Make a pairing code, and print the line to paste on the machine. Only that line goes to standard output."""
    from nightdesk.daemon.link import is_loopback  # these are slow to import
    from nightdesk.daemon.options import DEFAULT_DATA
    from nightdesk.daemon.protocol import frames

    urls = [each.strip().rstrip("/") for each in ",".join(url).split(",") if each.strip()]
    if not all(each.startswith(("https://", "http://")) for each in urls):
        raise UserError("--url must start with https://")
    owner = owner or client.person
    name = name or f"machine-{secrets.token_hex(2)}"
    invitation = client.post(path("machines"), {"name": name, "owner": owner})
    urls = urls or [(invitation["url"] or client.url).rstrip("/")]
    for each in urls:
        if each.startswith("http://") and not is_loopback(each) and not insecure:
            raise UserError(f"{each} is not encrypted. Put TLS in front and pass its --url, or pass --insecure")
    program = f"{DEFAULT_DATA}/daemon.pyz"
    flags = ["--url", ",".join(urls), "--code", invitation["code"], *policy, *(["--insecure"] if insecure else [])]
    aside(f"The code {invitation['code']} works once, for {invitation['seconds'] // 60} minutes. On {name}, run:\n")
    curl = f"curl -fsS{' --max-time 30' if len(urls) > 1 else ''} --create-dirs -o {program}"
    download = " || ".join(f"{curl} {shlex.quote(each + frames.ZIPAPP_PATH)}" for each in urls)
    show(f"{download} && python3 {program} {shlex.join(flags)}")
    if all(map(is_loopback, urls)):
        aside("\nThat address works only on this computer. For another, set public_url or pass --url.")
    aside(f"\nIt serves only {owner}, in private: {client.command('say', '--private', f'On {name}, ...')}")


def describe(machine: Json) -> str:
    facts = [machine["state"], *([f"personal machine of {machine['owner']}"] if machine["owner"] else [])]
    facts += [f"sandbox {machine['sandbox'] or 'none'}"] if machine["system"] else []
    facts += [f"workspace {machine['workspace']}"] if machine["workspace"] else []
    facts += [f"folders {' '.join(machine['folders'])}"] if machine["folders"] else []
    return f"{machine['name']}: {', '.join(facts)}"
