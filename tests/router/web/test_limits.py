"""No one caller can use up a router's descriptors, memory or time."""

import base64
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import count
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from standardwebhooks import Webhook
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from nightdesk.daemon.protocol import frames
from tests.support.service import NIGHTDESK, Service, client, eventually

pytestmark = pytest.mark.xdist_group("limits")

MIB = 2**20
JSON = {"Content-Type": "application/json"}
HOOK_KEY = b"a key for the tests' own webhooks"
FORGED = "webhook-id: 1\r\nwebhook-timestamp: 1\r\nwebhook-signature: v1,AAAA\r\n"


@pytest.fixture(scope="module")
def small(tmp_path_factory, sandbox_kind):
    """A service that may have 256 descriptors, and starts with 200. It needs no model to refuse."""
    command = ("sh", "-c", 'ulimit -Sn 200 && ulimit -Hn 256 && exec "$0" "$@"', NIGHTDESK)
    settings = {"generic__secret": base64.b64encode(HOOK_KEY).decode(), "daemon__pool_token": "pool-token-for-tests"}
    data = tmp_path_factory.mktemp("limits") / "data"
    with Service(data, command=command, sandbox__kind=sandbox_kind, **settings) as service:
        yield service


@pytest.fixture
def greedy(small, request):
    return small.person(f"greedy-{abs(hash(request.node.name))}")


@pytest.fixture
def dial(small):
    """Opens a connection and sends some text. All are closed when the test ends."""

    def dial(text="", caller=None):
        connection = stack.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", urlsplit(small.url).port))
        line, _, rest = text.partition("\r\n")
        token = f"Authorization: Bearer {caller.token}\r\n" if caller else ""
        connection.sendall(f"{line} HTTP/1.1\r\nHost: x\r\n{token}{rest}".encode() if text else b"")
        return connection

    with ExitStack() as stack:
        yield dial


def status(connection):
    return int(connection.recv(12, socket.MSG_WAITALL).split()[1])


def is_closed(connection):
    try:
        while connection.recv(65536):
            pass
    except ConnectionError:
        pass
    return True


def hook(service, body):
    now = datetime.now(UTC)
    headers = {"webhook-id": str(now.timestamp()), "webhook-timestamp": str(int(now.timestamp()))}
    headers["webhook-signature"] = Webhook(HOOK_KEY).sign(headers["webhook-id"], now, body)
    with client(service.url) as http:
        return http.post("/hooks/generic", content=body, headers=headers)


def others_are_served(service):
    with client(service.url, service.token) as http:
        assert http.post("/v1/triggers", json={"thread": "other", "text": "hello"}, timeout=8).status_code == 202
        assert http.get("/v1/search", params={"q": "hello"}).status_code == 200
    assert hook(service, '{"text": "hello"}').status_code == 200


def upload(size):
    file = {"name": "big.bin", "content": base64.b64encode(bytes(size)).decode()}
    return json.dumps({"thread": "files", "text": "a, b, " * 5000, "files": [file]}).encode()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_process_takes_the_descriptors_that_it_may(small):
    assert resource.prlimit(small.process.pid, resource.RLIMIT_NOFILE) == (256, 256)


@pytest.mark.long
def test_one_members_event_streams_are_capped_and_come_back_when_closed(small, greedy, dial):
    streams, statuses = [], []
    for _ in range(300):
        streams.append(dial("GET /v1/events\r\n\r\n", greedy))
        statuses.append(status(streams[-1]))
    assert statuses == [200] * 21 + [429] * 279
    with client(small.url) as browser:
        browser.post("/signin", data={"token": greedy.token})
        assert "21 event streams" in browser.get("/v1/events").json()["detail"]
        assert browser.get("/").status_code == 200
    assert status(dial("GET /v1/events\r\n\r\n", small)) == 200
    others_are_served(small)
    streams[0].close()
    eventually(lambda: status(dial("GET /v1/events\r\n\r\n", greedy)) == 200)


@pytest.mark.long
@pytest.mark.parametrize(
    "start",
    [
        "",
        "GET /healthz\r\nX-Never-Ends: ",
        "GET /healthz\r\n\r\n",
        f"POST /hooks/generic\r\n{FORGED}Content-Length: 1000\r\n\r\n{{",
        f"POST /hooks/generic\r\n{FORGED}Content-Length: 1000000\r\n\r\n{{",
        "POST /signin\r\nContent-Type: application/x-www-form-urlencoded\r\nContent-Length: 1000\r\n\r\nt",
    ],
    ids=["silent", "half a head", "idle", "half a hook", "half a large hook", "half a form"],
)
def test_connections_that_keep_us_waiting_make_way(small, dial, start):
    with small.http.stream("GET", "/v1/events") as stream:
        for _ in range(300):
            dial(start)
        others_are_served(small)
        assert next(line for line in stream.iter_lines() if line.startswith("event:"))
    assert "Too many open files" not in small.log


@pytest.mark.long
def test_a_request_that_never_ends_is_cut_off_but_an_idle_connection_is_kept(small, greedy, dial):
    idle, silent, head = dial("GET /healthz\r\n\r\n"), dial(), dial("GET /healthz\r\nX: ")
    body = dial("POST /v1/triggers\r\nContent-Length: 1000\r\n\r\n{", greedy)
    refused = dial("POST /v1/triggers\r\nContent-Length: 1000\r\n\r\n")
    assert (status(idle), status(refused)) == (200, 401)
    refused.sendall(b"{")
    assert status(body) == 408
    assert all(map(is_closed, (silent, head, body, refused)))
    assert b"alive" in idle.recv(4096)
    idle.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
    assert status(idle) == 200


