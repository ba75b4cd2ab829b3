"""A router's mirrors on disk. They hold only what came from the forge, so any router can make one again at any time."""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from nightdesk.router.channels.base import ChannelError, Forge, Remote
from nightdesk.router.channels.forge.git import Git
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.settings.main import Settings

COMMITS = "refs/commits/"  # followed by an id, it keeps a commit that may be on no branch
_REMOTE_SECONDS = 30  # one clone makes many requests, and each would cost a call of the forge's API
_SERVED_AT_ONCE = 16  # fetches from mirrors, each of which is a git process
_INIT = ("init", "-q", "--bare", "--template=")
_DAMAGED = re.compile(r"corrupt|bad object|not a git repository|is empty|unable to read|did not send all")


class Mirror(Git):
    """One repository's branches and tags, and those of its pull requests and commits that were asked for."""

    seconds = None
    settings = Git.settings | {
        "http.lowSpeedLimit": "1",  # in place of a time limit, which a large repository would meet
        "http.lowSpeedTime": "600",
        "fetch.unpackLimit": "100",
        "gc.auto": "6700",
        "gc.autoDetach": "false",
        "maintenance.auto": "true",
        "maintenance.autoDetach": "false",
        "uploadpack.allowFilter": "true",
        "uploadpack.allowAnySHA1InWant": "true",
        # Left to itself, git maps whole packs into memory, and loads files of up to 512 MB.
        "core.packedGitWindowSize": "4m",
        "core.packedGitLimit": "32m",
        "core.deltaBaseCacheLimit": "16m",
        "core.bigFileThreshold": "16m",
        "pack.windowMemory": "16m",
        "pack.deltaCacheSize": "16m",
        "pack.threads": "1",
    }

    async def update(self) -> None:
        """Bring the branches and tags up to date. Callers that wait together share one fetch."""
        asked_at, stamp = time.time_ns(), self.root / "updated"
        async with self._changing():
            if stamp.exists() and asked_at < stamp.stat().st_mtime_ns <= time.time_ns():
                return
            began = time.time_ns()
            await self._fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            await self.run("symbolic-ref", "HEAD", f"refs/heads/{self.remote.default_branch}")
            stamp.touch()
            os.utime(stamp, ns=(began, began))

    async def add(self, ref: str) -> None:
        """Fetch a pull request's ref, or one under `COMMITS`, if the forge has it."""
        commit = ref.startswith(COMMITS) and ref.removeprefix(COMMITS)
        async with self._changing():
            try:
                if commit and await self.commit_of(commit):
                    await self.run("update-ref", ref, commit)
                else:
                    await self._fetch(f"+{commit or ref}:{ref}")
            except ChannelError as error:
                if not re.search("couldn't find remote ref|not our ref|unadvertised object", str(error)):
                    raise

    async def commit_of(self, name: str) -> str | None:
        with suppress(ChannelError):
            return (await self.run("rev-parse", "-q", "--verify", f"{name}^{{commit}}")).decode().strip()
        return None

    async def start_of(self, blob: str, size: int) -> bytes:
        async with self.started(["cat-file", "blob", blob], b"") as (process, _):
            try:
                return await process.stdout.readexactly(size) if process.stdout else b""
            except asyncio.IncompleteReadError as whole:
                return whole.partial

    async def missing(self, objects: Iterable[str]) -> list[str]:
        listed = await self.run("cat-file", "--batch-check", given="".join(f"{each}\n" for each in objects).encode())
        return re.findall(r"(?m)^(\w+) missing$", listed.decode())

    async def lend_to(self, other: Git) -> None:
        """Give another repository these objects and refs without copying any, for as long as the mirror is in use."""
        (other.root / "git/objects/info/alternates").write_bytes(bytes(self.root / "git/objects"))
        await other.run("fetch", "-q", "--no-tags", "--", str(self.root / "git"), "+refs/*:refs/forge/*")

    async def check(self) -> None:
        """Read every object, and start afresh if one is damaged, which an update does not notice."""
        async with self._changing():
            try:
                await self.run("fsck", "--no-dangling")
            except ChannelError:
                await self._empty()

    async def create(self) -> None:
        if not (self.root / "git" / "objects").exists():
            async with self._changing():
                await self.run(*_INIT)

    async def _fetch(self, *refspecs: str) -> None:
        command = ["fetch", "-q", "--no-tags", "--prune"], list(refspecs)
        try:
            await self.on_forge(*command)
        except ChannelError as error:
            if "No space left" in str(error) or "quota exceeded" in str(error):
                raise ServiceJobError(
                    "The service's disk has no room for a mirror of this repository. Its operator must free some."
                ) from None
            if not _DAMAGED.search(str(error)):
                raise
            await self._empty()
            await self.on_forge(*command)

    async def _empty(self) -> None:
        (self.root / "updated").unlink(missing_ok=True)
        await asyncio.to_thread(shutil.rmtree, self.root / "git", ignore_errors=True)
        await self.run(*_INIT)

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        """Keep other writers out, and clear away what one that was cut short has left."""
        unfinished = self.root / "changing"
        async with _locked(self.root / "change.lock", fcntl.LOCK_EX):
            if unfinished.exists():
                await asyncio.to_thread(self._tidy)
            unfinished.touch()
            try:
                yield
            except Exception:
                await asyncio.to_thread(self._tidy)
                raise
            unfinished.unlink()

    def _tidy(self) -> None:
        for pattern in ("**/*.lock", "objects/*/tmp_*", "objects/pack/*.keep"):
            for path in (self.root / "git").glob(pattern):
                path.unlink(missing_ok=True)


