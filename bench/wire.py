"""Responses in the shape of OpenAI's chat completions API, and the HTTP server that sends them."""

import json
import socket
import socketserver
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any, Self

from nightdesk.bench.exchange import Answer, Call, Failure, Json, Reply, Request
from nightdesk.bench.strict import count_tokens, prompt_tokens


@dataclass(frozen=True)
class Response:
    status: int
    body: Json
    headers: dict[str, str] = field(default_factory=dict)


def error(status: int, message: str, *, code: str | None = None, param: str | None = None) -> Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return Response(status, {"error": {"message": message, "type": kind, "param": param, "code": code}})


def render(request: Request, answer: Answer) -> Response:
    match answer:
        case Failure(status, message, retry_after):
            headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
            return Response(status, error(status, message).body, headers)
        case Reply():
            return _completion(request, answer)
        case str():
            return _completion(request, Reply(answer))
        case Call():
            return _completion(request, Reply(calls=[answer]))
        case list():
            return _completion(request, Reply(calls=answer))
    raise TypeError(f"A script must return a Reply, Call, list of Calls, str or Failure, not {answer!r}.")


def _completion(request: Request, reply: Reply) -> Response:
    message: Json = {"role": "assistant", "content": reply.text}
    if reply.calls:
        message["tool_calls"] = [_tool_call(made) for made in reply.calls]
    message |= reply.extra
    finish_reason = reply.finish_reason or ("tool_calls" if reply.calls else "stop")
    read, written = prompt_tokens(request.body), count_tokens(message)
    body = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
    return Response(200, body)


def _tool_call(made: Call) -> Json:
    arguments = made.arguments if isinstance(made.arguments, str) else json.dumps(made.arguments)
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}" if made.id is None else made.id,
        "type": "function",
        "function": {"name": made.name, "arguments": arguments},
    }


class Server(socketserver.ThreadingTCPServer):
    """Serves `respond` on a free loopback port for the length of a `with` block.

    Each connection has a thread, so that a script may block. Closing waits for none of them.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, respond: Callable[[str, bytes], Response], path: str = "/v1/chat/completions") -> None:
        self.respond, self.path = respond, path
        self.connections: set[socket.socket] = set()
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with suppress(ConnectionError):
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_POST(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError("The client hung up in mid-request.")
        if self.path == self.server.path:
            response = self.server.respond(self.headers.get("Authorization", ""), body)
        else:
            response = error(404, f"Invalid URL (POST {self.path})")
        payload = json.dumps(response.body).encode()
        self.send_response(response.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are recorded by the model, not printed."""
