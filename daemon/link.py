"""The connection to the service. Jobs never depend on it: a result waits in the journal."""

import asyncio
import ipaddress
import logging
import random
import ssl
import time
from collections.abc import Callable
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

Outgoing = frames.FromMachine | frames.Id  # a job's id stands for its result


class FatalError(Exception):
    """The daemon can't go on. The message is for its operator."""


class NotYetError(OSError):
    """The service turned us away, and may not next time."""


class RevokedError(FatalError):
    pass


@dataclass(frozen=True)
class Dial:
    url: str
    token: str
    code: str | None = None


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


async def stay_connected(dial: Dial, hello: frames.Hello, jobs: Jobs, instructions: Callable[[], str]) -> None:
    """Keep a connection to the service and serve its frames. Ends only by raising `FatalError`."""
    pause, last_seen, warned = FIRST_PAUSE_SECONDS, time.monotonic(), False
    headers = {"Authorization": f"Bearer {dial.token}"} | ({frames.CODE_HEADER: dial.code} if dial.code else {})
    while True:
        welcomed = asyncio.Event()
        try:
            async with connect(
                dial.url,
                additional_headers=headers,
                proxy=None if is_loopback(dial.url) else True,
                max_size=frames.MAX_FRAME_BYTES,
                compression=None,
                close_timeout=1,
            ) as socket:
                hello = replace(hello, instructions=instructions(), sessions=jobs.at_work())
                await socket.send(frames.encode(hello))
                watcher = asyncio.create_task(_watch(socket, hello, instructions))
                try:
                    await _serve(socket, jobs, welcomed)
                finally:
                    watcher.cancel()
        except (OSError, EOFError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and (status := error.response.status_code) in (401, 403):
                reason = " ".join(error.response.body.decode(errors="replace").split())[:300]
                raise FatalError(
                    f"The service refused this machine's token (HTTP {status}). {visible(reason)}"
                ) from None
            refused = isinstance(error, ssl.SSLError | NotYetError)
            overdue = refused or time.monotonic() - last_seen > WARN_AFTER_SECONDS
            if overdue and not (warned or welcomed.is_set()):
                log.warning("Can't reach the service, and will keep trying: %s", visible(str(error)))
                warned = True
        if welcomed.is_set():
            pause, last_seen, warned = FIRST_PAUSE_SECONDS, time.monotonic(), False
        await asyncio.sleep(pause * random.uniform(0.8, 1.2))
        pause = min(pause * 1.15, LONGEST_PAUSE_SECONDS)


async def _serve(socket: ClientConnection, jobs: Jobs, welcomed: asyncio.Event) -> None:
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
                    welcomed.set()
                    jobs.keep_results(frame.results_days)
                    jobs.on_result = results.put_nowait
                    jobs.bridges.connect(results.put_nowait)
                    jobs.network_access.connect(results.put_nowait)
                    for job in jobs.journal.unacknowledged():
                        results.put_nowait(job)
                    if jobs.gate:
                        print(f"Connected as {visible(frame.machine[:64])}.", flush=True)
                        jobs.gate.on_asking = lambda job: results.put_nowait(frames.Asking(job))
                        for job in jobs.gate.waiting:
                            jobs.gate.on_asking(job)
                case frames.Refused(retry=True):
                    raise NotYetError(frame.reason[:500])
                case frames.Refused():
                    refusal = RevokedError if frame.revoked else FatalError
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
