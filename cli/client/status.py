"""`nightdesk status`: shows the service's health and sessions, or one session's steps."""

import sys
from collections.abc import Sequence
from textwrap import indent

from nightdesk.cli import screen
from nightdesk.cli.client import machines
from nightdesk.cli.client.http import Client, Json, path
from nightdesk.cli.terminal import aside, inert, show, show_json
from nightdesk.shared.base.text import headline

_STEP_COLOURS = {"events": "cyan", "reply": "green", "note": "yellow"}


def show_service(client: Client, *, as_json: bool) -> None:
    status = client.get(path("status")) | {
        "url": client.url,
        "approvals": list(client.items(path("approvals"), state="pending")),
        "sessions": list(client.items(path("sessions"), state=["queued", "running", "waiting"])),
    }
    if as_json:
        show_json(status)
        return
    _show_health(status)
    if screen.is_terminal(sys.stdout):
        _show_tables(status)
    else:
        _show_lines(status)
    if not status["sessions"]:
        show("No session is running.")


def _show_health(status: Json) -> None:
    state = "ready" if status["ready"] else "starting" if status["starting"] else "not ready"
    show(f"Nightdesk at {status['url']} is {state}.", "green" if status["ready"] else "yellow")
    for problem in (*status["problems"], *status["mind_problems"]):
        show(f"  {problem}", "yellow")
    for machine in status["machines"]:
        show(f"Machine {machines.describe(machine)}")
    for channel in status["channels"]:
        show(f"Channel {channel['source']}: {channel['problem'] or 'no problem seen'}", channel["problem"] and "yellow")
    for problem in status["login_problems"]:
        show(f"OAuth: {problem}", "yellow")
    for key, what in (
        ("pending_triggers", "Triggers waiting for the Router"),
        ("pending_messages", "Messages waiting to be delivered"),
        ("failed_messages", "Messages that could not be delivered"),
    ):
        if status[key]:
            show(f"{what}: {status[key]}")


def _tag(session: Json) -> str:
    return "".join(f"({kind}) " for kind in ("speculative", "investigating") if session[kind])


def _show_lines(status: Json) -> None:
    for approval in status["approvals"]:
        show(f"{approval['id']:<6}{_decision(approval)}", "yellow")
    width = max((len(session["standing"]["label"]) for session in status["sessions"]), default=0)
    for session in status["sessions"]:
        label, brief = session["standing"]["label"], _tag(session) + headline(session["brief"], 70)
        show(f"{session['id']:<6}{label:<{width}}  {session['requester']:<14} {brief}")
        if need := _need(session):
            show(f"{'':<6}{need}", "yellow")


def _show_tables(status: Json) -> None:
    needs = [(approval["id"], _decision(approval)) for approval in status["approvals"]]
    needs += [(session["id"], need) for session in status["sessions"] if (need := _need(session))]
    _table("Needs you", [("yellow", row) for row in needs])
    rows = []
    for one in status["sessions"]:
        brief = _tag(one) + headline(one["brief"])
        style = "dim" if one["speculative"] else "green" if one["standing"]["tone"] == "running" else ""
        rows.append((style, (one["id"], one["standing"]["label"], headline(one["requester"], 24), brief)))
    _table("Sessions", rows)


def _table(title: str, rows: Sequence[tuple[str, Sequence[str]]]) -> None:
    """Print a table whose rows are each a style and its cells. The last cell wraps."""
    from rich.table import Column, Table
    from rich.text import Text

    if not rows:
        return
    table = Table.grid(*(Column(no_wrap=True) for _ in rows[0][1][1:]), Column(overflow="fold"), padding=(0, 2))
    for style, cells in rows:
        table.add_row(*(Text(inert(cell), style) for cell in cells))
    screen.console().print(f"\n{title}", style="bold")
    screen.console().print(table)


def _decision(approval: Json) -> str:
    return f"for {approval['approver']} to approve or deny: {headline(approval['summary'])}"


def _need(session: Json) -> str | None:
    """Return what holds the session up, unless it is shown above: an approval, or a problem of the whole service."""
    if session["question"]:
        return f"asks in {session['threads'][0]}: {headline(session['question'])}"
    standing = session["standing"]
    is_told = standing["code"] in ("approval", "halted", "no_model", "no_worker")
    return standing["detail"] if standing["tone"] == "waiting" and not is_told else None


def show_session(client: Client, ref: str, *, as_json: bool) -> None:
    session = client.get(path("sessions", ref))
    connections = list(client.items(path("sessions", ref, "connections")))
    if as_json:
        show_json(session | {"steps": list(client.items(path("sessions", ref, "steps"))), "connections": connections})
        return
    standing = session["standing"]
    show(f"{session['id']} is {standing['label']}, for {session['requester']} in {', '.join(session['threads'])}")
    if standing["detail"]:
        show(standing["detail"], "yellow")
    for step in client.items(path("sessions", ref, "steps")):
        show_step(step)
    for one in connections:
        show(f"Connections to {one['host']}: {one['allowed']} allowed, {one['refused']} refused")
    if not session.get("agent"):
        aside(f"To see what it changed: {client.command('apply', session['id'], '--dry-run')}")


def show_step(step: Json) -> None:
    show(f"{step['id']} {step['type']} from {step['source']}", _STEP_COLOURS.get(step["type"]))
    show(indent(step["content"], "    "))
