"""Traces of the real service, received by the messages that OpenTelemetry publishes for its protocol."""

import json
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from nightdesk.bench.model import Failure, call
from nightdesk.shared.base import spaces
from nightdesk.shared.domain.work import sessions
from nightdesk.shared.settings.main import Tracing
from nightdesk.shared.tracing import spans
from tests.router.on_call.night import Night, finishes
from tests.support.scripts import done, every_role, finish_with_output, play, team, until_file
from tests.support.service import eventually
from tests.support.squid import Authority

pytestmark = pytest.mark.long

SOON = {"OTEL_BSP_SCHEDULE_DELAY": "100"}


class Collector(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url, self.spans, self.raw, self.keys = f"http://127.0.0.1:{self.server_port}", [], b"", set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def trace_of(self, trigger, *, deliveries=1):
        def whole():
            ids = {span.trace for span in self.spans if span.has.get("nightdesk.trigger") == trigger}
            found = [span for span in self.spans if span.trace in ids]
            names = [span.name for span in found]
            return names.count("deliver api") >= deliveries and "invoke_agent worker" in names and found

        return eventually(whole)


def values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_otlp = (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
        self.server.raw += body
        self.server.keys.add(self.headers["X-Key"])
        for group in ExportTraceServiceRequest.FromString(body).resource_spans if is_otlp else []:
            for span in (span for scoped in group.scope_spans for span in scoped.spans):
                ids = {"trace": span.trace_id.hex(), "id": span.span_id.hex(), "parent": span.parent_span_id.hex()}
                has = values(group.resource.attributes) | values(span.attributes)
                self.server.spans.append(SimpleNamespace(name=span.name, has=has, raw=span, **ids))
        self.send_response(200 if is_otlp else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with Collector() as server:
        yield server
        server.shutdown()


def outline(found, parent="", depth=0):
    """The tree, with what is alike under one parent given once."""
    children = {}
    for span in sorted(found, key=lambda span: span.name):
        if span.parent == parent:
            children.setdefault(span.name, []).extend(outline(found, span.id, depth + 1))
    return [line for name, below in children.items() for line in ["  " * depth + name, *below]]


WHOLE = [
    "receive api",
    "  chat light",
    "  invoke_agent worker",
    "    chat light",
    "    chat strong",
    "    deliver api",
    "    execute_tool command",
    "    route report",
    "  route message",
]


@pytest.mark.both_ways
def test_a_request_is_one_trace_that_holds_no_words(new_either, own_model, collector, way):
    own_model.script = every_role
    tracing = {"tracing__endpoint": collector.url, "tracing__headers": '{"X-Key": "collector-key"}'}
    with new_either(**tracing) as service:
        trigger = service.say("echo marzipan; exit 3", "nougat")
        assert service.hears("nougat") == ["marzipan"]
        eventually(lambda: outline(collector.trace_of(trigger)) == WHOLE)
    found = collector.trace_of(trigger)
    assert len({span.id for span in found}) == len(found)
    processes = {span.has["nightdesk.process"] for span in found}
    assert processes == ({"up"} if way == "embedded" else {"router", "worker"})
    step = next(span for span in found if span.name == "chat strong")
    assert (step.has["gen_ai.provider.name"], step.has["gen_ai.conversation.id"]) == ("openai", "s1")
    assert step.has["gen_ai.usage.input_tokens"] > 1000
    job = next(span for span in found if span.name == "execute_tool command")
    assert (job.has["process.exit.code"], job.has["error.type"]) == (3, "failed")
    assert job.raw.end_time_unix_nano > job.raw.start_time_unix_nano > step.raw.start_time_unix_nano - 10**10
    assert collector.keys == {"collector-key"}
    assert not [word for word in (b"marzipan", b"nougat", b"member-1") if word in collector.raw]


def test_a_trace_continues_its_caller_s_and_outlasts_a_kill(new_service, own_model, collector):
    own_model.script = every_role
    caller = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    with new_service(env=SOON, tracing__endpoint=f"{collector.url}/v1/traces") as service:
        body = {"thread": "main", "text": until_file("go", "echo after"), "sender": "member-1"}
        trigger = service.http.post("/v1/triggers", json=body, headers=caller).json()["id"]
        go = service.workspace_file(service.session_of(trigger), "go")
        eventually(lambda: "chat strong" in [span.name for span in collector.spans])
        service.kill()
        service.start()
        go.touch()
        service.hears()
        found = collector.trace_of(trigger)
    assert {span.trace for span in found} == {"a" * 32}
    assert outline(collector.trace_of(trigger), "b" * 16) == WHOLE


def test_only_the_listed_spaces_give_their_text_and_forks_are_below_their_parent(new_service, own_model, collector):
    def worker(request):
        if request.brief != "Split it.":
            return finish_with_output(request) if request.step else call("bash", command=request.brief)
        return play(call("fork", brief="echo marzipan"), "Waiting.", done("Both are done."))(request)

    own_model.script = team(worker)
    with new_service(env=SOON, tracing__endpoint=collector.url, tracing__text_spaces='["team"]') as service:
        collector.trace_of(service.person("member-2").say("echo nougat"))
        trigger = service.say("Split it.")
        eventually(lambda: "      execute_tool command" in outline(collector.trace_of(trigger)))
    assert b"nougat" not in collector.raw
    assert b"member-2" not in collector.raw
    found = collector.trace_of(trigger)
    job = next(span.has for span in found if span.name == "execute_tool command")
    assert (job["gen_ai.tool.call.arguments"], job["gen_ai.tool.call.result"]) == ("echo marzipan", "marzipan\n")
    first = next(span.has for span in found if span.name == "chat strong")
    assert "Split it." in json.loads(first["gen_ai.input.messages"])[-1]["parts"][0]["content"]
    assert json.loads(first["gen_ai.output.messages"])[0]["parts"][0]["name"] == "fork"


def test_a_collector_that_is_down_holds_up_nothing(new_service, own_model, collector):
    own_model.script = every_role
    collector.shutdown()
    collector.server_close()
    with new_service(env=SOON, tracing__endpoint=collector.url) as service:
        service.say("echo one")
        assert service.hears() == ["one"]
        eventually(lambda: "export" in service.log)
        assert service.stop() == 0


def test_nothing_is_loaded_or_made_while_it_is_off():
    code = "import sys, nightdesk.cli.serve.service; print([m for m in sys.modules if 'opentelemetry.sdk' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert spans.under(f"{'a' * 32}-{'b' * 16}-") is None


@pytest.mark.parametrize(
    "header", [None, "", "00-abc-def-01", f"00-{'0' * 32}-{'b' * 16}-01", f"ff-{'a' * 32}-{'b' * 16}-01"]
)
def test_a_traceparent_that_can_not_be_read_is_ignored(header):
    assert spans.of_traceparent(header) is None


def test_a_failed_call_and_the_watchdog_s_are_under_their_session(new_service, own_model, collector):
    failures = [Failure(500, "No marzipan today.")]
    own_model.script = lambda request: failures.pop() if request.role == "worker" and failures else every_role(request)

    def of_session(name, value):
        return [span for span in collector.spans if span.has.get(name) == value and span.name.startswith("chat")]

    with new_service(env=SOON, tracing__endpoint=collector.url, watchdog__judge_seconds=2) as service:
        trigger = service.say(until_file("go", "echo after"))
        go = service.workspace_file(service.session_of(trigger), "go")
        judged = eventually(lambda: of_session("gen_ai.agent.name", "watchdog"))[0]
        go.touch()
        session = next(span for span in collector.trace_of(trigger) if span.name == "invoke_agent worker")
    (failed,) = of_session("error.type", "unavailable")
    assert judged.parent == failed.parent == session.id
    assert b"marzipan" not in collector.raw


def test_a_page_that_reopens_an_investigation_has_it_in_its_trace(world, collector):
    night = Night(world)
    with spans.exported(Tracing(endpoint=collector.url), "up"):
        night.page()
        night.wait()
        night.work(finishes())
        again = night.page(since="2030-01-02T00:00:00Z")
        night.wait(60)
        (session,) = night.sessions
    assert session.live
    assert session.trace.split("-")[::2] == again.trace.split("-")[:2]


def test_a_thinker_s_sandbox_has_no_trace(world, collector):
    def traces(tx):
        create = partial(sessions.create, tx, requester="member-1", brief="", speculative=True, state="stopped")
        return [bool(create(space).trace) for space in ("team", spaces.THINKERS)]

    with spans.exported(Tracing(endpoint=collector.url), "up"):
        assert world.write(traces) == [True, False]


def test_a_company_s_authority_is_trusted(tmp_path, monkeypatch):
    authority = Authority(tmp_path, ["127.0.0.1"])
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):  # which the exporter's client puts first
        monkeypatch.delenv(name, raising=False)
    with Collector(authority.context) as server:
        with spans.exported(Tracing(endpoint=server.url.replace("http", "https")), "up"):
            spans.send(spans.Span("receive api", spans.under(None), 1, 2, {}))
        server.shutdown()
    assert [span.name for span in server.spans] == ["receive api"]


@pytest.mark.parametrize("endpoint", ["https://user:key@traces.example.com", "https://traces.example.com/?key=1"])
def test_a_key_in_the_address_is_refused_since_it_would_be_logged_or_not_sent(endpoint):
    with pytest.raises(ValueError, match="Put a key in `headers`"):
        Tracing(endpoint=endpoint)
