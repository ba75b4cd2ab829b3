"""A relay in front of PostgreSQL that reads the wire protocol, and so counts round trips whatever code makes them."""

import socket
import threading
from contextlib import suppress

import sqlalchemy as sa

WAITS = b"QSH"  # Query, Sync and Flush: the messages after which a client can wait for an answer


class Counter:
    def __init__(self, url):
        self._listener, self._target = socket.create_server(("127.0.0.1", 0)), sa.make_url(url)
        plain = {"sslmode": "disable", "gssencmode": "disable"}
        self.url = self._target.set(port=self._listener.getsockname()[1], query=plain).render_as_string()
        self.total = 0
        # Writes that share a commit count as several. Each is a list of what was sent in each of its round trips.
        self.transactions = []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def taken_by(self, *words):
        """The round trips of each transaction that sent all these words."""
        return [len(each) for each in self.transactions if all(word.encode() in b"".join(each) for word in words)]

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self._target.port))
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._ask, args=(near, far), daemon=True).start()
                threading.Thread(target=self._answer, args=(far, near), daemon=True).start()

    def _ask(self, near, far):
        trips, sent = [], b""
        with suppress(OSError), near, near.makefile("rb") as client:
            head = client.read(4)  # the first message has no type
            while len(head) >= 4:
                message = head + client.read(int.from_bytes(head[-4:], "big") - 4)
                sent += message
                if len(head) == 5 and head[0] in WAITS:
                    if b"BEGIN" in sent[:40] or b"\0SAVEPOINT one_write" in sent[:40]:
                        self.transactions.append(trips := [])
                    trips.append(sent)
                    self.total, sent = self.total + 1, b""
                far.sendall(message)
                head = client.read(5)
            far.shutdown(socket.SHUT_WR)

    def _answer(self, far, near):
        with suppress(OSError), far:
            while data := far.recv(65536):
                near.sendall(data)
            near.shutdown(socket.SHUT_WR)
