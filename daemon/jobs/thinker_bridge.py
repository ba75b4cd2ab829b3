"""A thinker's only way to the service. It needs no network and no token, and any shell can use it.

A process writes its request to SPOOL/call-ID, and ID to the FIFO CONTROL/calls, again every few seconds until
CONTROL/call-ID.status appears. It then reads call-ID.out and call-ID.err there, and deletes its request.
"""

import asyncio
import base64
import contextlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from nightdesk.daemon.isolation import Folders
from nightdesk.daemon.jobs.supervisor import read_pipe
from nightdesk.daemon.protocol.frames import MAX_CALL_BYTES, Call, Id, Return
from nightdesk.daemon.sandboxes.docker.volume import site_of
from nightdesk.daemon.system import discard, read_untrusted, share_with_jobs

log = logging.getLogger(__name__)

AT_ONCE = 16  # calls of one session; more are taken when they are repeated
RETRY_SECONDS = 1


class ThinkerBridges:
    def __init__(self, sessions: Path) -> None:
        self._sessions = sessions
        self._readers: dict[Id, asyncio.Task[None]] = {}
        self._writers: set[asyncio.Task[None]] = set()
        self._sent: dict[Id, set[Id]] = {}  # on this connection, and not yet answered
        self._send: Callable[[Call], None] | None = None
        for fifo in sessions.glob("*/control/calls"):
            self.open(Id(fifo.parent.parent.name))

    def connect(self, send: Callable[[Call], None]) -> None:
        self._send, self._sent = send, {}

    def open(self, session: Id) -> None:
        """Start listening for the session's calls. A repeat does nothing."""
        fifo = self._folders(session).control / "calls"
        if session in self._readers and fifo.exists():
            return
        self._stop_reading(session)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(fifo, 0o600)
        share_with_jobs(fifo)
        self._readers[session] = asyncio.create_task(self._listen(session, fifo))

    def close(self, session: Id) -> None:
        if session in self._readers:
            self._stop_reading(session)
            discard(*self._folders(session).control.glob("call*"))

    def answer(self, frame: Return) -> None:
        if frame.call not in self._sent.get(frame.session, ()):
            return
        self._sent[frame.session].remove(frame.call)
        control = self._folders(frame.session).control
        try:
            for part, text in (("out", frame.output), ("err", frame.error), ("new", f"{frame.exit_code}\n")):
                (path := control / f"call-{frame.call}.{part}").write_bytes(text.encode(errors="replace"))
                share_with_jobs(path)
            path.rename(path.with_suffix(".status"))
        except OSError as error:
            log.warning("An answer to session %s could not be written: %s", frame.session, error)
        self._writers.add(task := asyncio.create_task(self._deliver(frame.session)))
        task.add_done_callback(self._writers.discard)

    async def _deliver(self, session: Id) -> None:
        """Show the sandbox the new answers, and delete those that their callers have read."""
        folders, site = self._folders(session), site_of(self._sessions / session)
        with contextlib.suppress(OSError):  # the caller repeats its call, which brings this about again
            await site.deliver(folders.control)
            for status in list(folders.control.glob("call-*.status")):
                if not await site.run(os.path.lexists, folders.spool / status.stem):
                    discard(*folders.control.glob(f"{status.stem}.*"))

    async def _listen(self, session: Id, fifo: Path) -> None:
        while fifo.exists():  # noqa: ASYNC240 (the folder is local)
            with contextlib.suppress(OSError):
                await (site := site_of(self._sessions / session)).deliver(fifo.parent)
                with await site.open(fifo, os.O_RDWR) as calls:
                    while names := await read_pipe(calls, 65536):
                        for name in re.findall(rb"(?m)^[0-9a-f]{32}$", names):
                            await self._receive(session, Id(name.decode()))
                        await asyncio.sleep(0)  # or a job that floods the FIFO would keep the loop to itself
            await asyncio.sleep(RETRY_SECONDS)
        del self._readers[session]

    async def _receive(self, session: Id, call: Id) -> None:
        folders, site = self._folders(session), site_of(self._sessions / session)
        sent = self._sent.setdefault(session, set())
        if (folders.control / f"call-{call}.status").exists():
            await site.deliver(folders.control)
        elif call not in sent and len(sent) < AT_ONCE:
            request = await site.run(read_untrusted, folders.spool / f"call-{call}", MAX_CALL_BYTES + 1)
            if request and self._send:
                self._sent.setdefault(session, set()).add(call)
                self._send(Call(session, call, base64.b64encode(request).decode()))

    def _stop_reading(self, session: Id) -> None:
        self._sent.pop(session, None)
        if reader := self._readers.pop(session, None):
            reader.cancel()

    def _folders(self, session: Id) -> Folders:
        return Folders.under(self._sessions / session)
