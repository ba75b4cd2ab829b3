"""`nightdesk network`: the hosts that jobs may reach."""

from pathlib import Path

import click

from nightdesk.cli.client.http import Client, Json, given, path, with_client
from nightdesk.cli.options import data_option, json_option
from nightdesk.cli.terminal import show, show_json

MODES = {
    "ask": "A job's first connection to a host that is not allowed is blocked until a person approves it.",
    "internet": "Jobs reach every public host.",
    "none": "Jobs have no network.",
}

space_option = click.option("--space", default="team", show_default=True, help="Private spaces inherit the team's.")


@click.group(invoke_without_command=True)
@json_option
@data_option
@click.pass_context
def network(context: click.Context, as_json: bool, data: Path) -> None:
    """List, allow and remove the hosts that jobs may reach."""
    if context.invoked_subcommand is None:
        context.invoke(list_hosts, as_json=as_json, data=data)
    else:  # for a --data that came before the subcommand
        context.default_map = {context.invoked_subcommand: {"data": data}}


@network.command("list")
@click.option("--space", help="[default: all of yours]")
@json_option
@with_client
def list_hosts(space: str | None, as_json: bool, client: Client) -> None:
    """Show the allowed hosts."""
    listed = list(client.items(path("network", "hosts"), **given(space=space or None)))
    if as_json:
        return show_json(*listed)
    for line in (*describe(client.get(path("network"))), *map(_line, listed)):
        show(line)
    return None


@network.command()
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
@space_option
@click.option("--downloads-only", is_flag=True, help="Jobs can fetch from it, and send it nothing.")
@with_client
def allow(hosts: tuple[str, ...], space: str, downloads_only: bool, client: Client) -> None:
    """Let a space's jobs reach a HOST: a name, an address, or '*.example.com'."""
    for host in hosts:
        body = {"host": host, "space": space, "downloads_only": downloads_only}
        show(_line(client.post(path("network", "hosts"), body, sender=client.person)))


@network.command()
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
@space_option
@with_client
def remove(hosts: tuple[str, ...], space: str, client: Client) -> None:
    """Take a HOST off a space's list, and cut its connections."""
    for host in hosts:
        client.request("DELETE", path("network", "hosts"), params={"host": host, "space": space})
        show(f"{host} is off the list of {space}.")


def describe(state: Json) -> list[str]:
    """Return lines that say what jobs can reach. `state` is as `GET /v1/network` gives it."""
    lines = [MODES[state["mode"]]]
    if state["only"] and state["mode"] != "none":
        lines = [f"Jobs reach only sandbox.allow_hosts, and nobody is asked: {', '.join(state['only'])}."]
    elif state["indexes"] and state["mode"] == "ask":
        lines.append(f"Package indexes, for downloads only: {', '.join(state['indexes'])}.")
    return lines + ([f"Refused in the last week: {', '.join(state['refused'])}."] if state["refused"] else [])


def _line(one: Json) -> str:
    scope = f"{one['session']} only" if one["session"] else one["space"]
    why = f"used by the setup of {one['project']}" if one["project"] else f"allowed by {one['allowed_by']}"
    why += " (off since the restore)" if one["suspended"] else ""
    return f"{one['host']}: {'downloads only, ' if one['downloads_only'] else ''}for {scope}, {why}"
