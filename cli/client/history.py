"""`nightdesk traj` and `nightdesk recap`: reading and searching what has happened."""

import re
from collections import defaultdict
from contextlib import suppress
from datetime import datetime, timedelta

import click

from nightdesk.cli.client.http import Client, Json, given, path, with_client
from nightdesk.cli.client.status import show_step
from nightdesk.cli.options import json_option
from nightdesk.cli.terminal import aside, listing, show, show_json
from nightdesk.shared.base.text import headline

space_option = click.option("--space", help="[default: all of yours]")


def moment(value: str) -> datetime:
    with suppress(ValueError, OverflowError):
        if ago := re.fullmatch("([0-9]+)([mhdw])", value):
            unit = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}[ago[2]]
            return datetime.now().astimezone() - timedelta(**{unit: int(ago[1])})
        return datetime.fromisoformat(value).astimezone()
    raise ValueError(f"{value!r} is not a time such as 2031-05-06 or 2031-05-06T09:00, nor an age such as 8h or 7d.")


@click.group()
def traj() -> None:
    """Read trajectories: a session's (s7), or a space's Router's (router:team) or Watchdog's."""


@traj.command("list")
@space_option
@json_option
@with_client
def list_trajectories(space: str | None, as_json: bool, client: Client) -> None:
    """Show each trajectory, the most recently active last."""
    found = sorted(client.items(path("trajectories"), **given(space=space)), key=lambda one: one["ts"])
    width = max((len(one["id"]) for one in found), default=0)

    def line(one: Json) -> str:
        about = f"{one['standing']['label']}: {headline(one['brief'], 60)}" if one["standing"] else ""
        return f"{one['id']:<{width}}  {_local(one['ts'])} {one['steps']:>6} steps  {about}".rstrip()

    listing(found, line, as_json=as_json, hint="There are no trajectories.")


@traj.command()
@click.argument("trajectory", default="router:team")
@click.option("-n", "count", type=click.IntRange(1, 1000), default=10, show_default=True, help="How many steps.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing new steps, until Ctrl-C.")
@json_option
@with_client
def tail(trajectory: str, count: int, follow: bool, as_json: bool, client: Client) -> None:
    """Show a TRAJECTORY's last steps; by default, the team's Router's."""
    write = show_json if as_json else show_step
    before = client.get(path("status"))["last_event"]  # first, so that no step falls between the two
    steps = client.get(path("trajectories", trajectory, "steps"), last=count)["items"]
    for step in steps:
        write(step)
    with suppress(KeyboardInterrupt):
        for _, kind, step in client.follow(before) if follow else ():
            if kind == "step" and step["trajectory"] == trajectory and _number(step) > _number(steps[-1]):
                write(step)


@traj.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--in", "trajectory", metavar="TRAJECTORY", help="Only its steps.")
@space_option
@click.option("--limit", type=click.IntRange(1, 100), default=20, show_default=True)
@json_option
@with_client
def search(
    words: tuple[str, ...], trajectory: str | None, space: str | None, limit: int, as_json: bool, client: Client
) -> None:
    """Search steps and talk, as the agent's `recall` does. Exits with 1 if nothing is found."""
    found = client.get(path("search"), limit=limit, **given(q=" ".join(words), trajectory=trajectory, space=space))
    if found["indexing"]:
        aside("The index is still catching up, so some steps may be missing.")
    if as_json:
        show_json(*found["items"])
    for hit in [] if as_json else found["items"]:
        again = f", {hit['times']} times up to {hit['latest']}" if hit["times"] > 1 else ""
        some = " (a loose match)" if hit["partial"] else ""
        show(f"{hit['id']} in {hit['place']}, by {hit['by']}, {_local(hit['ts'])}{again}{some}", "cyan")
        show(f"    {headline(hit['text'] if len(hit['text']) <= 200 else hit['sentence'], 500)}")
    if not found["items"]:
        aside("Nothing was found.")
        raise SystemExit(1)


@traj.command()
@click.argument("session", required=False)
@json_option
@with_client
def tree(session: str | None, as_json: bool, client: Client) -> None:
    """Show which sessions forked which: all of them, or the whole family of one SESSION."""
    children = defaultdict(list)
    sessions = {one["id"]: one for one in client.items(path("sessions"))}
    for one in sessions.values():
        children[one["parent"]].append(one)
    roots = children[None]
    if session:
        roots = [client.get(path("sessions", session))]
        while roots[0]["parent"]:
            roots = [sessions[roots[0]["parent"]]]

    def draw(one: Json, branch: str, below: str) -> None:
        if as_json:
            show_json(one)
        else:
            show(f"{branch}{one['id']} {one['standing']['label']}: {headline(one['brief'], 70)}")
        for child in children[one["id"]]:
            last = child is children[one["id"]][-1]
            draw(child, below + ("└─ " if last else "├─ "), below + ("   " if last else "│  "))

    for root in roots:
        draw(root, "", "")
    if not roots:
        aside("There are no sessions.")


@traj.command()
@click.argument("trajectories", nargs=-1)
@space_option
@with_client
def export(trajectories: tuple[str, ...], space: str | None, client: Client) -> None:
    """Print every step of these TRAJECTORIES, or of all, as JSON lines."""
    for name in trajectories or [one["id"] for one in client.items(path("trajectories"), **given(space=space))]:
        show_json(*client.items(path("trajectories", name, "steps")))


@click.command()
@click.option(
    "--since",
    type=moment,
    metavar="WHEN",
    default="1d",
    show_default=True,
    help="A date, a time, or an age such as 7d.",
)
@click.option("--until", type=moment, metavar="WHEN", help="[default: now]")
@space_option
@click.option("--plain", is_flag=True, help="List the episodes, and call no model.")
@json_option
@with_client
def recap(
    since: datetime, until: datetime | None, space: str | None, plain: bool, as_json: bool, client: Client
) -> None:
    """Tell a period's themes and episodes."""
    period = given(since=since.isoformat(), until=until.isoformat() if until else None, space=space)
    told = client.post(path("recap"), period | {"plain": plain})
    if as_json:
        return show_json(told)
    if told["problem"]:
        aside(f"This is a plain listing, because {told['problem']}.")
    if told["text"]:
        show(told["text"])
    else:
        for episode in told["episodes"]:
            _show_episode(episode)
    if told["omitted"]:
        aside(f"Quieter threads that are left out: {told['omitted']}. A shorter period shows more.")
    if not told["episodes"]:
        aside("Nothing happened in that period.")
    return None


def _show_episode(episode: Json) -> None:
    show(f"{_local(episode['ts'])}  {episode['thread']} ({episode['space']})", "cyan")
    show(f"    {episode['sender']}: {episode['text']}")
    for work in episode["work"]:
        show(f"    {work['session']} {work['label']}: {work['brief']}")
    if episode["answer"]:
        show(f"    nightdesk: {episode['answer']}")


def _number(step: Json) -> int:
    return int(step["id"].removeprefix("st"))


def _local(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"
