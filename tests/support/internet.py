"""A small internet in network namespaces of the test's own: a name server, and one web server for every name.

Nothing leads from them to this machine's network. Making them needs root.
"""

import contextlib
import ctypes
import http.server
import os
import secrets
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from dataclasses import dataclass

import pytest

from tests.support.programs import missing

OWN, SERVER = "11.0.0.1", "11.0.0.2"  # public, as far as a sandbox's proxy can tell
MIRROR = "10.9.0.2"  # the same server, for names that end in .corp.test
NAMES = ("*.outside.test", "*.corp.test")


@dataclass(frozen=True)
class Seen:
    host: str
    method: str
    path: str
    headers: dict
    body: bytes


class Site(http.server.SimpleHTTPRequestHandler):
    """Serves a folder for each host. It also echoes, redirects, drips and takes any upload."""

    protocol_version = "HTTP/1.1"

    def parse_request(self):
        if parsed := super().parse_request():
            self.host = self.headers.get("Host", "").partition(":")[0]
            self.directory = str(self.server.internet.folder / self.host)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.server.internet.seen.append(Seen(self.host, self.command, self.path, dict(self.headers), body))
        return parsed

    def do_GET(self):
        if self.path.startswith("/to/"):
            self.answer(302, b"", Location=self.path.removeprefix("/to/"))
        elif self.path == "/echo":
            self.answer(200, self.headers.as_bytes(), Echo=self.headers.get("Authorization", ""))
        elif self.path == "/drip":
            self.answer(200, b"first\n", **{"Content-Length": "1000"})
            self.wfile.flush()
            self.rfile.read(1)  # until the client is gone
        elif self.path.startswith("/hello"):
            self.answer(200, f"hello from {self.host}\n".encode())
        else:
            super().do_GET()

    def do_POST(self):
        self.answer(200, b"stored\n")

    do_PUT = do_POST  # noqa: N815

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Names(socketserver.BaseRequestHandler):
    """RFC 1035: every name has one IPv4 address, and no other record."""

    def handle(self):
        query, server = self.request
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += query[at] + 1
        self.server.internet.lookups.append(name := ".".join(labels))
        address = socket.inet_aton(MIRROR if name.endswith(".corp.test") else SERVER)
        found = bytes.fromhex("c00c00010001000000000004") + address if query[at + 1 : at + 3] == b"\0\1" else b""
        counts = bytes([0, 1, 0, bool(found), 0, 0, 0, 0])
        server.sendto(query[:2] + b"\x81\x80" + counts + query[12 : at + 5] + found, self.client_address)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        self.socket.bind(self.server_address)  # without looking up its own name

    def handle_error(self, *_):
        pass  # a client that was cut off


class Internet:
    def __init__(self, folder):
        if not hasattr(os, "geteuid") or os.geteuid() or not os.path.exists("/proc/self/ns/net"):
            pytest.skip("network namespaces need root, on Linux")
        if not shutil.which("ip"):
            missing("ip is not installed: apt install iproute2")
        self.folder, self.seen, self.lookups = folder, [], []
        self._home, self._away = (f"nightdesk-{side}-{secrets.token_hex(4)}" for side in ("home", "away"))
        self.authority = folder / "authority.pem"
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with self._stack as stack:
            for name in (self._home, self._away):
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {self._home} link add cable type veth peer name cable netns {self._away}")
            for name, addresses in {self._home: (OWN, "10.9.0.1"), self._away: (SERVER, MIRROR)}.items():
                for address in addresses:
                    ip(f"-n {name} address add {address}/24 dev cable")
                ip(f"-n {name} link set cable up")
                ip(f"-n {name} link set lo up")
            (self.folder / "resolv.conf").write_text(f"nameserver {SERVER}\n")
            with within(self._away):
                self._serve(Server(("", 80), Site))
                self._serve(Server(("", 443), Site), self._tls())
                self._serve(socketserver.UDPServer((SERVER, 53), Names))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def at_home(self):
        """Sockets and processes that this thread makes meanwhile are on the service's side of the cable."""
        return within(self._home)

    def command(self, *command):
        """With this internet's name server."""
        script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
        return ("unshare", "--mount", "sh", "-c", script, self.folder / "resolv.conf", *command)

    def hosts(self):
        return {each.host for each in self.seen}

    def all_it_got(self):
        return f"{self.seen} {self.lookups}".lower()

    def _serve(self, server, tls=None):
        """Its thread ends before its socket closes, or it could read from the next socket to get that descriptor."""
        self._stack.enter_context(server)
        server.internet = self
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self._stack.callback(server.shutdown)

    def _tls(self):
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        names = ",".join(f"DNS:{name}" for name in NAMES)
        for arguments in (
            "-keyout authority.key -out authority.pem -subj /CN=tests -addext keyUsage=keyCertSign",
            f"-keyout site.key -out site.pem -subj /CN=site -CA authority.pem -CAkey authority.key "
            f"-addext basicConstraints=CA:FALSE -addext subjectAltName={names}",
        ):
            subprocess.run(f"{new} {arguments}".split(), cwd=self.folder, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.folder / "site.pem", self.folder / "site.key")
        return tls


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@contextlib.contextmanager
def within(namespace):
    setns = ctypes.CDLL(None, use_errno=True).setns  # os.setns is new in Python 3.12
    with open("/proc/thread-self/ns/net", "rb") as before, open(f"/run/netns/{namespace}", "rb") as inside:
        assert setns(inside.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
        try:
            yield
        finally:
            assert setns(before.fileno(), 0) == 0
