"""The connection to the service, at one of its addresses. Jobs never depend on it: a result waits in the journal."""

import asyncio
import ipaddress
import itertools
import logging
import random
import ssl
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from nightdesk.daemon.jobs.runner import Jobs
from nightdesk.daemon.personal.asking import visible
from nightdesk.daemon.protocol import frames

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 2.0
WARN_AFTER_SECONDS = 30
LOOK_SECONDS = 1
# How long an address may be silent. It is short while there is another to try, and grows if that was too short.
LEAST_PATIENCE_SECONDS, MOST_PATIENCE_SECONDS = 4, 40
SETTLED_SECONDS = 120  # a connection that has lasted this long shows that the patience was enough

Outgoing = frames.FromMachine | frames.Id  # a job's id stands for its result


class FatalError(Exception):
    """The daemon can't go on. The message is for its operator."""


class NotYetError(OSError):
    """The service turned us away, and may not next time."""


class UnwelcomeError(FatalError):
    """This router will not have us. Another, with other settings or of another version, may."""


class RevokedError(FatalError):
    pass


@dataclass(frozen=True)
class Dial:
    addresses: list[str]
    token: str
    code: str | None = None


class _Socket(ClientConnection):
    """Any byte is a sign of life here. On a slow link, a ping's answer would wait behind a large frame."""

    heard_at = 0.0
    fell_silent = False

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        super().data_received(data)

    async def drop_when_silent(self, patience: float) -> None:
        unsent = 0
        while time.monotonic() - self.heard_at < patience:
            await asyncio.sleep(patience / 8)
            before, unsent = unsent, self.transport.get_write_buffer_size()
            if unsent < before:
                self.heard_at = time.monotonic()
        self.fell_silent = True
        self.transport.abort()


def addresses(given: Iterable[str], *, insecure: bool) -> list[str]:
    """Return the checked addresses, each once. Each string may hold several, with commas between them."""
    found = list(dict.fromkeys(url.strip().rstrip("/") for urls in given for url in urls.split(",") if url.strip()))
    for url in found:
        socket_url(url, insecure=insecure)
    return found


def socket_url(url: str, *, insecure: bool) -> str:
    try:
        parts = urlsplit(url)
        scheme = {"http": "ws", "https": "wss"}[parts.scheme]
        if not parts.hostname or parts.port == 0:
            raise ValueError
    except (KeyError, ValueError):
        raise FatalError(f"--url must look like http://HOST:PORT or https://HOST, not {url!r}.") from None
    if scheme == "ws" and not insecure and not is_loopback(url):
        raise FatalError(f"{url} is not encrypted. Use https://, or pass --insecure on a network that you trust.")
    return f"{scheme}://{parts.netloc}{parts.path.rstrip('/')}{frames.SOCKET_PATH}"


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Link:
    """Stays with an address for as long as it serves, and then tries the others in turn."""

    def __init__(self, dial: Dial, hello: frames.Hello, jobs: Jobs, instructions: Callable[[], str]) -> None:
        self._dial, self._hello, self._jobs, self._instructions = dial, hello, jobs, instructions
        self._least_patience = LEAST_PATIENCE_SECONDS if len(dial.addresses) > 1 else MOST_PATIENCE_SECONDS
        self._patience = dict.fromkeys(dial.addresses, self._least_patience)
        self._serving: str | None = None
        self._seen_at = time.monotonic()
        self._warned: set[str] = set()
        self._unwelcome: set[str] = set()

    async def keep(self) -> None:
        """Keep a connection to the service and serve its frames. Ends only by raising `FatalError`."""
        pause, tried = FIRST_PAUSE_SECONDS, 0
        for address in itertools.cycle(self._dial.addresses):
            try:
                await self._visit(address)
            except UnwelcomeError as error:
                self._unwelcome.add(address)
                if self._unwelcome == set(self._dial.addresses):
                    raise
                self._warn(address, error)
            except (OSError, EOFError, WebSocketException) as error:
                is_news = isinstance(error, ssl.SSLError | NotYetError)
                if not self._serving and (is_news or time.monotonic() - self._seen_at > WARN_AFTER_SECONDS):
                    self._warn(address, error)
            if self._serving:
                pause, tried, self._serving, self._seen_at = FIRST_PAUSE_SECONDS, 0, None, time.monotonic()
            if (tried := tried + 1) % len(self._dial.addresses) == 0:
                await asyncio.sleep(pause * random.uniform(0.8, 1.2))
                pause = min(pause * 1.15, LONGEST_PAUSE_SECONDS)

    async def _visit(self, address: str) -> None:
        patience, began = self._patience[address], time.monotonic()
        try:
            socket = await self._connect(address, patience)
        except TimeoutError:
            self._patience[address] = min(2 * patience, MOST_PATIENCE_SECONDS)
            raise
        assert isinstance(socket, _Socket)
        hello = replace(self._hello, instructions=self._instructions(), sessions=self._jobs.at_work())
        listener = asyncio.create_task(socket.drop_when_silent(patience))
        watcher = asyncio.create_task(_watch(socket, hello, self._instructions))
        try:
            async with socket:
                await socket.send(frames.encode(hello))
                await _serve(socket, self._jobs, lambda: self._on_welcome(address))
        finally:
            listener.cancel()
            watcher.cancel()
            if time.monotonic() - began > SETTLED_SECONDS:
                self._patience = dict.fromkeys(self._patience, self._least_patience)
            elif socket.fell_silent:
                self._patience[address] = min(2 * patience, MOST_PATIENCE_SECONDS)

    async def _connect(self, address: str, patience: float) -> ClientConnection:
        code = {frames.CODE_HEADER: self._dial.code} if self._dial.code else {}
        try:
            return await connect(
                socket_url(address, insecure=True),  # `addresses` has checked it
                additional_headers={"Authorization": f"Bearer {self._dial.token}"} | code,
                proxy=None if is_loopback(address) else True,
                create_connection=_Socket,
                max_size=frames.MAX_FRAME_BYTES,
                compression=None,
                open_timeout=min(patience, 10),
                ping_interval=patience / 3,
                ping_timeout=None,
                close_timeout=1,
            )
        except InvalidStatus as error:
            if (status := error.response.status_code) not in (401, 403):
                raise
            reason = visible(" ".join(error.response.body.decode(errors="replace").split())[:300])
            raise UnwelcomeError(f"The service refused this machine's token (HTTP {status}). {reason}") from None

    def _on_welcome(self, address: str) -> None:
        self._serving = address
        self._warned.clear()
        self._unwelcome.clear()
        if service := self._jobs.network_access.service:
            service.url, service.is_local = address, is_loopback(address)

    def _warn(self, address: str, error: Exception) -> None:
        if address not in self._warned:
            self._warned.add(address)
            where = f" at {urlsplit(address).netloc.rpartition('@')[2]}" if len(self._dial.addresses) > 1 else ""
            log.warning("Can't reach the service%s, and will keep trying: %s", where, visible(str(error)))


