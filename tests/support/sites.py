"""A site on loopback that says back whatever it is told, in many forms, and serves files and git repositories."""

import base64
import gzip
import html
import json
import os
import re
import ssl
import subprocess
import threading
import zlib
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, quote

import pytest

ADDRESS = "127.0.0.2"  # on the machine's loopback, but not among the names that jobs take for their own


class Site(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, context=None):
        super().__init__((ADDRESS, 0), Handler)
        self.folder, self.context, self.port = folder, context, self.server_port
        self.seen, self.connections, self.kept, self.released = [], 0, "", threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def url(self, host=ADDRESS):
        return f"{'https' if self.context else 'http'}://{host}:{self.port}"

    def finish_request(self, request, address):
        self.connections += 1
        with (
            suppress(ssl.SSLError, ConnectionError, ValueError),  # the last is a body that was cut short
            self.context.wrap_socket(request, server_side=True) if self.context else request as connection,
        ):
            super().finish_request(connection, address)

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.socket.close()


def spelled(text):
    raw = text.encode("latin-1")
    forms = [text, text.upper(), quote(raw, safe=""), json.dumps(text).replace("/", "\\/"), html.escape(text)]
    return "\n".join([*forms, raw.hex(), *(base64.urlsafe_b64encode(b"x" * n + raw).decode() for n in range(3))])


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "Transfer-Encoding" in self.headers:
            while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                body += chunk
        self.server.seen.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body))
        path, _, query = self.path.partition("?")
        if ".git/" in path:
            return self.git(path, query, body)
        if path == "/echo":
            return self.echo({name: value for name, (value,) in parse_qs(query).items()})
        if (file := self.server.folder / path[1:]).is_file():
            return self.answer(file.read_bytes())
        return super().do_GET()

    do_POST = do_PUT = do_DELETE = do_GET  # noqa: N815

    def echo(self, how):
        said = self.server.kept = self.headers.get("Authorization") or self.server.kept
        plain = base64.b64decode(said[6:]).decode("latin-1") if said.startswith("Basic ") else said
        content, headers = f"<{said}>\n{spelled(plain)}\n".encode("latin-1"), {"X-Said": said}
        if "to" in how:
            return self.answer(content, 302, headers | {"Location": how["to"]})
        if coding := how.get("coding"):  # whatever was asked for
            half = len(content) // 2
            packed = gzip.compress(content[:half]) + gzip.compress(content[half:])
            return self.answer(
                zlib.compress(content) if coding == "deflate" else packed, 200, {"Content-Encoding": coding}
            )
        if "drip" not in how:
            return self.answer(content, int(how.get("status", 200)), headers, said)
        self.wfile.write(b"HTTP/1.1 103 Hints\r\nLink: %s\r\n\r\n" % said.encode("latin-1"))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for byte in content:
            self.wfile.write(b"1\r\n%c\r\n" % byte)
        if how["drip"] == "wait":
            self.server.released.wait()
        self.close_connection = how["drip"] == "cut"
        return self.wfile.write(b"" if self.close_connection else b"0\r\nX-Said: %s\r\n\r\n" % said.encode("latin-1"))

    def answer(self, content, status=200, headers=None, reason=None):
        headers, size = headers or {}, len(content)
        if status == 200 and (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            first = int(asked[1]) if asked[1] else max(size - int(asked[2]), 0)
            last = min(int(asked[2]), size - 1) if asked[1] and asked[2] else size - 1
            status, content = (206, content[first : last + 1]) if first < size else (416, b"")
            headers["Content-Range"] = f"bytes {first}-{last}/{size}" if content else f"bytes */{size}"
        self.send_response(status, reason)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def git(self, path, query, body):
        if "private" in path and "Authorization" not in self.headers:
            return self.answer(b"", 401, {"WWW-Authenticate": 'Basic realm="git"'})
        given = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command, "REMOTE_USER": "anyone"}
        given |= {"CONTENT_TYPE": self.headers.get("Content-Type", ""), "GIT_PROJECT_ROOT": self.server.folder}
        given |= {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in self.headers.items()}
        given |= {"GIT_HTTP_EXPORT_ALL": "1", "PATH": os.environ["PATH"]}
        output = subprocess.run(["git", "http-backend"], input=body, env=given, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        headers.pop("Content-Length", None)
        return self.answer(content, int(headers.pop("Status", "200")[:3]), headers)

    def log_message(self, *_):
        pass


def knowing(folder, names):
    """A prefix for a command that then finds these names at `ADDRESS`, and asks no name server."""
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {' '.join(names)}\n")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    script = 'for name in hosts nsswitch.conf; do mount --bind "$0/$name" /etc/$name; done; exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-ec", script, str(folder)]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs root, for a mount namespace")
    return prefix
