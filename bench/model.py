"""An OpenAI-compatible model server that answers from a script and is as strict as real providers."""

import threading
from typing import Self

from nightdesk.bench.exchange import Answer, Call, Failure, Reply, Request, Script, call, json_object
from nightdesk.bench.strict import find_fault, prompt_tokens
from nightdesk.bench.wire import Response, Server, error, render

__all__ = ["Answer", "Call", "Failure", "Reply", "Request", "Script", "ScriptedModel", "call"]


def pass_nothing(request: Request) -> Call:
    return call("pass_over")


class ScriptedModel:
    """Serves `script` on a free loopback port for the length of a `with` block.

    The script runs on many threads at once. If it raises, the client gets a 500 and the first such
    exception is raised again when the block ends. `script`, `context_tokens` and `api_key` may be
    replaced while it runs.

    The sift has a script of its own, `sift`, which by default passes over nothing. Its requests are kept in `sifts`.
    """

    url: str

    def __init__(
        self,
        script: Script,
        context_tokens: int = 100_000,
        api_key: str | None = None,
        *,
        keep: bool = True,
        sift: Script = pass_nothing,
    ) -> None:
        self.script, self.sift = script, sift
        self.context_tokens = context_tokens
        self.api_key = api_key
        self.requests: list[Request] = []
        self.sifts: list[Request] = []
        self._keep = keep  # whether to record `requests`, which a long run has no room for
        self.rejected: list[str] = []
        self.oversize = 0
        self._raised: list[BaseException] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._server = Server(self._respond).__enter__()
        self.url = f"{self._server.url}/v1"
        return self

    def __exit__(self, *_: object) -> None:
        self._server.__exit__()
        if self._raised:
            raise self._raised[0]

    def _respond(self, authorization: str, raw: bytes) -> Response:
        if (body := json_object(raw)) is None:
            return self._reject("The request body is not a JSON object.")
        with self._lock:
            request = Request(body)
            is_sift = request.role == "sift"
            if self._keep:
                (self.sifts if is_sift else self.requests).append(request)
        if refusal := self._refusal(authorization, request):
            return refusal
        try:
            return render(request, (self.sift if is_sift else self.script)(request))
        except BaseException as raised:  # pytest.fail raises outside Exception.
            self._raised.append(raised)
            return error(500, f"The script raised {raised!r}")

    def _refusal(self, authorization: str, request: Request) -> Response | None:
        key = self.api_key
        if key is not None and authorization != f"Bearer {key}":
            return error(401, "Incorrect API key provided.", code="invalid_api_key")
        if fault := find_fault(request.body):
            return self._reject(fault)
        tokens = prompt_tokens(request.body)
        if tokens <= self.context_tokens:
            return None
        with self._lock:
            self.oversize += 1
        # Clients recognise this error by its wording.
        message = (
            f"This model's maximum context length is {self.context_tokens} tokens. However, your messages "
            f"resulted in {tokens} tokens. Please reduce the length of the messages."
        )
        return error(400, message, code="context_length_exceeded", param="messages")

    def _reject(self, reason: str) -> Response:
        self.rejected.append(reason)
        return error(400, reason)