@pytest.mark.long
def test_one_members_uploads_take_turns_and_keep_out_nobody_elses(small, greedy, dial):
    head = f"POST /v1/triggers\r\nExpect: 100-continue\r\nContent-Length: {27 * MIB}\r\n\r\n"
    first = dial(head, greedy)
    assert status(first) == 100
    waiting = [dial(head, greedy) for _ in range(5)]
    greedy.say("a small one needs no room")
    assert small.http.post("/v1/triggers", content=upload(5 * MIB), headers=JSON).status_code == 202
    first.sendall(bytes(MIB))
    assert [status(each) for each in waiting] == [429] * 5
    first.close()
    body = upload(13 * MIB)  # two of these are more than a share
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda _: greedy.http.post("/v1/triggers", content=body, headers=JSON), range(2))
        assert [answer.status_code for answer in answers] == [202, 202]


@pytest.mark.long
def test_downloads_that_nobody_reads_are_capped(small, greedy, dial):
    greedy.http.post("/v1/triggers", content=upload(20 * MIB), headers=JSON).raise_for_status()
    url = next(
        url for n in count(1) if len(small.http.get(url := f"/v1/files/f{n}").raise_for_status().content) == 20 * MIB
    )
    assert [status(dial(f"GET {url}\r\n\r\n", greedy)) for _ in range(5)] == [200, 200, 200, 429, 429]
    assert small.http.get(url).content == bytes(20 * MIB)


@pytest.mark.long
def test_slow_routes_are_capped_for_each_caller(small, greedy, dial):
    head = "POST /v1/recap\r\nExpect: 100-continue\r\nContent-Length: 100\r\n\r\n"
    assert [status(dial(head, greedy)) for _ in range(4)] == [100] * 4
    more = [dial(each, greedy) for each in (head, head.replace("recap", "replay"), "GET /v1/search?q=a\r\n\r\n")]
    assert greedy.get("/v1/status")["caller"] == greedy.name
    others_are_served(small)
    assert [status(each) for each in more] == [429] * 3


@pytest.mark.long
def test_one_caller_cannot_fill_the_process_with_requests(small, greedy, dial):
    head = "POST /v1/memories\r\nExpect: 100-continue\r\nContent-Length: 100\r\n\r\n"
    assert [status(dial(head, greedy)) for _ in range(50)] == [100] * 42 + [429] * 8
    others_are_served(small)


def test_a_page_of_long_texts_ends_early_and_the_next_goes_on(small):
    said = [small.say("é" * 100_000, "long") for _ in range(90)]
    first = small.get("/v1/triggers", thread="long", limit=1000)
    assert (first["more"], len(first["items"]) < 90) == (True, True)
    assert [item["id"] for item in small.items("/v1/triggers", thread="long")] == said


MASSES = {
    "fields": json.dumps({"thread": "a", "text": "b"} | {f"{number:x}": 0 for number in range(50_000)}),
    "list": json.dumps({"files": [{}] * 50_000}),
    "nesting": "[" * 50_000 + "]" * 50_000,
}


@pytest.mark.parametrize("kind", MASSES)
def test_json_with_masses_of_values_is_refused_unparsed(small, kind):
    answers = [hook(small, MASSES[kind])]
    for route in ("triggers", "memories", "replay", "sessions/s1/steer"):
        answers.append(small.http.post(f"/v1/{route}", content=MASSES[kind], headers=JSON))
    answers.append(small.http.post("/v1/triggers", content=MASSES[kind].encode("utf-16"), headers=JSON))
    assert [(answer.status_code, "JSON values" in answer.text) for answer in answers] == [(422, True)] * 6


TEXTS = st.text('"\\,[{}]: aé\u2222\u5c22', max_size=8)
VALUES = st.recursive(
    TEXTS | st.none(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
    max_leaves=5,
)


@given(st.lists(VALUES, min_size=1, max_size=3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(1, 12))
def test_values_are_counted_whatever_the_strings_hold(value, encoding, limit):
    from nightdesk.router.web.bodies import structure

    def size(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return sum(1 + size(each) for each in inner)

    assert bool(structure(json.dumps(value, ensure_ascii=False).encode(encoding), limit)) == (size(value) > limit)


def test_the_sign_in_form_is_small(small):
    with client(small.url) as browser:
        assert browser.post("/signin", data={"token": "x" * 20_000}).status_code == 413


def test_a_machines_connections_and_frames_are_capped(small):
    url = small.url.replace("http", "ws") + frames.SOCKET_PATH
    code = small.http.post("/v1/machines", json={"name": "laptop", "owner": "member-1"}).json()["code"]
    headers = {"Authorization": "Bearer " + "t" * 40}
    with ExitStack() as stack:
        first = stack.enter_context(connect(url, proxy=None, additional_headers=headers | {frames.CODE_HEADER: code}))
        for _ in range(3):
            stack.enter_context(connect(url, proxy=None, additional_headers=headers))
        with pytest.raises(InvalidStatus, match="429"):
            connect(url, proxy=None, additional_headers=headers)
        first.send(json.dumps([0] * 600_000))
        assert "JSON values" in first.recv(30)


def test_little_is_read_from_a_machine_that_is_not_known(small, dial):
    upgrade = "Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    key = base64.b64encode(bytes(16)).decode()
    stranger = dial(f"GET {frames.SOCKET_PATH}\r\n{upgrade}Sec-WebSocket-Key: {key}\r\n\r\n")
    assert status(stranger) == 101
    stranger.settimeout(2)
    with pytest.raises((TimeoutError, ConnectionError)):
        stranger.sendall(b"\x82\xff" + (30 * MIB).to_bytes(8) + bytes(4 + 30 * MIB))
