"""`nightdesk mcp`: listing and ending the standing approvals of MCP tools."""

import click

from nightdesk.cli.client.http import Client, Json, path, with_client
from nightdesk.cli.options import json_option
from nightdesk.cli.terminal import listing, show


@click.group()
def mcp() -> None:
    """List and end the standing approvals of MCP tools."""


@mcp.command("list")
@json_option
@with_client
def list_standing(as_json: bool, client: Client) -> None:
    """Show the tools that were approved with `always`."""

    def line(one: Json) -> str:
        off = " (off since a restore)" if one["suspended"] else ""
        return (
            f"{one['id']}: {one['tool']} of {one['server']}, in {one['space']}, approved by {one['approved_by']}{off}"
        )

    found = client.items(path("mcp", "standing"))
    listing(found, line, as_json=as_json, empty="No tool has a standing approval.")


@mcp.command()
@click.argument("approval")
@with_client
def remove(approval: str, client: Client) -> None:
    """End a standing APPROVAL, such as a3."""
    client.request("DELETE", path("mcp", "standing", approval))
    show(f"{approval} no longer stands, so the tool's next call asks again.")
