"""`nightdesk backup`, `restore`, `reinstate`, `purge` and `bugreport`."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from nightdesk.cli.options import config_option, data_option
from nightdesk.shared.base.errors import UserError

_PATH = click.Path(path_type=Path)
_UNITS = {"h": "hours", "d": "days", "w": "weeks"}


@click.command()
@click.argument("file", required=False, type=_PATH)
@click.option("--no-keys", is_flag=True, help="Leave out the settings, the API token and the secret key.")
@data_option
@config_option
def backup(file: Path | None, no_keys: bool, data: Path, config: Path | None) -> None:
    """Save the store, the agent files, the settings and the keys. Safe while the service runs.

    FILE may be a folder, and is by default this one. Never overwrites. With backup.recipients in the settings,
    it is encrypted with age.
    """
    from nightdesk.cli.upkeep.backups import backup

    backup.run(data, config, _named(file, "backup"), keys=not no_keys, named=bool(file and not file.is_dir()))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--latest", is_flag=True, help="The service was stopped before the backup, and has not run since.")
@click.option("--identity", "-i", type=_PATH, metavar="FILE", help="The private key that opens an encrypted backup.")
@data_option
@config_option
def restore(file: Path, latest: bool, identity: Path | None, data: Path, config: Path | None) -> None:
    """Load a backup into an empty store, on SQLite or PostgreSQL.

    Without --latest, work that was under way is not started again, since it may have been done after the backup.
    And tokens, machines, secrets and approvals are off until `nightdesk reinstate`, since they may have been revoked.
    """
    from nightdesk.cli.upkeep.backups import restore

    restore.run(data, config, file, identity, latest=latest)


@click.command()
@click.option("--except", "spared", multiple=True, metavar="ID", help="Leave this one off. Repeatable.")
@click.option("--dry-run", is_flag=True, help="Only list.")
@click.option("--yes", "-y", is_flag=True, help="Don't ask first.")
@data_option
@config_option
def reinstate(spared: tuple[str, ...], dry_run: bool, yes: bool, data: Path, config: Path | None) -> None:
    """List the tokens, machines, secrets, hosts and approvals that a restore left off, and turn them on."""
    from nightdesk.cli.upkeep.backups import reinstate

    reinstate.run(data, config, spared, dry_run=dry_run, yes=yes)


@click.command()
@click.option("--person", metavar="NAME", help="All that this sender wrote, and all that was made from it.")
@click.option(
    "--text", multiple=True, metavar="WORDS", help="With --person: also remove this wherever it stands. Repeatable."
)
@click.option("--older-than", metavar="AGE", help="All that ended longer ago than this, such as 90d, 12w or 36h.")
@click.option("--resume", is_flag=True, help="Only finish a purge that was cut short.")
@click.option("--rewrite-later", is_flag=True, help="Leave scraps in a SQLite file until the service's next start.")
@click.option("--dry-run", is_flag=True, help="Only count.")
@click.option("--yes", "-y", is_flag=True, help="Don't ask first.")
@data_option
@config_option
def purge(
    person: str | None,
    text: tuple[str, ...],
    older_than: str | None,
    resume: bool,
    rewrite_later: bool,
    dry_run: bool,
    yes: bool,
    data: Path,
    config: Path | None,
) -> None:
    """Erase one person's words, or old ones, for good. Safe while the service runs."""
    if resume and (person or older_than or dry_run):
        raise UserError("--resume goes with none of --person, --older-than and --dry-run")
    if not resume and bool(person) == bool(older_than):
        raise UserError("Pass either --person or --older-than")
    if text and not person:
        raise UserError("--text goes with --person")
    if any(len(each.strip()) < 4 for each in text):
        raise UserError("--text needs at least 4 characters, or it would match too much")
    age = _seconds(older_than) if older_than else None
    from nightdesk.cli.upkeep.purging import purge

    order = None if resume else purge.Order(person, text, age)
    purge.run(data, config, order, dry_run=dry_run, yes=yes, later=rewrite_later)


@click.command()
@click.argument("session", required=False)
@click.option("--to", type=_PATH, metavar="PATH", help="A new file, or a folder.  [default: this folder]")
@data_option
@config_option
def bugreport(session: str | None, to: Path | None, data: Path, config: Path | None) -> None:
    """Bundle versions, settings, status and logs, with secrets removed. Sends nothing.

    SESSION adds that trajectory: a session such as s7, or a Router's, such as router:team.
    """
    from nightdesk.cli.upkeep import bugreport

    bugreport.run(data, config, session, _named(to, "bugreport"))


def _named(path: Path | None, what: str) -> Path:
    path = path or Path()
    return path / f"nightdesk-{what}-{datetime.now(UTC):%Y%m%d-%H%M%S}.zip" if path.is_dir() else path


def _seconds(age: str) -> float:
    if not (match := re.fullmatch("([0-9]{1,5})([hdw])", age)):
        raise UserError("--older-than takes a number and h, d or w, such as 90d")
    return timedelta(**{_UNITS[match[2]]: int(match[1])}).total_seconds()
