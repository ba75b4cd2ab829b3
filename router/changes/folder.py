"""Applies a patch to a folder on this machine, all of it or none."""

import os
import stat
import subprocess
from pathlib import Path

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline


def misfit(target: Path, patch: bytes, *, reverse: bool = False) -> str | None:
    """Return why the patch can't be applied to the folder, or with `reverse` taken out of it, or None."""
    return _complaint(_git(target, patch, "--check", *["--reverse"] * reverse))


def change(target: Path, patch: bytes, umask: int = -1) -> str | None:
    """Apply the patch, or return git's complaint. git makes each file anew, so their permissions are put back."""
    listing = _git(target, patch, "--numstat", "-z").stdout
    paths = [target / os.fsdecode(entry.split(b"\t", 2)[-1]) for entry in listing.split(b"\0") if entry]
    before = {file: file.stat().st_mode for file in paths if _is_plain(file)}
    if problem := _complaint(_git(target, patch, umask=umask)):
        return problem
    for file, mode in before.items():
        if _is_plain(file):
            if (file.stat().st_mode ^ mode) & stat.S_IXUSR:
                mode = mode & ~0o111 if mode & stat.S_IXUSR else mode | (mode & 0o444) >> 2
            file.chmod(stat.S_IMODE(mode))
    return None


def _is_plain(file: Path) -> bool:
    return os.path.isfile(file) and not os.path.islink(file)


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str | None:
    return headline(done.stderr.decode(errors="replace"), 300) if done.returncode else None


def _git(target: Path, patch: bytes, *flags: str, umask: int = -1) -> subprocess.CompletedProcess[bytes]:
    """Run `git apply`. It refuses paths via `..`, `.git` or a link."""
    # The patch holds the files' own bytes, with paths from the target, so git must see no repository and no
    # settings: it would convert line ends, run filters, and in a subfolder skip our paths without a word.
    alone = {"GIT_DIR": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    environment = {"PATH": os.environ.get("PATH", os.defpath)} | alone
    command = ["git", "apply", "--whitespace=nowarn", *flags]
    try:
        return subprocess.run(command, input=patch, cwd=target, env=environment, capture_output=True, umask=umask)
    except OSError as error:
        raise UserError(f"Cannot run git in {target}: {error.strerror}") from None
