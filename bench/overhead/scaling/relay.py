"""Puts a network's delay between a service and its database. It runs as a process of its own."""

import select
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from nightdesk.shared.base.errors import UserError

EACH_WAY_SECONDS = 0.001


@contextmanager
def in_front_of(database_url: str) -> Iterator[str]:
    """Yield another address for the database, on loopback, by which everything takes longer."""
    url = sa.make_url(database_url)
    if not url.host:
        raise UserError("The delay needs a database that is reached by TCP, as in postgresql://user@host/name")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), url.host, str(url.port or 5432)]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as relay:
            try:
                yield url.set(host="127.0.0.1", port=listener.getsockname()[1]).render_as_string(hide_password=False)
            finally:
                relay.terminate()


def _carry(source: socket.socket, sink: socket.socket) -> None:
    """Pass each piece on when its own delay is over, so that pieces which follow each other wait together."""
    held, is_open = deque[tuple[float, bytes]](), True
    with suppress(OSError):
        while is_open or held:
            wait = max(0, held[0][0] - time.monotonic()) if held else None
            if select.select([source] if is_open else [], [], [], wait)[0]:  # poll and epoll round up to a millisecond
                piece = source.recv(2**16)
                held.append((time.monotonic() + EACH_WAY_SECONDS, piece))
                is_open = bool(piece)
            while held and held[0][0] <= time.monotonic():
                sink.sendall(held.popleft()[1])
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _join(near: socket.socket, address: tuple[str, int]) -> None:
    with near, socket.create_connection(address) as far:
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (answers := threading.Thread(target=_carry, args=(far, near))).start()
        _carry(near, far)
        answers.join()


def _serve(listener: socket.socket, address: tuple[str, int]) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            threading.Thread(target=_join, args=(listener.accept()[0], address), daemon=True).start()


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), (sys.argv[2], int(sys.argv[3])))
