"""The commands that let other agents give this one tasks."""

import click

from nightdesk.cli.client.http import Client, Json, path, with_client
from nightdesk.cli.options import json_option
from nightdesk.cli.terminal import aside, listing, show


@click.group()
def peer() -> None:
    """Let other agents give this one tasks, over A2A."""


@peer.command("add")
@click.argument("name")
@click.option("--daily-usd", type=click.FloatRange(0, 1e9), metavar="N", help="Its cap for each day. At first: 2.")
@click.option("--daily-tokens", type=click.IntRange(0), metavar="N", help="The same in tokens. At first: 5 million.")
@with_client
def add_peer(name: str, daily_usd: float | None, daily_tokens: int | None, client: Client) -> None:
    """Print a new token for the agent NAME, which ends any that it had."""
    issued = client.post(path("peers", name, "token"), {"daily_usd": daily_usd, "daily_tokens": daily_tokens})
    aside(f"Give {name} this service's address, and this as its bearer token. It is shown only once.")
    show(issued["token"])


@peer.command("list")
@json_option
@with_client
def list_peers(as_json: bool, client: Client) -> None:
    """Show the peers, and what each has spent today."""
    listing(client.items(path("peers"), id="name"), _line, as_json=as_json)


def _line(one: Json) -> str:
    spent = f"${one['usd']:.2f} of ${one['daily_usd']:.2f}, {one['tokens']:,} of {one['daily_tokens']:,} tokens today"
    return f"{one['name']}: {one['space']}, {spent}{' (off since a restore)' * one['suspended']}"


@peer.command("remove")
@click.argument("name")
@with_client
def remove_peer(name: str, client: Client) -> None:
    """End NAME's token at once, and cancel its open tasks."""
    client.request("DELETE", path("peers", name))
    show(f"{name} is removed.")