async def _serve(socket: ClientConnection, jobs: Jobs, on_welcome: Callable[[], None]) -> None:
    welcomed = False
    results: asyncio.Queue[Outgoing] = asyncio.Queue()
    sender = asyncio.create_task(_send(socket, jobs, results))
    finder = asyncio.create_task(_describe_machine(jobs, results))
    try:
        async for message in socket:
            try:
                frame = frames.from_service(message)
            except frames.ProtocolError as error:
                log.warning("Ignored a frame from the service: %s", error)
                continue
            match frame:
                case frames.Welcome():
                    on_welcome()
                    welcomed = True
                    jobs.keep_results(frame.results_days)
                    jobs.on_result = results.put_nowait
                    jobs.bridges.connect(results.put_nowait)
                    jobs.network_access.connect(results.put_nowait)
                    for job in jobs.journal.unacknowledged():
                        results.put_nowait(job)
                    if jobs.gate:
                        print(f"Connected as {visible(frame.machine[:64])}.", flush=True)
                        jobs.gate.on_asking = lambda job: results.put_nowait(frames.Asking(job))
                        jobs.gate.on_allowed = lambda job: results.put_nowait(frames.Allowed(job))
                        for job in jobs.gate.waiting:
                            jobs.gate.on_asking(job)
                case frames.Refused(retry=True):
                    raise NotYetError(frame.reason[:500])
                case frames.Refused():
                    refusal = RevokedError if frame.revoked else FatalError if welcomed else UnwelcomeError
                    raise refusal(f"The service refused this machine: {visible(frame.reason[:500])}")
                case frames.Strays():
                    jobs.end_strays(frame)
                case frames.Run():
                    jobs.run(frame)
                case frames.Stop():
                    jobs.stop(frame)
                case frames.Answer() if jobs.gate:
                    jobs.gate.hear(frame)
                case frames.Return():
                    jobs.bridges.answer(frame)
                case frames.HostDecision():
                    jobs.network_access.hear(frame)
                case frames.ForgetDecisions():
                    jobs.network_access.forget_decisions()
                case frames.Ack():
                    jobs.journal.acknowledge(frame.job)
    finally:
        jobs.network_access.connect(None)
        sender.cancel()
        finder.cancel()


async def _describe_machine(jobs: Jobs, results: asyncio.Queue[Outgoing]) -> None:
    results.put_nowait(frames.Indexes(sorted({index.host for index in await jobs.network_access.indexes()})))
    if programs := await jobs.programs():
        results.put_nowait(programs)


async def _watch(socket: ClientConnection, hello: frames.Hello, instructions: Callable[[], str]) -> None:
    sent = hello.instructions
    with suppress(WebSocketException):
        while hello.workspace:
            await asyncio.sleep(LOOK_SECONDS)
            if (text := instructions()) != sent:
                await socket.send(frames.encode(frames.Instructions(sent := text)))


async def _send(socket: ClientConnection, jobs: Jobs, results: asyncio.Queue[Outgoing]) -> None:
    while True:
        job = await results.get()
        try:
            await socket.send(jobs.journal.result_frame(job) if isinstance(job, str) else frames.encode(job))
        except WebSocketException:
            return
        except OSError as error:
            log.warning("The result of job %s could not be read: %s", job, error)
