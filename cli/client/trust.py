"""The commands for sharing a service: people, secrets, approvals, usage and the panic button."""

import sys
from textwrap import indent

import click

from nightdesk.cli.client.http import Client, Json, path, with_client
from nightdesk.cli.options import json_option
from nightdesk.cli.terminal import aside, listing, show, show_json


@click.group()
def person() -> None:
    """Give people API tokens of their own, and revoke their access."""


@person.command("add")
@click.argument("name")
@click.option("--space", multiple=True, metavar="private:ID", help="A shared private space that they belong to.")
@with_client
def add_person(name: str, space: tuple[str, ...], client: Client) -> None:
    """Print a new token for NAME, which ends any that they had."""
    issued = client.post(path("people", name, "token"), {"spaces": list(space) or None})
    aside(f"{name} sets NIGHTDESK_URL, and this as NIGHTDESK_API_TOKEN. It is shown only once.")
    show(issued["token"])


@person.command("list")
@json_option
@with_client
def list_people(as_json: bool, client: Client) -> None:
    """Show everyone who has been given a token, or has signed on."""
    listing(client.items(path("people"), id="name"), _person_line, as_json=as_json)


def _person_line(one: Json) -> str:
    notes = {"member": "signs on", "operator": "signs on as an operator", "ended": "their sign-on has ended"}
    notes["refused"] = "refused by the provider: no access until they sign on again, or are admitted"
    note = "revoked" if one["revoked"] else notes.get(one["sign_on"], None if one["token"] else "has no token")
    return " ".join([one["name"], *one["spaces"], *([f"({note})"] if note else [])])


@person.command("revoke")
@click.argument("name")
@with_client
def revoke_person(name: str, client: Client) -> None:
    """End NAME's access at once: their token, sign-ins, channels, machines and schedules."""
    client.post(path("people", name, "revoke"))
    show(f"{name} is revoked.")
    aside(f"Their running sessions go on. To let them back in: {client.command('person', 'admit', name)}")


@person.command("admit")
@click.argument("name")
@with_client
def admit_person(name: str, client: Client) -> None:
    """Give NAME their access back, or let a new account at the provider take the name."""
    client.post(path("people", name, "admit"))
    show(f"{name} is admitted: their channels, machines and schedules work.")
    aside("For the dashboard they sign on again, if [sso] lets them in, or need a new token from `person add`.")


@click.group()
def secret() -> None:
    """Give commands secrets that no model sees."""


@secret.command("set")
@click.argument("name")
@click.option("--space", multiple=True, default=["team"], show_default=True, help="Whose commands get it.")
@click.option("--host", multiple=True, help="Send it only to this host, and give commands a placeholder.")
@click.option("--investigate", is_flag=True, help="It can only read, so give it to investigations too.")
@with_client
def set_secret(name: str, space: tuple[str, ...], host: tuple[str, ...], investigate: bool, client: Client) -> None:
    """Store the variable NAME. Its value is asked for, or read from standard input."""
    if sys.stdin.isatty():
        value = click.prompt(name, hide_input=True, err=True)
    else:
        value = sys.stdin.buffer.read().decode("utf-8-sig", "replace").rstrip("\r\n")
    grant = {"spaces": list(space), "hosts": list(host), "investigate": investigate}
    client.request("PUT", path("secrets", name), json={"value": value, **grant})
    if host:
        show(f"Commands in {', '.join(space)} now have a placeholder in ${name}, which works for {', '.join(host)}.")
    else:
        show(f"Commands in {', '.join(space)} now have ${name}.")
        aside("They can read its value. With --host, it stays outside the sandbox.")


@secret.command("list")
@json_option
@with_client
def list_secrets(as_json: bool, client: Client) -> None:
    """Show the secrets' names, spaces and hosts."""
    found = client.items(path("secrets"), id="name")
    listing(found, _secret_line, as_json=as_json)


