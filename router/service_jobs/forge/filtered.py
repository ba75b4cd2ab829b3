"""Keeps out of a push the owner's uncommitted changes, and files that the repository puts through a filter.

Such a file would be plain text where git-crypt encrypts, or a pointer to content that the LFS server was never sent.
"""

import os

from nightdesk.router.channels.forge.scratch import Scratch
from nightdesk.shared.base.errors import ServiceJobError

_NONE = ("unspecified", "unset", "set", "nbstripout")  # the last only tidies notebooks
_PATHS_AT_ONCE = 200


async def refuse(repository: Scratch, head: str, bases: list[str]) -> None:
    """Raise if a new file has a git filter. Every commit's rules count, so dropping a rule lets nothing through."""
    new = head, "--not", *bases
    if owners := await repository.run("rev-list", "--abbrev-commit", "--author=<uncommitted@localhost>", *new):
        raise ServiceJobError(
            f"Nothing was pushed: {owners.decode().split()[0]} holds changes that the workspace's owner has not "
            "committed.",
            "Put your own commits on origin's branch, without it.",
        )
    listed = await repository.run("rev-list", "--objects", "--filter=object:type=blob", *new)
    paths = sorted({os.fsdecode(line.partition(b" ")[2]) for line in listed.split(b"\n")} - {""})
    changed_rules = await repository.run("rev-list", "--full-history", *new, "--", ":(glob)**/.gitattributes")
    for commit in dict.fromkeys([head, *bases, *changed_rules.decode().split()]):
        await repository.run("read-tree", commit)
        for at in range(0, len(paths), _PATHS_AT_ONCE):
            said = await repository.run(
                "check-attr", "--cached", "-z", "filter", "--", *paths[at : at + _PATHS_AT_ONCE]
            )
            fields = said.decode(errors="replace").split("\0")
            for path, driver in zip(fields[::3], fields[2::3], strict=False):
                if driver not in _NONE:
                    raise ServiceJobError(
                        f"Nothing was pushed: the repository stores {path} through the filter {driver}, which can't "
                        "be run here and may encrypt it.",
                        "Take that file out of every commit, and say what it needs.",
                    )
