"""One loopback server that stands in for every provider, each under a path of its own, and answers from a script."""

import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from nightdesk.bench.exchange import Call, Request
from nightdesk.bench.strict import prompt_tokens
from nightdesk.shared.settings import roles
from tests.shared.model.providers import formats

# The names that `make run` picks for each key.
NAMES = {key.removesuffix("_API_KEY").lower(): pair for key, pair in roles.DEFAULTS.items()} | {
    "openrouter": ("openrouter/google/gemini-3-flash", "openrouter/google/gemini-3-pro"),
    "local": ("openai/small", "openai/large"),
    "ollama": ("ollama_chat/small", "ollama_chat/large"),
}


@dataclass
class Ended:
    """A reply that ends in some other way than the usual."""

    ending: str | None  # "refusal", "filtered", "broke_off" or "length"
    text: str = "Half a sen"
    calls: list = field(default_factory=list)
    seconds: float = 0  # that it takes to write. A stream's parts come evenly over them
    parts: int | None = None  # of a stream that are sent before the connection ends


@dataclass
class Error:
    status: int
    body: dict | str
    headers: dict = field(default_factory=dict)


class Providers(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.formats = {
            "anthropic": formats.Anthropic(),
            "openai": formats.OpenAIChat(),
            "responses": formats.Responses(),
            "gemini": formats.Gemini(),
            "deepseek": formats.DeepSeek(),
            "mistral": formats.Mistral(),
            "openrouter": formats.OpenRouter(),
            "local": formats.Chat(),
            "ollama": formats.Ollama(),
        }
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self, script=None):
        self.script, self.requests, self.bodies, self.limits, self.invalid = script, [], [], [], []
        self.heads = []  # each request's path and headers

    def model(self, provider, strong=True, **more):
        """As the settings name it."""
        # litellm uses the Responses API at OpenAI's own address. Elsewhere it does once an effort is named.
        options = {"options": {"reasoning_effort": "medium"}} if provider == "openai" else {}
        address = f"http://127.0.0.1:{self.server_port}/{provider}"
        return {"name": NAMES[provider][strong], "api_base": address, "api_key": "key-for-tests"} | options | more


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.heads.append((self.path, dict(self.headers)))
        if self.path.endswith("/api/show"):  # litellm asks Ollama about the model
            return self.send(200, ['{"template": "tools", "model_info": {}}'])
        wire = server.formats["responses" if self.path.endswith("/responses") else self.path.split("/")[1]]
        if named := re.search("models/([^:]+):(stream)?", self.path):
            body |= {"model": named[1], "stream": bool(named[2])}
        server.bodies.append(body)
        server.limits.append(wire.limit(body))
        try:
            request = Request(wire.read(body))
        except formats.InvalidError as error:
            server.invalid.append(str(error))
            return self.send(400, [json.dumps({"error": {"type": "invalid_request_error", "message": str(error)}})])
        server.requests.append(request)
        answer = server.script(request)
        if isinstance(answer, Error):
            text = answer.body if isinstance(answer.body, str) else json.dumps(answer.body)
            return self.send(answer.status, [text], answer.headers)
        if not isinstance(answer, Ended):
            calls = [answer] if isinstance(answer, Call) else answer if isinstance(answer, list) else []
            answer = Ended(None, "" if calls else answer, calls)
        usage = prompt_tokens(request.body), wire.limit(body) if answer.ending == "length" else 20
        reply = wire.write(body, answer.text, answer.calls, answer.ending, usage)
        kind, parts = wire.stream(reply) if body.get("stream") else ("application/json", [json.dumps(reply)])
        return self.send(200, parts[: answer.parts], {"Content-Type": kind}, answer.seconds)

    def send(self, status, parts, headers=None, seconds=0):
        with suppress(ConnectionError):
            self.send_response(status)
            for header in ({"Content-Type": "application/json"} | (headers or {})).items():
                self.send_header(*header)
            self.end_headers()
            for part in parts:
                time.sleep(seconds / len(parts))
                self.wfile.write(part.encode())

    def log_message(self, *_):
        pass
