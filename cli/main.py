"""The command line. Each command imports what is slow to load when it runs, so that `--help` answers at once."""

import sys
from itertools import chain
from pathlib import Path

import click

from nightdesk.cli.client import (
    audit,
    channels,
    history,
    machines,
    mcp,
    memory,
    network,
    peers,
    replay,
    skills,
    thinkers,
    trust,
)
from nightdesk.cli.client.http import Client, path, with_client
from nightdesk.cli.client.talk import conversation
from nightdesk.cli.evaluate.command import evaluate
from nightdesk.cli.options import (
    config_option,
    data_option,
    json_option,
    private_option,
    serving_options,
    thread_option,
)
from nightdesk.cli.serve import bench
from nightdesk.cli.setup import commands as setup
from nightdesk.cli.setup.oauth import oauth
from nightdesk.cli.terminal import aside, inert, listing, show, show_json
from nightdesk.cli.upkeep import commands as upkeep
from nightdesk.shared.base.errors import UserError

NO_MODEL_EXIT = 3


def main() -> None:
    try:
        nightdesk(prog_name="nightdesk")
    except UserError as error:
        sys.exit(inert(f"nightdesk: {error}"))


class GroupedHelp(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:9}", each.get_short_help_str(100)) for each in commands])


@click.group(cls=GroupedHelp, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="nightdesk")
def nightdesk() -> None:
    """An always-on agent for a team. Start it with `up`, then talk to it with `say` or `chat`.

    Clients use the service in the data folder, or NIGHTDESK_URL with NIGHTDESK_API_TOKEN.
    """


@nightdesk.command()
@serving_options(7420, "0: any.")
@click.option(
    "--workspace",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
    help="Give each session its own copy of this folder.",
)
def up(data: Path, config: Path | None, host: str, port: int, workspace: Path | None) -> None:
    """Run the whole service on this machine."""
    from nightdesk.cli.serve import up

    up.run(data, config, host, port, workspace)


@nightdesk.command()
@data_option
@config_option
@json_option
def models(data: Path, config: Path | None, as_json: bool) -> None:
    """Show the models that would be used. Exits with 3 if none is set."""
    import os

    from nightdesk.shared.settings import main as settings_file
    from nightdesk.shared.settings import roles

    named = settings_file.load(data, config, warn=aside).models
    chains = roles.choose(named, os.environ)
    if not chains:
        (aside if as_json else show)(roles.missing(named, config or data / settings_file.FILE))
    elif as_json:
        for role, (first, *rest) in chains.items():
            show_json({"role": role, "model": first.name, "fallbacks": [model.name for model in rest]})
    else:
        show(roles.describe(chains))
    sys.exit(0 if chains else NO_MODEL_EXIT)


@nightdesk.command()
@click.argument("text", nargs=-1, required=True)
@thread_option
@private_option
@click.option(
    "--file",
    "files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="PATH",
    help="Attach a file, such as a screenshot. Repeatable: 20 files, 20 MiB in all.",
)
@click.option("--no-wait", is_flag=True, help="Print the trigger's id and return.")
@with_client
def say(
    text: tuple[str, ...], thread: str | None, private: bool, files: tuple[Path, ...], no_wait: bool, client: Client
) -> None:
    """Send a request and print the answer.

    A TEXT of - is read from standard input. Only answers go to standard output. Exits with 1 if the
    request failed, was stopped, or was dropped by a rule.
    """
    request = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if text == ("-",) else " ".join(text)
    sys.exit(
        conversation.say(conversation.Conversation(client, thread, private=private), request, files, wait=not no_wait)
    )


@nightdesk.command()
@thread_option
@private_option
@with_client
def chat(thread: str | None, private: bool, client: Client) -> None:
    """Talk, and keep typing while work runs.

    Each line is a new request. `/reply s3 TEXT` answers or steers the task s3, and you may leave out its id while only
    one is running.
    """
    from nightdesk.cli.client.talk import chat, flat

    sys.exit(chat.run(flat.FlatChat(client, thread, private=private)))


@nightdesk.command()
@click.argument("session", required=False)
@json_option
@with_client
def status(session: str | None, as_json: bool, client: Client) -> None:
    """Show what needs you and what is running, or a SESSION's steps."""
    from nightdesk.cli.client import status

    if session:
        status.show_session(client, session, as_json=as_json)
    else:
        status.show_service(client, as_json=as_json)


@nightdesk.command()
@with_client
def dashboard(client: Client) -> None:
    """Print a link that signs your browser in to the dashboard."""
    click.echo(client.link())


@nightdesk.command()
@click.argument("session")
@with_client
def stop(session: str, client: Client) -> None:
    """Stop a session and its jobs."""
    stopped = client.post(path("sessions", session, "stop"))
    click.echo(f"{stopped['id']} is {stopped['state']}.")


