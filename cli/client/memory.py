"""`nightdesk mem`: listing and changing the agent's memories."""

from pathlib import Path

import click

from nightdesk.cli.client.http import Client, Json, given, path, with_client
from nightdesk.cli.options import data_option, json_option
from nightdesk.cli.terminal import listing, show
from nightdesk.shared.base.text import clean

_KIND = click.Choice(["fact", "preference", "goal"])


@click.group()
def mem() -> None:
    """List, add, edit and delete the agent's facts, preferences and goals."""


@mem.command("list")
@click.option("--kind", type=_KIND)
@click.option("--space", help="[default: all of yours]")
@json_option
@with_client
def list_memories(kind: str | None, space: str | None, as_json: bool, client: Client) -> None:
    """Show each memory, with its space and source."""

    def line(one: Json) -> str:
        about = f"{one['space']}, {one['person']}, {one['source']}, {one['ts'][:10]}"
        about += f", replaced by {one['replaced_by']}" if one["replaced_by"] else ""
        return f"{one['id']:<7}{'replaced' if one['replaced_by'] else one['kind']:<11} {one['text']}  ({about})"

    found = client.items(path("memories"), **given(kind=kind, space=space or None))
    listing(found, line, as_json=as_json, hint=f"No memories. To add one: {client.command('mem', 'add', 'TEXT')}")


@mem.command("add")
@click.argument("text", nargs=-1, required=True)
@click.option("--kind", type=_KIND, default="fact", show_default=True)
@click.option("--space", help="[default: team]")
@click.option("--private", is_flag=True, help="Keep it in your own space.")
@click.option("--replaces", metavar="MEMORY", help="A memory that it contradicts, which stays on record.")
@data_option
def add_memory(
    text: tuple[str, ...], kind: str, space: str | None, private: bool, replaces: str | None, data: Path
) -> None:
    """Have the agent remember TEXT."""
    if private and space:
        raise click.UsageError("Give --private or --space, not both.")
    client = Client(data)
    space = f"private:{client.person}" if private else clean(space or "team")
    new = {"text": clean(" ".join(text)), "kind": kind, "space": space, **given(replaces=replaces and clean(replaces))}
    added = client.post(path("memories"), new, sender=client.person)
    show(f"Remembered as {added['id']}, in {added['space']}.")


@mem.command("edit")
@click.argument("memory")
@click.argument("text", nargs=-1)
@click.option("--kind", type=_KIND)
@with_client
def edit_memory(memory: str, text: tuple[str, ...], kind: str | None, client: Client) -> None:
    """Give a MEMORY, such as mem3, a new TEXT or kind."""
    change = {"text": clean(" ".join(text)) if text else None, "kind": kind}
    edited = client.request("PATCH", path("memories", memory), json=change, params={"sender": client.person}).json()
    show(f"{edited['id']} is now the {edited['kind']}: {edited['text']}")


@mem.command("delete")
@click.argument("memory")
@with_client
def delete_memory(memory: str, client: Client) -> None:
    """Have the agent forget a MEMORY, such as mem3."""
    client.request("DELETE", path("memories", memory))
    show(f"{memory} is deleted.")
