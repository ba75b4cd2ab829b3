"""`nightdesk audit`: reading and exporting the audit log."""

from datetime import datetime

import click

from nightdesk.cli.client.history import moment
from nightdesk.cli.client.http import Client, Json, given, path, with_client
from nightdesk.cli.options import json_option
from nightdesk.cli.terminal import inert, listing


@click.command()
@click.option("--action", help="Only this action, such as approved or private-space-opened.")
@click.option("--actor", metavar="NAME", help="Only what this person did, or what an operator did in their name.")
@click.option("--subject", metavar="NAME", help="Only what was done to this person, secret, host, space or id.")
@click.option("--since", type=moment, metavar="WHEN", help="A date, a time, or an age such as 7d.")
@click.option("--until", type=moment, metavar="WHEN", help="[default: now]")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@with_client
def audit(
    since: datetime | None, until: datetime | None, as_csv: bool, as_json: bool, client: Client, **names: str | None
) -> None:
    """Show who did what, oldest first. For operators."""
    if as_csv and as_json:
        raise click.UsageError("Pass --csv or --json, not both")
    wanted = given(since=since.isoformat() if since else None, until=until.isoformat() if until else None, **names)
    if as_csv:
        export = client.request("GET", path("audit", "export"), params=wanted | {"format": "csv"})
        click.echo(inert(export.text), nl=False)
    else:
        listing(client.items(path("audit"), **wanted), _line, as_json=as_json, hint="No entry matches.")


def _line(entry: Json) -> str:
    when = datetime.fromisoformat(entry["ts"]).astimezone()
    who = entry["actor"] + (f" as {entry['acting_as']}" if entry["acting_as"] else "")
    notes = {"via": entry["via"], "in": entry["space"] != entry["subject"] and entry["space"], **entry["detail"]}
    more = (f"{key} {' '.join(value) if isinstance(value, list) else value}" for key, value in notes.items() if value)
    what = " ".join(filter(None, (entry["action"], entry["subject"])))
    return " ".join(f"{entry['id']} {when:%Y-%m-%d %H:%M:%S} {who}: {what} ({', '.join(more)})".splitlines())
