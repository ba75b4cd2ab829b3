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
from nightdesk.daemon.protocol.frames import MAX_CALL_BYTES, Call, Id, Return
from nightdesk.daemon.system import discard, read_untrusted, share_with_jobs

log = logging.getLogger(__name__)

AT_ONCE = 16  # calls of one session; more are taken when they are repeated


class ThinkerBridges:
    def __init__(self, sessions: Path) -> None:
        self._sessions = sessions
        self._fifos: dict[Id, int] = {}
        self._sent: dict[Id, set[Id]] = {}  # on this connection, and not yet answered
        self._send: Callable[[Call], None] | None = None
        for fifo in sessions.glob("*/control/calls"):
            self.open(Id(fifo.parent.parent.name))

    def connect(self, send: Callable[[Call], None]) -> None:
        self._send, self._sent = send, {}

    def open(self, session: Id) -> None:
        """Start listening for the session's calls. A repeat does nothing."""
        fifo = self._folders(session).control / "calls"
        if session in self._fifos and fifo.exists():
            return
        self._stop_reading(session)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(fifo, 0o600)
        share_with_jobs(fifo)
        self._fifos[session] = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(self._fifos[session], self._receive, session)

    def close(self, session: Id) -> None:
        if session in self._fifos:
            self._stop_reading(session)
            discard(*self._folders(session).control.glob("call*"))

    def answer(self, frame: Return) -> None:
        if frame.call not in self._sent.get(frame.session, ()):
            return
        self._sent[frame.session].remove(frame.call)
        folders = self._folders(frame.session)
        for status in folders.control.glob("call-*.status"):
            if not os.path.lexists(folders.spool / status.stem):  # its caller has read it
                discard(*folders.control.glob(f"{status.stem}.*"))
        try:
            for part, text in (("out", frame.output), ("err", frame.error), ("new", f"{frame.exit_code}\n")):
                (path := folders.control / f"call-{frame.call}.{part}").write_bytes(text.encode(errors="replace"))
                share_with_jobs(path)
            path.rename(path.with_suffix(".status"))
        except OSError as error:
            log.warning("An answer to session %s could not be written: %s", frame.session, error)

    def _receive(self, session: Id) -> None:
        folders, sent = self._folders(session), self._sent.setdefault(session, set())
        with contextlib.suppress(BlockingIOError):
            for name in re.findall(rb"(?m)^[0-9a-f]{32}$", os.read(self._fifos[session], 65536)):
                call = Id(name.decode())
                if call in sent or len(sent) >= AT_ONCE or (folders.control / f"call-{call}.status").exists():
                    continue
                if self._send and (request := read_untrusted(folders.spool / f"call-{call}", MAX_CALL_BYTES + 1)):
                    sent.add(call)
                    self._send(Call(session, call, base64.b64encode(request).decode()))

    def _stop_reading(self, session: Id) -> None:
        self._sent.pop(session, None)
        if (fifo := self._fifos.pop(session, None)) is not None:
            asyncio.get_running_loop().remove_reader(fifo)
            os.close(fifo)

    def _folders(self, session: Id) -> Folders:
        return Folders.under(self._sessions / session)
