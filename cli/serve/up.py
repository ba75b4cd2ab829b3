"""`nightdesk up`: the checks and choices that come before the service starts."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import click

from nightdesk.cli import folder
from nightdesk.cli.terminal import aside, command_line
from nightdesk.daemon.isolation import Network
from nightdesk.daemon.network import targets
from nightdesk.daemon.sandboxes import sandbox_kinds
from nightdesk.shared.base import logs
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.imports import uncollected
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings import roles
from nightdesk.shared.settings.main import Settings

HOST_ANSWER = "host_sandbox"
HOST_WARNING = (
    "With no sandbox, the model's commands run as you. They can read, change or delete anything that you "
    "can, including Nightdesk's own keys and data, and anyone who can message the agent can try to steer them."
)


def run(data: Path, config: Path | None, host: str, port: int, workspace: Path | None) -> None:
    settings = settings_file.load(data, config, warn=aside)
    for mount in settings.sandbox.mounts:
        if not mount.expanduser().is_dir():
            raise UserError(f"Bad setting: sandbox.mounts: {mount} is not a folder")
    if fault := targets.problem(
        Network(True, tuple(settings.sandbox.allow_hosts), tuple(settings.sandbox.allow_private))
    ):
        raise UserError(f"Bad setting: {fault}")
    if workspace and workspace.is_relative_to(data):
        raise UserError("The workspace can't be the data folder, or lie inside it")
    os.umask(0o077)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the server takes both signals over
    with suppress(KeyboardInterrupt), folder.locked(data), listen(host, port) as listener:
        kind = _sandbox_kind(settings, data)
        logs.configure(settings, settings.log.level, settings.log.format, alone=True, data=data)
        with uncollected():  # slow to import, so they come after all that can fail quickly
            from nightdesk.cli.serve import child, service

        process = service.Process(settings, data, ["router", "worker", "watchdog"], child.Local(kind, workspace))
        if not (chains := roles.choose(settings.models, os.environ)):
            missing = roles.missing(settings.models, config or data / settings_file.FILE)
            click.echo(f"{missing} Until a restart with a model, requests are kept and not answered.", err=True)
        asyncio.run(process.run(listener, lambda url: _greet(url, data, chains, workspace)))


def _greet(link: str, data: Path, chains: roles.Chains, workspace: Path | None) -> None:
    click.echo(f"Nightdesk is listening on {link.rpartition('/')[0]}, with its data in {data}.")
    click.echo(f"Its dashboard, by a link that signs you in once: {link}")
    if chains:
        click.echo(roles.describe(chains))
    if workspace:
        click.echo(f"Each session works on its own copy of {workspace}; `nightdesk apply` brings changes back.")
    else:
        click.echo("Sessions start in an empty folder; pass --workspace DIR to give them a copy of yours.")
    click.echo(f"Talk to it from another terminal: {command_line('chat', *folder.option(data))}")


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (socket.getaddrinfo(host, port, family)[0][4][0], port), family=family, backlog=2048
        )
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen on {host} port {port}: {cause}. Pass another --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _sandbox_kind(settings: Settings, data: Path) -> str:
    """Return the sandbox to use. With none at hand, a person at a terminal is offered `host`, once."""
    kind = settings.sandbox.kind
    problem = sandbox_kinds.problem(kind)
    if problem and kind == "auto":
        if folder.read(data, HOST_ANSWER) is None and sys.stdin.isatty() and sys.stderr.isatty():
            click.echo(f"{problem}\n\n{HOST_WARNING}\n", err=True)
            agreed = click.confirm("Run commands directly on this machine anyway?", err=True)
            folder.write(data, HOST_ANSWER, "yes" if agreed else "no")
            click.echo(f"To be asked again, delete {data / HOST_ANSWER}.", err=True)
        if folder.read(data, HOST_ANSWER) == "yes":
            kind, problem = "host", None
    if problem:
        click.echo(f"Commands will be refused. {problem}", err=True)
    if kind == "host":
        click.echo(f"Warning: {HOST_WARNING}", err=True)
    return kind
