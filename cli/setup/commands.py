"""The flags of `init` and `doctor`."""

from pathlib import Path

import click

from nightdesk.cli.options import config_option, data_option, json_option

_KEYS = {
    "name": "name",
    "provider": "models.provider",
    "router": "models.router",
    "worker": "models.worker",
    "api_base": "models.api_base",
    "sandbox": "sandbox.kind",
    "network": "sandbox.network",
    "daily_usd": "budget.daily_usd",
    "backup_recipient": "backup.recipients",
}

_timeout_option = click.option(
    "--timeout", type=click.IntRange(1, 3600), default=60, show_default=True, metavar="SECONDS", help="For each check."
)


@click.command()
@click.option("--name", help="What the agent calls itself.")
@click.option("--provider", help="anthropic, openai, gemini, deepseek, mistral or other.")
@click.option("--router", metavar="MODEL", help="The light model.")
@click.option("--worker", metavar="MODEL", help="The strong model.")
@click.option("--api-base", metavar="URL", help="An OpenAI-compatible endpoint of your own.")
@click.option("--sandbox", metavar="KIND", help="auto, docker, bubblewrap or host.")
@click.option("--network", metavar="MODE", help="What commands can reach: ask (the default), internet or none.")
@click.option("--backup-recipient", metavar="KEY", help="An age or SSH public key, to encrypt backups with.")
@click.option("--daily-usd", metavar="DOLLARS", help="The most that the service may spend in a day.")
@click.option(
    "--set",
    "pairs",
    multiple=True,
    metavar="KEY=VALUE",
    help="Answer any question. A secret comes from a file: --set slack.bot_token=@FILE. Repeatable.",
)
@click.option("--yes", "-y", is_flag=True, help="Ask nothing: take the flags, the environment and the defaults.")
@click.option("--force", is_flag=True, help="Replace an existing file, keeping a copy beside it.")
@click.option("--no-check", is_flag=True, help="Don't try the models, the sandbox or the channels.")
@_timeout_option
@data_option
@config_option
def init(
    pairs: tuple[str, ...],
    yes: bool,
    force: bool,
    no_check: bool,
    timeout: int,
    data: Path,
    config: Path | None,
    **flags: str | None,
) -> None:
    """Ask a few questions, try the answers, and write nightdesk.toml."""
    from nightdesk.cli.setup import init, questions

    given = questions.given(pairs) | {_KEYS[flag]: value for flag, value in flags.items() if value is not None}
    init.run(data, config, given, None if no_check else timeout, ask=not yes, force=force)


@click.command()
@_timeout_option
@json_option
@data_option
@config_option
def doctor(timeout: int, as_json: bool, data: Path, config: Path | None) -> None:
    """Try the models, sandbox, database, Redis and channels.

    Gives a remedy for each fault, and then exits with 1. It makes one small call to each model, and posts nothing.
    """
    from nightdesk.cli.setup import doctor

    doctor.run(data, config, timeout, as_json=as_json)
