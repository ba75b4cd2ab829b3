"""Options that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path

import click

data_option = click.option(
    "--data",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=lambda: Path.home() / ".nightdesk",
    envvar="NIGHTDESK_DATA",
    metavar="DIR",
    help="The service's data folder.  [default: NIGHTDESK_DATA, or ~/.nightdesk]",
)
config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Settings.  [default: DATA/nightdesk.toml]",
)
thread_option = click.option("--thread", metavar="NAME", help="Go on with this thread.  [default: a new one]")
private_option = click.option("--private", is_flag=True, help="Talk in your own space, where your machines serve.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")


def check_writable(*files: Path | None) -> None:
    """Refuse now, before a long run, a file that its results could not be written to."""
    for path in filter(None, files):
        if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise click.UsageError(f"Cannot write {path}: its folder is missing, or it is read-only")


def serving_options(port: int, port_help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds the options of every process that serves."""
    host = click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
    at = click.option(
        "--port", default=port, type=click.IntRange(0, 65535), show_default=True, metavar="N", help=port_help
    )
    return lambda command: data_option(config_option(host(at(command))))