def _secret_line(one: Json) -> str:
    where = f" (only for {', '.join(one['hosts'])})" if one["hosts"] else ""
    return f"{one['name']}: {', '.join(one['spaces'])}{where}{', also for investigations' * one['investigate']}"


@secret.command("remove")
@click.argument("name")
@with_client
def remove_secret(name: str, client: Client) -> None:
    """Stop giving NAME to commands."""
    client.request("DELETE", path("secrets", name))
    show(f"New commands no longer get ${name}.")


@click.command()
@json_option
@with_client
def approvals(as_json: bool, client: Client) -> None:
    """Show the actions that wait for someone's approval."""
    pending = list(client.items(path("approvals"), state="pending"))
    if as_json:
        show_json(*pending)
        return
    for one in pending:
        show(f"{one['id']}, for {one['approver']} to decide: {one['summary']}", "yellow")
        show(indent(one["text"], "  | ", lambda line: True))
    if not pending:
        show("Nothing waits for approval.")


@click.command()
@click.argument("approval")
@click.option("--always", is_flag=True, help="For a host or an MCP tool: don't ask again in that space.")
@with_client
def approve(approval: str, always: bool, client: Client) -> None:
    """Let an action that waits for you go ahead."""
    _decide(client, approval, "approve", always=always)


@click.command()
@click.argument("approval")
@with_client
def deny(approval: str, client: Client) -> None:
    """Refuse an action that waits for you."""
    _decide(client, approval, "deny")


def _decide(client: Client, approval: str, verb: str, *, always: bool = False) -> None:
    decided = client.post(path("approvals", approval, verb), sender=client.person, always=always)
    show(f"{decided['id']} is {decided['state']}{' from now on' if decided['always'] else ''}.")


@click.command()
@click.argument("trigger")
@with_client
def release(trigger: str, client: Client) -> None:
    """Pass an outsider's message on to the agent, as your own request."""
    released = client.post(path("triggers", trigger, "release"), sender=client.person)
    show(f"{trigger} {'was released before' if released['duplicate'] else 'is released'}, as {released['id']}.")


@click.command()
@click.option("--by", type=click.Choice(["day", "person", "role", "session"]), multiple=True, help="[default: all]")
@click.option("--days", type=click.IntRange(1, 3660), default=7, show_default=True, help="Counting today, in UTC.")
@json_option
@with_client
def usage(by: tuple[str, ...], days: int, as_json: bool, client: Client) -> None:
    """Show what model calls have cost."""
    unpriced = False
    for key in by or ("day", "person", "role", "session"):
        page = client.get(path("usage"), by=key, days=days, limit=1000 if by or as_json else 10)
        if as_json:
            show_json(*({"by": key} | row for row in page["items"]))
            if page["more"]:
                aside(f"Only the first 1,000 rows by {key} are shown. Pass fewer --days.")
            continue
        show(f"{key.capitalize():<22}{'Calls':>8}{'Tokens':>14}{'Cached':>14}{'USD':>10}", "cyan")
        for row in page["items"]:
            amounts = f"{row['calls']:>8,}{row['tokens']:>14,}{row['cached_tokens']:>14,}{row['usd']:>10.2f}"
            show(f"{row['key'] or '(Router and judge)':<22}{amounts}{'*' if row['unpriced_tokens'] else ''}")
            unpriced |= row["unpriced_tokens"] > 0
        show(f"... more with --by {key}\n" if page["more"] else "")
    if unpriced:
        aside("* Leaves out calls to a model whose price is unknown.")


@click.command()
@with_client
def halt(client: Client) -> None:
    """Stop all model calls and jobs, until `resume`."""
    client.post(path("halt"))
    show("Halted. Requests are still stored. A machine that is offline stops its jobs when it is back.")


@click.command()
@click.argument("session", required=False)
@with_client
def resume(session: str | None, client: Client) -> None:
    """End a halt, or give a SESSION its budget again."""
    client.post(path("sessions", session, "resume") if session else path("resume"))
    show(f"Resumed {session}." if session else "Resumed.")
