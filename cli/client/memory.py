"""`nightdesk mem`: listing and changing the agent's memories."""

from pathlib import Path
from typing import Any

import click

from nightdesk.cli.options import data_option, json_option
from nightdesk.cli.terminal import aside, show, show_json
from nightdesk.shared.base.text import clean

_KIND = click.Choice(["fact", "preference", "goal"])


@click.group()
def mem() -> None:
    """List, add, edit and delete the agent's facts, preferences and goals."""


@mem.command("list")
@click.option("--kind", type=_KIND)
@click.option("--space", help="[default: all of yours]")
@json_option
@data_option
def list_memories(kind: str | None, space: str | None, as_json: bool, data: Path) -> None:
    """Show each memory, with its space and source."""
    from nightdesk.cli.client.http import Client, path

    client = Client(data)
    filters: dict[str, Any] = {key: clean(value) for key, value in (("kind", kind), ("space", space)) if value}
    memories = list(client.items(path("memories"), **filters))
    for one in memories:
        if as_json:
            show_json(one)
        else:
            about = f"{one['space']}, {one['person']}, {one['source']}, {one['ts'][:10]}"
            show(f"{one['id']:<7}{one['kind']:<11} {one['text']}  ({about})")
    if not memories and not as_json:
        aside(f"No memories. To add one: {client.command('mem', 'add', 'TEXT')}")


@mem.command("add")
@click.argument("text", nargs=-1, required=True)
@click.option("--kind", type=_KIND, default="fact", show_default=True)
@click.option("--space", help="[default: team]")
@click.option("--private", is_flag=True, help="Keep it in your own space.")
@data_option
def add_memory(text: tuple[str, ...], kind: str, space: str | None, private: bool, data: Path) -> None:
    """Have the agent remember TEXT."""
    from nightdesk.cli.client.http import Client, path

    if private and space:
        raise click.UsageError("Give --private or --space, not both.")
    client = Client(data)
    space = f"private:{client.person}" if private else clean(space or "team")
    added = client.post(
        path("memories"), {"text": clean(" ".join(text)), "kind": kind, "space": space}, sender=client.person
    )
    show(f"Remembered as {added['id']}, in {added['space']}.")


@mem.command("edit")
@click.argument("memory")
@click.argument("text", nargs=-1)
@click.option("--kind", type=_KIND)
@data_option
def edit_memory(memory: str, text: tuple[str, ...], kind: str | None, data: Path) -> None:
    """Give a MEMORY, such as mem3, a new TEXT or kind."""
    from nightdesk.cli.client.http import Client, path

    client, change = Client(data), {"text": clean(" ".join(text)) if text else None, "kind": kind}
    edited = client.request("PATCH", path("memories", memory), json=change, params={"sender": client.person}).json()
    show(f"{edited['id']} is now the {edited['kind']}: {edited['text']}")


@mem.command("delete")
@click.argument("memory")
@data_option
def delete_memory(memory: str, data: Path) -> None:
    """Have the agent forget a MEMORY, such as mem3."""
    from nightdesk.cli.client.http import Client, path

    Client(data).request("DELETE", path("memories", memory))
    show(f"{memory} is deleted.")