@nightdesk.command()
@click.argument("session")
@click.option(
    "--to",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
    help="Where to apply the changes.  [default: the service's --workspace]",
)
@click.option("--yes", "-y", is_flag=True, help="Don't ask first.")
@click.option("--dry-run", is_flag=True, help="Only print the diff.")
@click.option("--all", "everything", is_flag=True, help="Include changes that were applied before.")
@with_client
def apply(session: str, to: Path | None, yes: bool, dry_run: bool, everything: bool, client: Client) -> None:
    """Show a session's changes and bring them back to your folder."""
    from nightdesk.cli.client.talk import apply

    apply.run(client, session, to, yes=yes, dry_run=dry_run, everything=everything)


@nightdesk.command()
@click.argument("file")
@click.option("--to", type=click.Path(path_type=Path), metavar="PATH", help="[default: the file's own name]")
@with_client
def download(file: str, to: Path | None, client: Client) -> None:
    """Save a FILE, such as f3, that a Worker attached. Never overwrites."""
    from nightdesk.cli.client.talk import files

    files.download(client, file, to)


@nightdesk.group()
def machine() -> None:
    """Add, list and revoke machines."""


@machine.command("add")
@click.argument("name", required=False)
@click.option("--owner", metavar="PERSON", help="Whose requests it serves.  [default: you]")
@click.option("--folder", multiple=True, metavar="DIR", help="A folder there that the agent may work in.")
@click.option(
    "--allow", multiple=True, metavar="COMMAND", help="A command that it may run unasked, such as 'pytest *'."
)
@click.option(
    "--url", multiple=True, help="The service's address, or several, as that machine reaches it.  [default: public_url]"
)
@click.option("--insecure", is_flag=True, help="Allow plain http:// to another machine.")
@with_client
def add_machine(
    name: str | None,
    owner: str | None,
    folder: tuple[str, ...],
    allow: tuple[str, ...],
    url: tuple[str, ...],
    insecure: bool,
    client: Client,
) -> None:
    """Print a line that, pasted on your own computer, lets the agent work there."""
    policy = [*(f"--folder={path}" for path in folder), *(f"--allow={command}" for command in allow)]
    machines.add(client, name, owner, url, policy, insecure=insecure)


@machine.command("list")
@json_option
@with_client
def list_machines(as_json: bool, client: Client) -> None:
    """Show every machine and its state."""
    found = client.items(path("machines"), id="name")
    listing(found, machines.describe, as_json=as_json, empty="No machine has connected.")


@machine.command("revoke")
@click.argument("name")
@with_client
def revoke_machine(name: str, client: Client) -> None:
    """Cut a personal machine off, and end its sessions."""
    click.echo(f"{client.post(path('machines', name, 'revoke'))['name']} is revoked.")


@nightdesk.command()
@serving_options(7420, "0: any.")
def router(data: Path, config: Path | None, host: str, port: int) -> None:
    """Run one of a distributed service's routers."""
    from nightdesk.cli.serve import part

    part.run("router", data, config, host, port)


@nightdesk.command()
@serving_options(0, "For /metrics and health checks. 0: any.")
@click.option("--slots", type=click.IntRange(1), metavar="N", help="Turns at once.  [default: worker.slots]")
def worker(data: Path, config: Path | None, host: str, port: int, slots: int | None) -> None:
    """Run one of a distributed service's workers."""
    from nightdesk.cli.serve import part

    part.run("worker", data, config, host, port, slots)


@nightdesk.command()
@serving_options(0, "For /metrics and health checks. 0: any.")
def watchdog(data: Path, config: Path | None, host: str, port: int) -> None:
    """Run a distributed service's watchdog, which checks on sessions."""
    from nightdesk.cli.serve import part

    part.run("watchdog", data, config, host, port)


@nightdesk.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def daemon(arguments: tuple[str, ...]) -> None:
    """Run a service's jobs on this machine."""
    from nightdesk.cli.serve import daemon

    daemon.run(list(arguments))


@nightdesk.command()
def demo() -> None:
    """Play a team conversation on a scripted model."""
    from nightdesk.cli.serve import demo

    demo.run()


GROUPS: dict[str, list[click.Command]] = {
    "Talk": [say, chat, stop, apply, download, memory.mem],
    "Inspect": [status, dashboard, history.traj, history.recap, trust.usage, replay.replay, channels.parse],
    "Team": [
        trust.person,
        peers.peer,
        trust.approvals,
        trust.approve,
        trust.deny,
        channels.held,
        trust.release,
        trust.halt,
        trust.resume,
        audit.audit,
    ],
    "Serve": [up, demo, router, worker, watchdog, daemon],
    "Set up": [
        setup.init,
        setup.doctor,
        models,
        evaluate,
        machine,
        trust.secret,
        network.network,
        mcp.mcp,
        oauth,
        skills.skills,
        thinkers.thinkers,
    ],
    "Upkeep": [upkeep.backup, upkeep.restore, upkeep.reinstate, upkeep.purge, upkeep.bugreport, bench.bench],
}
for command in chain(*GROUPS.values()):
    nightdesk.add_command(command)
