"""`nightdesk apply`: brings a session's changes back, all of them or none."""

import sys
from pathlib import Path

import click

from nightdesk.cli.client.http import Client, path
from nightdesk.cli.terminal import aside, show
from nightdesk.router.changes.folder import change, misfit
from nightdesk.shared.base.errors import UserError

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def run(client: Client, session: str, target: Path | None, *, yes: bool, dry_run: bool, everything: bool) -> None:
    diff = client.post(path("sessions", session, "diff"), everything=everything)
    patch = client.request("GET", diff["patch"]["url"]).content if diff["patch"] else b""
    if patch:
        _print(patch)
    for note in diff.get("left_out", ()):
        aside(note)
    if not patch:
        aside(f"{session} has no changes to apply." + ("" if everything else " --all includes any applied before."))
        return
    if dry_run:
        return
    if target is None and (client.remote or not diff["workspace"]):
        raise UserError("Say where to apply these changes, with --to DIR")
    target = target or Path(diff["workspace"])
    if problem := misfit(target, patch):
        save = client.command("apply", session, "--dry-run", *(["--all"] if everything else []))
        raise UserError(
            f"Nothing was changed, because the patch does not fit {target} as it is now ({problem}). "
            f"To merge it by hand, save it with: {save} > {session}.patch"
        )
    if not yes and not _confirmed(target):
        raise UserError("Nothing was changed. Answer yes, or pass --yes, to apply the changes")
    if problem := change(target, patch):
        raise UserError(f"git could not apply the changes: {problem}")
    aside(f"Applied to {target}. Nothing is staged or committed.")
    client.post(path("sessions", session, "applied"), {"state": diff["state"]})


def _print(patch: bytes) -> None:
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(patch)
        sys.stdout.flush()
        return
    binary = False
    for line in patch.decode(errors="replace").removesuffix("\n").split("\n"):
        binary &= not line.startswith("diff --git ")
        if not binary:
            show(line.removesuffix("\r"), _COLOURS.get(line[:1]))
        binary |= line == "GIT binary patch"


def _confirmed(target: Path) -> bool:
    try:
        return click.confirm(f"Apply these changes to {target}?", err=True)
    except click.Abort:
        return False
