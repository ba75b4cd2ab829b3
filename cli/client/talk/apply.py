"""`nightdesk apply`: brings a session's changes back, all of them or none."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import click

from nightdesk.cli.client.http import Client, path
from nightdesk.cli.terminal import aside, show
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline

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
    if problem := _git_apply(target, patch, "--check"):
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


def change(target: Path, patch: bytes) -> str | None:
    """Apply the patch, or return git's complaint. git makes each file anew, so their permissions are put back."""
    listing = _git(target, patch, "--numstat", "-z").stdout
    paths = [target / os.fsdecode(entry.split(b"\t", 2)[-1]) for entry in listing.split(b"\0") if entry]
    before = {file: file.stat().st_mode for file in paths if _is_plain(file)}
    if problem := _git_apply(target, patch):
        return problem
    for file, mode in before.items():
        if _is_plain(file):
            if (file.stat().st_mode ^ mode) & stat.S_IXUSR:
                mode = mode & ~0o111 if mode & stat.S_IXUSR else mode | (mode & 0o444) >> 2
            file.chmod(stat.S_IMODE(mode))
    return None


def _is_plain(file: Path) -> bool:
    return os.path.isfile(file) and not os.path.islink(file)


def _git_apply(target: Path, patch: bytes, *flags: str) -> str | None:
    """Run `git apply`, and return its complaint, if any. It refuses paths via `..`, `.git` or a link."""
    done = _git(target, patch, *flags)
    return headline(done.stderr.decode(errors="replace"), 300) if done.returncode else None


def _git(target: Path, patch: bytes, *flags: str) -> subprocess.CompletedProcess[bytes]:
    # The patch holds the files' own bytes, with paths from the target, so git must see no repository and no
    # settings: it would convert line ends, run filters, and in a subfolder skip our paths without a word.
    alone = {"GIT_DIR": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    environment = {"PATH": os.environ.get("PATH", os.defpath)} | alone
    command = ["git", "apply", "--whitespace=nowarn", *flags]
    try:
        return subprocess.run(command, input=patch, cwd=target, env=environment, capture_output=True)
    except OSError as error:
        raise UserError(f"Cannot run git in {target}: {error.strerror}") from None
