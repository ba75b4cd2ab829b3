"""`nightdesk mcp`: listing and ending the standing approvals of MCP tools."""

from pathlib import Path
from typing import Any

import click

from nightdesk.cli.options import data_option, json_option
from nightdesk.cli.terminal import listing, show


@click.group()
def mcp() -> None:
    """List and end the standing approvals of MCP tools."""


@mcp.command("list")
@json_option
@data_option
def list_standing(as_json: bool, data: Path) -> None:
    """Show the tools that were approved with `always`."""
    from nightdesk.cli.client.http import Client, path

    def line(one: dict[str, Any]) -> str:
        off = " (off since a restore)" if one["suspended"] else ""
        return (
            f"{one['id']}: {one['tool']} of {one['server']}, in {one['space']}, approved by {one['approved_by']}{off}"
        )

    found = Client(data).items(path("mcp", "standing"))
    listing(found, line, as_json=as_json, empty="No tool has a standing approval.")


@mcp.command()
@click.argument("approval")
@data_option
def remove(approval: str, data: Path) -> None:
    """End a standing APPROVAL, such as a3."""
    from nightdesk.cli.client.http import Client, path

    Client(data).request("DELETE", path("mcp", "standing", approval))
    show(f"{approval} no longer stands, so the tool's next call asks again.")
