"""Runs git for the service, in a repository that no job can reach. Only this git has the forge's token."""

import asyncio
import os
import re
import signal
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, ClassVar

import httpx

from nightdesk.router.channels.base import ChannelError, Remote
from nightdesk.router.channels.forge.client import Client
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import headline

_MOST_OUTPUT_BYTES = 100 * 2**20
_INHERITED = re.compile(r"PATH|(https?|all|no)_proxy|GIT_SSL_CA(INFO|PATH)|SSL_CERT_(FILE|DIR)", re.IGNORECASE)
_REDIRECTED = re.compile(r"returned error: 30[12378]")
_PASSING = re.compile(r"unable to access(?!.*error: 40[134])|early EOF|RPC failed(?!.*HTTP 4)|timed out")


class Git:
    """Runs git in the folder `root`, on the bare repository `root/git`."""

    seconds: ClassVar[int | None] = 600  # for one command
    settings: ClassVar[dict[str, str]] = {"gc.auto": "0", "maintenance.auto": "false", "fetch.unpackLimit": "1"}

    def __init__(self, root: Path, remote: Remote) -> None:
        self.root, self.remote, self._url = root, remote, remote.url
        config = {"http.extraHeader": f"Authorization: {remote.authorization}", "http.followRedirects": "false"}
        config |= self.settings
        self._environment = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        for usual, own in (("SSL_CERT_FILE", "GIT_SSL_CAINFO"), ("SSL_CERT_DIR", "GIT_SSL_CAPATH")):
            if os.environ.get(usual):  # which git's TLS library may not read
                self._environment.setdefault(own, os.path.abspath(os.environ[usual]))
        self._environment |= {"HOME": str(root), "GIT_DIR": str(root / "git"), "GIT_TERMINAL_PROMPT": "0"}
        self._environment |= {"LC_ALL": "C", "GIT_CONFIG_COUNT": str(len(config))}
        for index, (key, value) in enumerate(config.items()):  # not as arguments, which any user can list
            self._environment |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}

    async def on_forge(self, command: list[str], refspecs: list[str]) -> None:
        """Run git against the forge, following a redirect ourselves: git would take the token wherever it points."""
        try:
            await self.run(*command, "--", self._url, *refspecs)
        except ChannelError as error:
            if not _REDIRECTED.search(str(error)):
                raise
            self._url = await _moved_to(self._url, self.remote.authorization)
            await self.run(*command, "--", self._url, *refspecs)

    async def run(self, *arguments: str, given: bytes = b"") -> bytes:
        output = bytearray()
        async with self.started(arguments, given) as (process, errors):
            try:
                async with asyncio.timeout(self.seconds):
                    while process.stdout and (chunk := await process.stdout.read(2**20)):
                        output += chunk
                        if len(output) > _MOST_OUTPUT_BYTES:
                            raise ServiceJobError("Your commits are too large to check.")
                    await process.wait()
            except TimeoutError:
                raise ChannelError(f"git took more than {self.seconds} s") from None
            errors.seek(0)
            said = headline(errors.read(4000).decode(errors="replace"), 1000)
        if process.returncode:
            raise ChannelError(f"git {arguments[0]}: {said}", permanent=not _PASSING.search(said))
        return bytes(output)

    @asynccontextmanager
    async def started(
        self, arguments: Sequence[str], given: bytes, **variables: str
    ) -> AsyncIterator[tuple[asyncio.subprocess.Process, IO[bytes]]]:
        """Start git with this input, and yield it with the file of its errors. It does not outlive the block."""
        with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as errors:
            source.write(given)
            source.seek(0)
            try:
                process = await asyncio.create_subprocess_exec(
                    "git",
                    *arguments,
                    cwd=self.root,
                    env=self._environment | variables,
                    stdin=source,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=errors,
                    start_new_session=True,
                )
            except FileNotFoundError:
                raise ServiceJobError("git is not installed where Nightdesk's router runs.") from None
            try:
                yield process, errors
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    await process.communicate()  # or its pipe would stay open


async def _moved_to(url: str, authorization: str) -> str:
    def refusal(response: httpx.Response, what: str) -> ChannelError:
        return ChannelError(f"git's server answered {response.status_code}", permanent=response.is_client_error)

    async with httpx.AsyncClient() as http:
        start = f"{url}/info/refs?service=git-upload-pack"
        response = await Client("git's server", "token", http, refusal).send(
            "GET", start, {"authorization": authorization}
        )
    return str(response.url).partition("/info/refs")[0]
