"""A scratch repository that no job can reach, in which the service checks a job's commits and pushes them."""

import asyncio
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from nightdesk.router.channels.base import Remote
from nightdesk.router.channels.forge.git import Git
from nightdesk.router.channels.forge.mirrors import COMMITS, Mirror
from nightdesk.shared.base.errors import ServiceJobError

_MOST_PREREQUISITES = 100
_ON_FORGE = ("--not", "--glob=refs/forge/*")
_UNRELATED = "Your commits don't build on the repository's own."


class Scratch(Git):
    """Once a mirror has lent it its objects, the forge's own refs are under `refs/forge/`."""

    mirror: Mirror

    async def lines(self, *arguments: str) -> list[str]:
        return (await self.run(*arguments)).decode(errors="replace").splitlines()

    async def tip(self, branch: str) -> str | None:
        """Return the commit of the forge's branch, or None if there is no such branch."""
        return await self.mirror.commit_of(f"refs/heads/{branch}")

    async def unbundle(self, bundle: bytes) -> str:
        """Import a job's commits as data, and return their head."""
        header = bundle.partition(b"\n\n")[0]
        needed = [base.decode() for base in re.findall(rb"^-([0-9a-f]{40,64})\b", header, re.MULTILINE)]
        if not 0 < len(needed) <= _MOST_PREREQUISITES:
            raise ServiceJobError(_UNRELATED)
        if missing := await self.mirror.missing(needed):  # on no branch, and fetched by another router
            for commit in missing:
                await self.mirror.add(COMMITS + commit)
            await self.mirror.lend_to(self)
        (self.root / "bundle").write_bytes(bundle)
        await self.run("fetch", "-q", "--no-tags", "--", str(self.root / "bundle"), "HEAD:refs/heads/proposed")
        return (await self.lines("rev-parse", "refs/heads/proposed"))[0]

    async def bases(self, head: str) -> list[str]:
        """Return the forge's commits that this one builds on. That is itself, if the forge has it."""
        listed = await self.lines("rev-list", "--boundary", head, *_ON_FORGE)
        if listed and not any(line.startswith("-") for line in listed):
            raise ServiceJobError(_UNRELATED)
        return [line[1:] for line in listed if line.startswith("-")] or [head]

    async def only_in(self, commit: str, other: str) -> list[str]:
        """Return the commits in the first one's history that the other lacks, newest first."""
        return await self.lines("rev-list", commit, "--not", other)

    async def reword(self, head: str, change: Callable[[str], str]) -> tuple[str, list[bytes]]:
        """Rewrite the messages of the commits that the forge lacks. Return the new head, and the commits made.

        The same commits always give the same result, so a repeat makes no second version of what was pushed.
        """
        ids, made = dict[str, str](), []
        for commit in await self.lines("rev-list", "--reverse", "--topo-order", head, *_ON_FORGE):
            old = await self.run("cat-file", "commit", commit)
            header, _, message = old.decode(errors="surrogateescape").partition("\n\n")
            header = re.sub(r"(?m)(?<=^parent )\w+$", lambda parent: ids.get(parent[0], parent[0]), header)
            if (new := f"{header}\n\n{change(message)}".encode(errors="surrogateescape")) != old:
                ids[commit] = (
                    (await self.run("hash-object", "-w", "-t", "commit", "--stdin", given=new)).decode().strip()
                )
                made.append(new)
        return ids.get(head, head), made

    async def conflict(self, head: str, base: str) -> bool | None:
        """Return whether merging the two would conflict, or None if git can't tell, as before 2.38."""
        async with self.started(["merge-tree", "--write-tree", "--name-only", base, head], b"") as (process, _):
            async with asyncio.timeout(self.seconds):
                output, _ = await process.communicate()
        return process.returncode == 1 if output else None

    async def push(self, commit: str, branch: str) -> None:
        """Add commits to a branch. Git refuses if that would drop any, and a repeat is harmless."""
        await self.on_forge(["push", "-q"], [f"{commit}:refs/heads/{branch}"])

    async def try_push(self) -> None:
        """Raise as a push would if the token may not make one, without changing anything."""
        await self.on_forge(["push", "-q", "--dry-run"], [":refs/heads/nightdesk/check"])


@asynccontextmanager
async def scratch(remote: Remote) -> AsyncIterator[Scratch]:
    with tempfile.TemporaryDirectory(prefix="nightdesk-git-", ignore_cleanup_errors=True) as root:
        repository = Scratch(Path(root), remote)
        await repository.run("init", "-q", "--bare", "--template=")
        yield repository
