"""Keeps a push from storing a file as it stands where the repository would have put it through a filter.

A checkout has no filters, so such a file would be plain text where git-crypt encrypts, or raw where LFS has pointers.
"""

import os

from nightdesk.router.channels.forge.scratch import Scratch
from nightdesk.shared.base.errors import ServiceJobError

_NONE = ("unspecified", "unset", "set", "nbstripout")  # the last only tidies notebooks
_PATHS_AT_ONCE = 200


async def refuse(repository: Scratch, head: str, bases: list[str]) -> None:
    """Raise if a new file has a git filter. Every commit's rules count, so dropping a rule lets nothing through."""
    new = head, "--not", *bases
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
                        "be run here and may encrypt it. Take that file out of every commit, and say what it needs."
                    )
