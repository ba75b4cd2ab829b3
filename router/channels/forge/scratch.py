"""A scratch repository that no job can reach, in which the service checks a job's commits and pushes them."""

import re
import tarfile
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from nightdesk.router.channels.base import Remote
from nightdesk.router.channels.forge.git import Git
from nightdesk.shared.base.errors import ServiceJobError

_MOST_PREREQUISITES = 100


class Scratch(Git):
    async def fetch(self, refspecs: list[str], depth: int) -> None:
        await self.on_forge(["fetch", "-q", "--no-tags", f"--depth={depth}"], refspecs)

    async def commit_of(self, ref: str) -> str:
        return (await self.run("rev-parse", "--verify", f"{ref}^{{commit}}")).decode().strip()

    def packed(self) -> Path:
        with tarfile.open(self.root / "git.tar", "w") as archive:
            archive.add(self.root / "git", ".")
        return self.root / "git.tar"

    async def unbundle(self, bundle: bytes) -> tuple[str, list[str]]:
        """Import a job's commits as data. Return their head, and the forge's commits that they build on."""
        header = bundle.partition(b"\n\n")[0]
        bases = [base.decode() for base in re.findall(rb"^-([0-9a-f]{40,64})\b", header, re.MULTILINE)]
        if not 0 < len(bases) <= _MOST_PREREQUISITES:
            raise ServiceJobError("Your commits don't build on the repository's own.")
        await self.fetch(bases, 1)
        (self.root / "bundle").write_bytes(bundle)
        await self.run("fetch", "-q", "--no-tags", "--", str(self.root / "bundle"), "HEAD:refs/heads/proposed")
        return await self.commit_of("refs/heads/proposed"), bases

    async def push(self, commit: str, branch: str, expected: str) -> None:
        """Push only if the branch is still at `expected`, so that nobody's commits are lost. A repeat is harmless."""
        ref = f"refs/heads/{branch}"
        await self.on_forge(["push", "-q", f"--force-with-lease={ref}:{expected}"], [f"{commit}:{ref}"])

    async def try_push(self) -> None:
        """Raise as a push would if the token may not make one, without changing anything."""
        await self.on_forge(["push", "-q", "--dry-run"], [":refs/heads/nightdesk/check"])

    async def reword(self, head: str, bases: list[str], change: Callable[[str], str]) -> str:
        """Rewrite the commits' messages and return the new head. The same commits always give the same result."""
        messages = (await self.run("log", "-z", "--format=%B", head, "--not", *bases)).decode(errors="replace")
        if change(messages) == messages:
            return head
        made: dict[str, str] = {}
        for commit in (await self.run("rev-list", "--reverse", "--topo-order", head, "--not", *bases)).decode().split():
            old = (await self.run("cat-file", "commit", commit)).decode(errors="surrogateescape")
            header, _, message = old.partition("\n\n")
            header = re.sub(r"(?m)(?<=^parent )\w+$", lambda parent: made.get(parent[0], parent[0]), header)
            (self.root / "commit").write_bytes(f"{header}\n\n{change(message)}".encode(errors="surrogateescape"))
            made[commit] = (await self.run("hash-object", "-w", "-t", "commit", "commit")).decode().strip()
        return made[head]


@asynccontextmanager
async def scratch(remote: Remote) -> AsyncIterator[Scratch]:
    with tempfile.TemporaryDirectory(prefix="nightdesk-git-", ignore_cleanup_errors=True) as root:
        repository = Scratch(Path(root), remote)
        await repository.run("init", "-q", "--bare", "--template=")
        yield repository
