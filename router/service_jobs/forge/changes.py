"""Describes everything that a push would publish, as text for the person who approves it."""

import os

from nightdesk.router.channels.forge.scratch import Scratch
from nightdesk.shared.base.errors import ServiceJobError

MOST_COMMITS = 250
_MOST_BYTES = 20 * 2**20
_MOST_PATHS = 500  # on one command line
_DIFF = ("--literal-pathspecs", "diff-tree", "--no-commit-id", "--root", "-r")


async def describe(repository: Scratch, head: str, bases: list[str]) -> str:
    """Return a list of the files, and then each commit by itself, since what a later one removes is still pushed."""
    new = head, "--not", *bases
    commits = (await repository.run("rev-list", "--reverse", "--topo-order", *new)).decode().split()
    if len(commits) > MOST_COMMITS:
        raise ServiceJobError(f"Nothing was pushed: a person must read this, and it has over {MOST_COMMITS} commits.")
    parts = [await repository.run("log", "--reverse", "--topo-order", "--stat=80", "--format=%h %s", *new)]
    for commit in commits:
        raw = await repository.run("cat-file", "commit", commit)  # `log` leaves out headers, and stops at a NUL
        diff = await _diff(repository, commit, raw)
        parts.append(b"commit %b\n%b\n%b" % (commit.encode(), raw.partition(b"\n")[2], diff))
        if sum(map(len, parts)) > _MOST_BYTES:
            raise ServiceJobError(
                f"Nothing was pushed: a person must read this, and it is over {_MOST_BYTES >> 20} MiB."
            )
    return b"\n".join(parts).decode(errors="backslashreplace")


async def _diff(repository: Scratch, commit: str, raw: bytes) -> bytes:
    """Return one commit's diff. `--text` spells out binary files, and `-t` names even an empty folder.

    A merge's diff has only the files that differ from all its parents: the rest is on the forge, or in another commit.
    """
    if not raw.split(b"\n", 3)[2].startswith(b"parent "):
        return await repository.run(*_DIFF, "-t", "--summary", "--patch", "--text", commit)
    names = await repository.run(*_DIFF, "-c", "-t", "--name-only", commit)
    paths = os.fsdecode(await repository.run(*_DIFF, "-c", "-z", "--name-only", commit)).split("\0")[:-1]
    if not paths:
        return names
    only = paths if len(paths) <= _MOST_PATHS else []  # `-c` itself would not spell out a binary file
    return names + await repository.run(*_DIFF, "--patch", "--text", f"{commit}^", commit, "--", *only)