class Mirrors:
    def __init__(self, data: Path, settings: Settings, forges: Mapping[str, Forge]) -> None:
        self.settings, self._folder, self._forges = settings, data.absolute() / "mirrors", forges
        self.serving = asyncio.Semaphore(_SERVED_AT_ONCE)
        self._remotes: dict[tuple[str, str], tuple[float, Remote]] = {}

    @asynccontextmanager
    async def use(self, source: str, repository: str, *, afresh: bool = False) -> AsyncIterator[Mirror]:
        """Yield the repository's mirror, which may be empty or behind. It is not evicted meanwhile."""
        if source not in self._forges:
            raise ServiceJobError(f"{source} is not set up.")
        until, remote = self._remotes.get((source, repository), (0, None))
        if afresh or remote is None or until < time.monotonic():
            remote = await self._forges[source].remote(repository)
            self._remotes[source, repository] = time.monotonic() + _REMOTE_SECONDS, remote
        async with self.of(remote) as mirror:
            yield mirror

    @asynccontextmanager
    async def of(self, remote: Remote) -> AsyncIterator[Mirror]:
        # A mirror keeps what the forge has dropped, which is not for a successor, or for the public once it may read.
        root = self._folder / hashlib.sha256(f"{remote.url} {remote.id} {remote.public}".encode()).hexdigest()[:16]
        self._folder.mkdir(mode=0o700, exist_ok=True)
        async with _locked(root.with_suffix(".lock"), fcntl.LOCK_SH):
            root.mkdir(exist_ok=True)
            os.utime(root.with_suffix(".lock"))
            mirror = Mirror(root, remote)
            await mirror.create()
            yield mirror

    async def evict(self) -> None:
        """Delete mirrors that are not in use, the longest unused first, until all fit `router.mirrors_mb`."""
        await asyncio.to_thread(self._evict)

    def _evict(self) -> None:
        locks = sorted(self._folder.glob("*.lock"), key=lambda lock: lock.stat().st_mtime)
        sizes = {lock: _size(lock.with_suffix("")) for lock in locks}
        excess = sum(sizes.values()) - self.settings.router.mirrors_mb * 2**20
        for lock in locks[:-1]:  # the latest stays, or one that is over the limit would be fetched for every request
            if excess > 0:
                with lock.open() as held, suppress(BlockingIOError):
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                    excess -= sizes[lock]


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


@asynccontextmanager
async def _locked(path: Path, kind: int) -> AsyncIterator[None]:
    """Hold a lock on a file, since several routers may share one data folder."""
    with path.open("a") as file:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.05)
        yield
