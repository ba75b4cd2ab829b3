"""`nightdesk bench`: runs the benchmark's parts and prints their tables."""

import importlib
import json
import math
import os
import platform
import signal
import tempfile
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nightdesk.cli.evaluate import command as scoring
from nightdesk.cli.options import check_writable, config_option, data_option
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline

if TYPE_CHECKING:
    from rich.table import Table

    from nightdesk.bench import results

_PARTS = {
    "day": "day.compare",
    "stress": "day.stress",
    "overhead": "overhead.compare",
    "workers": "overhead.scaling.workers",
    "sessions": "overhead.scaling.sessions",
    "soak": "overhead.soak",
    "context": "memory.long_context",
    "pages": "pages",
    "purge": "memory.purging",
    "environment": "overhead.environment",
    "checkout": "overhead.large_checkout",
    "recall": "memory.locomo",
    "search": "memory.scale",
}
_ARMS = ("nightdesk", "no-forwarding", "no-rules", "single")
_SANDBOXES = ("bubblewrap", "docker")
_PICTURES = (".png", ".svg", ".pdf")
_FILE = click.Path(dir_okay=False, path_type=Path)

Measure = Callable[["results.Run"], list["results.Table"]]


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option("--scale", type=click.FloatRange(0.001, 1), default=1.0, help="Shrink the work, for a quick look.")
@click.option("--repeats", type=click.IntRange(1, 100), default=5, help="[default: 5]")
@click.option(
    "--arm", "arms", multiple=True, type=click.Choice(_ARMS), help="Play the day in this arm only. Repeatable."
)
@click.option(
    "--sandbox", "sandboxes", multiple=True, type=click.Choice(_SANDBOXES), help="Measure in this sandbox. Repeatable."
)
@click.option(
    "--distributed",
    nargs=2,
    metavar="DATABASE_URL REDIS_URL",
    help="For the part overhead or workers: an empty database, and a Redis that nothing else uses.",
)
@click.option(
    "--project",
    type=(click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path), str),
    metavar="DIR TESTS",
    help="For the part environment: a project that has a setup, and the command that runs its tests.",
)
@click.option(
    "--locomo",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For the part recall: the data file of the LoCoMo benchmark.",
)
@click.option("--embedding", metavar="NAME", help="The local model for the parts recall and search. [default: local]")
@click.option(
    "--postgresql",
    nargs=2,
    metavar="URL URL",
    help="For the part search: two empty PostgreSQL databases, to fill and time it in too.",
)
@click.option("--model", metavar="NAME", help="Run `nightdesk eval --model NAME` in place of the parts.")
@click.option("--json", "file", type=_FILE, help="Also write the results here.")
@click.option("--plot", type=_FILE, help="Draw the parts day and stress here.")
@data_option
@config_option
def bench(
    parts: tuple[str, ...],
    scale: float,
    repeats: int,
    arms: tuple[str, ...],
    sandboxes: tuple[str, ...],
    distributed: tuple[str, str] | None,
    project: tuple[Path, str] | None,
    locomo: Path | None,
    embedding: str | None,
    postgresql: tuple[str, str] | None,
    model: str | None,
    file: Path | None,
    plot: Path | None,
    data: Path,
    config: Path | None,
) -> None:
    """Measure the service in a scratch folder, on a scripted model. Only --model needs a key or reads settings."""
    from rich.console import Console

    from nightdesk.bench.results import Run

    if math.isnan(scale):
        raise click.UsageError("--scale needs a number")
    check_writable(file, plot)
    if model is not None:
        if parts or arms or sandboxes or distributed or project or locomo or embedding or postgresql or plot:
            raise click.UsageError("--model goes with no part. Run `nightdesk eval --model NAME` by itself")
        from nightdesk.cli.evaluate import scene

        sample = math.ceil(scale * len(scene.load("router")))
        click.get_current_context().invoke(
            scoring.evaluate, model=model, sample=sample, file=file, data=data, config=config
        )
        return
    # The part search needs 1 GB of disk, and the part workers a database of its own.
    runs = {"environment": bool(project), "recall": bool(locomo), "search": False, "workers": False}
    usual = [part for part in _PARTS if runs.get(part, True)]
    measures = {part: _measure(part) for part in parts or usual}
    if ("environment" in measures) != bool(project):
        raise click.UsageError("The part environment and --project go together")
    if project:
        _check(sandboxes or ["bubblewrap"], None)
        measures["environment"] = partial(
            measures["environment"], project=project[0], test=project[1], sandboxes=sandboxes
        )
    _add_search_options(measures, locomo, embedding, postgresql)
    if arms:
        if "day" not in measures:
            raise click.UsageError("--arm is for the part day")
        measures["day"] = partial(measures["day"], arms=arms)
    if "workers" in measures:
        if not distributed or "overhead" in measures:
            raise click.UsageError("The part workers needs --distributed, with a database that overhead does not fill")
        _check([], distributed)
        measures["workers"], distributed = partial(measures["workers"], cluster=distributed), None
    if "overhead" not in measures:
        if distributed or (sandboxes and not project):
            raise click.UsageError("--sandbox is for the part overhead, and --distributed for overhead or workers")
    elif sandboxes or distributed:
        _check(sandboxes, distributed)
        measures["overhead"] = partial(measures["overhead"], sandboxes=dict.fromkeys(sandboxes), cluster=distributed)
    draw = _drawing(plot, measures) if plot else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its services and its folder go too
    tables = {}
    try:
        for part, measure in measures.items():
            with (
                tempfile.TemporaryDirectory(prefix="nightdesk-bench-") as folder,
                Console(stderr=True).status(part) as status,
            ):
                run = Run(Path(folder), status.update, scale, repeats)
                tables[part] = measure(run)
            for table in tables[part]:
                Console(markup=False).print(_drawn(table))
            if run.failures:
                click.echo(f"The part {part} was cut short, so its figures are of fewer repeats.", err=True)
                raise run.failures[0]
    finally:  # a part that fails loses none before it
        if file and tables:
            about = {"scale": scale, "system": platform.platform(), "cores": os.cpu_count()}
            found = {part: list(map(asdict, each)) for part, each in tables.items()}
            file.write_text(json.dumps({"run": about, **found}, indent=1))
        if draw and tables.keys() & {"day", "stress"}:
            draw(tables)


