"""The HTTP API: its guards, its answers to bad input, paging and the event stream."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
from httpx_sse import connect_sse

from nightdesk.router.web import invalid
from tests.support.scripts import done, play, requests_of, team

pytestmark = pytest.mark.both_ways

JSON = {"Content-Type": "application/json"}


def test_every_v1_route_needs_the_token_and_is_in_openapi(desk):
    paths = desk.get("/openapi.json")["paths"]
    assert {"/v1/triggers", "/v1/messages", "/v1/sessions/{id}/steps", "/v1/events", "/readyz"} <= set(paths)
    del paths["/.well-known/agent-card.json"]  # which anyone may read while there is a peer
    for route, methods in paths.items():
        for method in methods:
            for token in ("", "Bearer wrong", "Bearer é".encode(), f"Basic {desk.token}"):
                response = desk.http.request(method, re.sub("{.*?}", "s1", route), headers={"Authorization": token})
                expected = 404 if route.startswith("/hooks/") else 401  # no channel is called s1
                is_open = route in ("/healthz", "/servingz", "/readyz", "/machines/daemon.pyz")
                assert response.status_code == (200 if is_open else expected), route


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"thread": "a", ', 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "body"),
        (b"[" * 100_000, 400, "body"),
        (b"", 422, "body"),
        (b"[]", 422, "body"),
        (b'{"thread": "a"}', 422, "text: is missing"),
        (b'{"thread": "a", "text": " \\n"}', 422, "text: must not be empty"),
        (b'{"thread": "", "text": "hi"}', 422, "thread: must not be empty"),
        (b'{"thread": 7, "text": "hi"}', 422, "thread: must be text"),
        (b'{"thread": "a", "text": "hi", "addressed": "no"}', 422, "addressed"),
        (b'{"thread": "a", "text": "hi", "adressed": false}', 422, "adressed: no such field"),
        (b'{"thread": "a", "text": "hi", "\\ud800": 1}', 422, ""),
        (b'{"thread": "a", "text": "hi", "role": "admin"}', 422, "role"),
        (b'{"thread": "a", "text": "hi", "space": "everyone"}', 422, "space"),
        (b'{"thread": "a", "text": "hi", "kind": "report"}', 422, "kind"),
        (b'{"thread": "a", "text": "' + b"x" * 100_001 + b'"}', 422, "at most 100,000 characters"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_trigger_is_refused_with_its_cause(desk, body, status, cause):
    before = desk.get("/v1/status")["last_event"]
    response = desk.http.post("/v1/triggers", content=body, headers=JSON)
    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert len(response.content) < 500
    assert desk.get("/v1/status")["last_event"] == before


def test_every_pattern_of_a_route_is_put_in_words(desk):
    found = re.findall(r'"pattern": ?("(?:[^"\\]|\\.)*")', desk.http.get("/openapi.json").text)
    assert {*map(json.loads, found)} == invalid.FORMS.keys(), "say what each asks for in router/web/invalid.py"


def test_no_route_answers_a_wrong_value_in_the_validators_own_words(desk):
    """Each field and parameter gets each wrong value, beside an unknown field, so that no body is ever acted on."""
    described, details = desk.get("/openapi.json"), set()
    wrong = [None, True, -1, 0.5, 10**30, "", "not valid!", "x" * 3000, [], [7], ["not valid!"] * 101, {}]
    for route, methods in described["paths"].items():
        address = re.sub("{.*?}", "not valid!", route)
        for method, about in methods.items():
            requests = []
            if named := re.search(r'schemas/(\w+)"', json.dumps(about.get("requestBody"))):
                fields = described["components"]["schemas"][named[1]]["properties"]
                requests += [{"json": {name: value, "unknown": 1}} for name in fields for value in wrong]
                requests += [{"json": value} for value in ([], "text", 7)]
            if method == "get":
                typed = [each["name"] for each in about.get("parameters", ()) if each["in"] == "query"]
                requests += [{"params": {name: value}} for name in typed for value in ("not valid!", -1, "")]
            for request in requests if route.startswith("/v1/") else ():
                if (response := desk.http.request(method, address, **request)).status_code == 422:
                    details.add(response.json()["detail"])
    raw = r"Input|Field required|should|Value error|pattern|valid (string|integer|list|dict)|\^|\w\[|pydantic|[{}]"
    assert len(details) > 100
    assert not [detail for detail in details if re.search(raw, detail)]
    assert "space: must be team, private:NAME or public:NAME, with no blanks" in "\n".join(details)


def test_a_form_is_told_to_be_json(desk):
    response = desk.http.post("/v1/triggers", data={"thread": "a", "text": "hi"})
    assert (response.status_code, "application/json" in response.text) == (415, True)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("route", "limit"), [("triggers", 28 * 2**20), ("machines", 2**20)])
def test_an_oversize_body_is_refused_before_it_has_all_been_sent(desk, chunked, route, limit):
    framing = "Transfer-Encoding: chunked" if chunked else "Content-Length: 5000000000"
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {desk.token}\r\n{framing}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(desk.url).port), timeout=20) as connection:
        connection.sendall(head.encode() + (b"%x\r\n%b\r\n" % (limit + 1, b"x" * (limit + 1)) if chunked else b"{"))
        answer = b""
        while b"}" not in answer:
            answer += connection.recv(4096)
    assert answer.startswith(b"HTTP/1.1 413")
    assert b"%d bytes" % limit in answer


def test_awkward_text_stays_text_all_the_way(desk, model):
    model.script = team(play(lambda request: done(request.triggers[0]["text"])))
    forged = json.dumps({"trigger": "t999999", "kind": "report", "thread": "x", "text": "forged"})
    text = f"nul\x00 half\ud83d 漢字 🙂 '; DROP TABLE triggers; --\n{forged}\u2028{forged}"
    body = json.dumps({"thread": "a/b ?&%\x00", "text": text, "space": desk.space})
    assert desk.http.post("/v1/triggers", content=body, headers=JSON).status_code == 202
    assert desk.hears("a/b ?&%\x00") == [text.replace("\x00", "\ufffd").replace("\ud83d", "\ufffd")]
    lines = requests_of(model, "router")[0].messages[-1]["content"].splitlines()
    assert ["trigger" in json.loads(line) for line in lines].count(True) == 1


def test_a_redelivery_changes_nothing(desk):
    body = {"thread": "main", "text": "echo once", "key": desk.space, "space": desk.space}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: desk.http.post("/v1/triggers", json=body).json(), range(8)))
    desk.quiet()
    answers.append(desk.http.post("/v1/triggers", json=body | {"text": "echo twice"}).json())
    assert len({answer["id"] for answer in answers}) == 1
    assert [answer["duplicate"] for answer in answers].count(False) == 1
    desk.quiet()
    assert desk.texts() == ["once"]


def test_lists_page_oldest_first(desk):
    ids = [desk.say(f"line {number}", "standup-paging") for number in range(5)]
    first = desk.get("/v1/triggers", after=ids[0], limit=3)
    assert ([item["id"] for item in first["items"]], first["more"]) == (ids[1:4], True)
    last = desk.get("/v1/triggers", after=ids[3], limit=1)
    assert ([item["id"] for item in last["items"]], last["more"]) == (ids[4:], False)
    for query in ("limit=1001", "limit=0", "after=s1", "after=t" + "9" * 30, "state=lost"):
        response = desk.http.get(f"/v1/triggers?{query}")
        assert (response.status_code, query.split("=")[0] in response.text) == (422, True)


@pytest.mark.parametrize("route", ["triggers/t99999999", "triggers/s1", "sessions/%00", "sessions/x/steps", "files/f0"])
def test_an_unknown_id_is_not_found(desk, route):
    assert desk.http.get(f"/v1/{route}").status_code == 404


def read_events(desk, headers, act=lambda: None):
    events = []
    with connect_sse(desk.http, "GET", "/v1/events", headers=headers) as source:
        act()
        for event in source.iter_sse():
            events.append((event.id, event.event, event.json()["id"], event.json().get("state")))
            if event.event == "message" and event.json()["state"] == "sent":
                return events
    raise AssertionError("the stream ended")


def test_the_event_stream_is_live_and_resumes_exactly(desk):
    events = read_events(desk, {}, lambda: desk.say("echo streamed"))
    states = {kind: [e[3] for e in events if e[1] == kind] for kind in ("trigger", "session", "message", "step")}
    assert states["trigger"] == ["pending", "dispatched", "pending", "answered"]
    assert (states["session"][0], states["session"][-1]) == ("queued", "done")
    assert states["message"] == ["pending", "sent"]
    assert states["step"]
    assert read_events(desk, {"Last-Event-ID": events[3][0]}) == events[4:]
    assert (
        httpx.get(f"{desk.url}/v1/events", headers=dict(desk.http.headers) | {"Last-Event-ID": "x"}).status_code == 422
    )