def _measure(part: str) -> Callable[..., list["results.Table"]]:
    measure: Measure = importlib.import_module(f"nightdesk.bench.{_PARTS[part]}").measure
    return measure


def _add_search_options(
    measures: dict[str, Callable[..., list["results.Table"]]],
    locomo: Path | None,
    embedding: str | None,
    postgresql: tuple[str, str] | None,
) -> None:
    parts = measures.keys() & {"recall", "search"}
    if ("recall" in measures) != bool(locomo):
        raise click.UsageError("The part recall and --locomo go together")
    if embedding is not None and not (parts and embedding.partition("/")[0] == "local"):
        raise click.UsageError("--embedding is for the parts recall and search, and takes local or local/MODEL")
    for part in parts:
        measures[part] = partial(measures[part], embedding=embedding or "local")
    if postgresql:
        if "search" not in measures or postgresql[0] == postgresql[1]:
            raise click.UsageError("--postgresql is for the part search, and takes two different databases")
        for address in postgresql:
            if not address.startswith("postgres"):
                raise click.UsageError("--postgresql takes addresses such as postgresql://user@host/small")
            _check_empty(address)
        measures["search"] = partial(measures["search"], postgresql=postgresql)
    if locomo:
        from nightdesk.bench.memory.locomo import read

        measures["recall"] = partial(measures["recall"], conversations=read(locomo))


def _check(sandboxes: Collection[str], distributed: tuple[str, str] | None) -> None:
    """Check the sandboxes and servers."""
    import redis

    from nightdesk.daemon.sandboxes import sandbox_kinds
    from nightdesk.shared.turns.slots import connect

    for kind in sandboxes:
        if problem := sandbox_kinds.problem(kind):
            raise UserError(problem)
    if not distributed:
        return
    _check_empty(distributed[0])
    try:
        connect(distributed[1]).ping()
    except (ValueError, redis.RedisError) as error:
        raise UserError(f"Cannot reach Redis: {headline(str(error), 200)}") from None


def _check_empty(address: str) -> None:
    """Check that the database is empty, or the scripted model would take real work."""
    import sqlalchemy

    from nightdesk.shared.db.database import create_engine

    try:
        if sqlalchemy.inspect(create_engine(address, 15)).get_table_names():
            raise UserError("The benchmark fills the database that it is given, so that has to be empty")
    except sqlalchemy.exc.DBAPIError as error:
        raise UserError(f"Cannot reach the database: {headline(str(error.orig), 200)}") from None


def _drawing(file: Path, parts: Collection[str]) -> Callable[[dict[str, list["results.Table"]]], None]:
    """Return the function that draws the plot, after checking now, before the long run, that it can be drawn."""
    if "day" not in parts and "stress" not in parts:
        raise click.UsageError("--plot draws the parts day and stress, so name one of them")
    if file.suffix.lower() not in _PICTURES:
        raise click.UsageError(f"The name after --plot must end in one of {', '.join(_PICTURES)}")
    if not find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: install it, or Nightdesk with its extra `plot`")
    from nightdesk.bench.day import plot

    return partial(plot.draw, file=file)


def _drawn(found: "results.Table") -> "Table":
    from rich import box
    from rich.table import Table

    table = Table(*found.columns, title=found.title, caption=found.note, box=box.SIMPLE_HEAD)
    for row in found.rows:
        table.add_row(*map(str, row))
    return table
