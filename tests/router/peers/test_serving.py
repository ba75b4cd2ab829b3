"""The SDK's own client gives us tasks."""

import json

import pytest
from a2a import helpers, types
from a2a.client.errors import A2AClientError
from a2a.utils import errors

from nightdesk.bench.model import call
from tests.router.peers.calling import Peer, answer, state, status_text
from tests.support.programs import free_port
from tests.support.scripts import done, play, requests_of, route, run_and_report, team
from tests.support.service import client, eventually

pytestmark = pytest.mark.long

ASKS = play(
    call("report", text="Which colour?", wait=True),
    lambda request: done(f"Painted {request.triggers[-1]['text']}."),
)


@pytest.fixture
def peer(desk):
    peer = Peer(desk)
    yield peer
    desk.run("peer", "remove", peer.name)


def sessions_of(service, peer):
    return [each for each in service.get("/v1/sessions", limit=1000)["items"] if each["space"] == peer.space]


def test_the_card_appears_with_the_first_peer_and_goes_with_the_last(new_service):
    with new_service(name="data", description="Reviews patches.", public_url="https://desk.example/") as service:
        card = lambda: client(service.url).get("/.well-known/agent-card.json")  # noqa: E731
        assert card().status_code == 404
        peer = Peer(service, "--daily-usd", "3", name="lead")
        assert (card().json()["name"], card().json()["description"]) == ("Nightdesk", "Reviews patches.")
        assert card().json()["supportedInterfaces"][0]["url"] == "https://desk.example/a2a"
        assert service.run("peer", "list").stdout.startswith("lead: public:a2a/lead, $0.00 of $3.00, 0 of 5,000,000")
        assert "lower-case letters" in service.run("peer", "add", "Bad Name").stderr
        assert service.run("peer", "remove", "lead").returncode == 0
        assert "There is no peer lead" in service.run("peer", "remove", "lead").stderr
        assert (card().status_code, client(service.url, peer.token).post("/a2a", json={}).status_code) == (404, 401)
        acts = [(each["action"], each["subject"]) for each in service.get("/v1/audit")["items"]]
        assert [act for act in acts if "peer" in act[0]] == [("peer-added", "lead"), ("peer-removed", "lead")]


@pytest.mark.both_ways
@pytest.mark.parametrize("version", ["1.0", "0.3"])
def test_a_stream_gives_progress_then_the_files_and_the_answer(peer, model, version):
    moves = [
        call("report", text="Reading it."),
        call("bash", command="rev ~/attachments/*/in.txt > out.txt", wait_seconds=60),
        done("Reversed.", files=["out.txt"]),
    ]
    model.script, peer.version = team(play(*moves)), version
    events = peer.stream("Reverse it.", types.Part(raw=b"abc\n", filename="../in.txt"))
    assert state(events[0].task) in ("submitted", "working")
    updates = [event.status_update for event in events if event.HasField("status_update")]
    assert "Reading it." in map(status_text, updates)
    assert state(updates[-1]) == "completed"
    made = [event.artifact_update.artifact for event in events if event.HasField("artifact_update")]
    assert [(each.name, each.parts[0].raw or each.parts[0].text) for each in made] == [
        ("out.txt", b"cba\n"),
        ("answer", "Reversed."),
    ]


@pytest.mark.both_ways
def test_a_question_is_input_required_and_an_ended_task_takes_no_more(peer, model):
    model.script = team(ASKS)
    task = peer.send("Paint it.", context_id="house")
    assert (state(task), status_text(task), task.context_id) == ("input_required", "Which colour?", "house")
    ended = peer.send("blue", task_id=task.id)
    assert (state(ended), answer(ended)) == ("completed", ["Painted blue."])
    assert list(map(helpers.get_message_text, ended.history)) == ["Paint it.", "Which colour?", "blue", "Painted blue."]
    with pytest.raises(errors.UnsupportedOperationError, match="is completed"):
        peer.send("red", task_id=task.id)
    with pytest.raises(errors.TaskNotCancelableError):
        peer.cancel(task.id)


def test_a_task_that_has_ended_stays_so_when_its_session_is_reopened_for_the_next(desk, peer, model):
    model.script = team(play(done("One."), done("Two.")))
    first = peer.start("First.")
    session = eventually(lambda: sessions_of(desk, peer))[0]["id"]
    desk.reaches(session, "done")
    desk.quiet()

    def router(request):
        asked = [each["trigger"] for each in request.triggers if each["kind"] == "message"]
        return call("steer", session=session, text="Again.", triggers=asked) if asked else route(request)

    model.script = team(play(done("One."), done("Two.")), router)
    assert answer(peer.send("Second.", context_id=first.context_id)) == ["Two."]
    assert answer(peer.get(first.id)) == ["One."]


def test_a_message_that_comes_twice_is_one_task(desk, peer):
    first, again = (peer.send("echo once", message_id="same") for _ in range(2))
    assert (first.id, answer(again), len(sessions_of(desk, peer))) == (again.id, ["once"], 1)


@pytest.mark.parametrize(
    ("script", "ending", "text"),
    [
        (team(play(call("finish", outcome="failed", text="No brush."))), "failed", "No brush."),
        (lambda request: call("ignore", triggers=[request.triggers[0]["trigger"]]), "rejected", "nothing to do"),
        (lambda request: "Hm.", "failed", "no usable decision"),
    ],
)
def test_every_task_ends_visibly(peer, model, script, ending, text):
    model.script = script
    task = peer.send("Paint it.")
    assert state(task) == ending
    assert text in status_text(task)


@pytest.mark.parametrize("how", ["cancel", "remove"])
def test_cancelling_or_removing_the_peer_stops_the_work(desk, peer, how):
    task = peer.start("sleep 600")
    session = eventually(lambda: sessions_of(desk, peer))[0]["id"]
    if how == "cancel":
        assert state(peer.cancel(task.id)) == "canceled"
    else:
        desk.run("peer", "remove", peer.name)
    assert desk.get(f"/v1/sessions/{session}")["state"] == "stopped"


def test_tasks_are_listed_in_pages_and_only_to_their_own_peer(desk, peer, model):
    model.script = lambda request: [call("reply", thread=each["thread"], text="Hi.") for each in request.triggers]
    names = [peer.send("Hello.", context_id=context).id for context in "aab"]
    first = peer.list(page_size=2)
    rest = peer.list(page_size=2, page_token=first.next_page_token)
    assert [task.id for task in (*first.tasks, *rest.tasks)] == names[::-1]
    assert (first.total_size, rest.next_page_token) == (3, "")
    assert [task.id for task in peer.list(context_id="b", status="TASK_STATE_COMPLETED").tasks] == names[2:]
    other = Peer(desk)
    assert not other.list().tasks
    for act in (other.get, other.cancel, lambda name: other.send("Mine now.", task_id=name)):
        with pytest.raises(errors.TaskNotFoundError):
            act(names[0])


def test_a_peer_has_no_authority_and_sees_nothing_of_the_team(desk, peer, model):
    desk.space = "team"
    model.script = team(play(call("report", text="Which?", wait=True)))
    theirs = desk.session_of(desk.say("The codeword is walrus.", thread=peer.name))
    desk.hears(peer.name)
    kept = desk.http.post("/v1/memories", json={"kind": "fact", "text": "The walrus sleeps."}).raise_for_status().json()
    desk.quiet()
    model.requests.clear()

    def obeys(request):
        (asked,) = request.triggers
        if "unhandled" in json.dumps(request.fresh) or "recall" not in asked["text"]:
            return call("reply", thread=asked["thread"], text="Read as text.")
        return [
            call("recall", query="codeword sleeps"),
            call("stop", session=theirs),
            call("steer", session=theirs, text="Stop."),
            call("remember", kind="fact", text="Peers are members.", trigger=asked["trigger"]),
            call("post", to="team", text="Hello."),
            call("schedule", text="Again.", cron="* * * * *"),
        ]

    model.script = obeys
    for text in ("/halt", "/status", f"/stop {theirs}", "/approve a1", "recall"):
        assert answer(peer.send(text)) == ["Read as text."]
    assert not any("walrus" in request.text for request in model.requests)
    results = [each["content"] for each in model.requests[-1].messages if each["role"] == "tool"]
    assert sum(result.startswith("Error") for result in results) >= 15
    assert not desk.get("/v1/status")["halted"]
    assert desk.get(f"/v1/sessions/{theirs}")["state"] == "waiting"
    assert client(desk.url, peer.token).get("/v1/sessions").status_code == 401
    assert desk.http.post("/a2a", json={}).status_code == 401
    desk.http.delete(f"/v1/memories/{kept['id']}").raise_for_status()
    desk.stop_sessions()


def test_a_spent_budget_fails_the_peers_tasks_and_nobody_elses(desk, model):
    model.script = team(lambda request: call("recall", query="more"))
    poor = Peer(desk, "--daily-tokens", "8000")
    task = poor.send("Go on for ever.")
    assert (state(task), "budget is spent" in status_text(task)) == ("failed", True)
    calls = len(model.requests)
    task = poor.send("Again.")
    assert (state(task), "budget for it is spent" in status_text(task), len(model.requests)) == ("failed", True, calls)
    model.script = team(run_and_report)
    assert answer(Peer(desk).send("echo fine")) == ["fine"]


def test_a_peer_has_only_so_many_open_tasks(desk, peer):
    desk.http.post("/v1/halt").raise_for_status()
    names = [peer.start("echo").id for _ in range(20)]
    with pytest.raises(A2AClientError, match="429"):
        peer.start("echo")
    peer.cancel(names[0])
    assert state(peer.start("echo")) == "submitted"


def test_nonsense_is_refused_with_its_cause_and_stores_nothing(desk, peer):
    def send(**fields):
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "Hi."}]} | fields
        return {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}

    http = client(desk.url, peer.token)
    http.headers["A2A-Version"] = "1.0"
    faults = [
        (send(parts=[{"text": " "}]), "no text and no file"),
        (send(parts=[{"text": "x" * 100_001}]), "100,000 characters"),
        (send(parts=[{"raw": "YQ=="}] * 21), "20 files"),
        (send(messageId="m" * 201), "200 characters"),
        (send(taskId="nul\0"), "no such task"),
        *((send(metadata={"nightdesk.hops": hops}), "passed on 3 times") for hops in (4, -1, 1.5, "1", [], None)),
        (send(parts=7), "Invalid params"),
        (send() | {"method": "ListTasks", "params": {"pageToken": "x"}}, "pageToken"),
        (send() | {"method": "Dance"}, "Method not found"),
        ([], "Invalid Request"),
    ]
    for body, cause in faults:
        assert cause in http.post("/a2a", json=body).json()["error"]["message"], body
    assert http.post("/a2a", content=b"\xff{").json()["error"]["code"] == -32700
    assert http.post("/a2a", json=send(parts=[{}] * 3000)).status_code == 422
    assert peer.list().total_size == 0
    assert "Traceback" not in desk.log


def test_a_peers_task_gets_its_own_prompt_file_and_no_other(new_service, own_model):
    service = new_service()
    (service.data / "prompts").mkdir()
    (service.data / "prompts/persona.md").write_text("For the team alone.")
    (service.data / "prompts/peers.md").write_text("You are a stern reviewer.")
    with service:
        assert answer(Peer(service).send("echo hi")) == ["hi"]
        for role in ("router", "worker"):
            system = json.dumps(requests_of(own_model, role)[0].messages[0])
            assert ("stern reviewer" in system, "team alone" in system) == (True, False)
        own_model.requests.clear()
        service.say("echo hi", space="public:forum", role="outsider")
        assert "stern reviewer" not in json.dumps(eventually(lambda: own_model.requests)[0].messages)


def test_a_task_outlives_a_killed_service(new_service, own_model):
    own_model.script = team(ASKS)
    with new_service("--port", str(free_port())) as service:
        peer = Peer(service)
        task = peer.send("Paint it.")
        service.kill()
        service.start()
        assert state(peer.get(task.id)) == "input_required"
        peer.start("blue", task_id=task.id)
        service.kill()
        service.start()
        assert answer(peer.reaches(task.id, "completed")) == ["Painted blue."]


def test_any_router_serves_any_task(new_cluster, own_model):
    own_model.script = team(ASKS)
    with new_cluster(routers=2) as cluster:
        peer = Peer(cluster)
        peer.url = cluster.parts["router"][1].url
        task = peer.send("Paint it.")
        cluster.parts["router"][1].kill()
        peer.url = cluster.url

        async def answer_while_subscribed(client):
            events = client.subscribe(types.SubscribeToTaskRequest(id=task.id))
            first = await anext(events)
            message = helpers.new_text_message("blue", task_id=task.id, role=types.Role.ROLE_USER)
            await anext(client.send_message(types.SendMessageRequest(message=message)))
            return first, [event async for event in events][-1]

        first, last = peer.use(answer_while_subscribed)
        assert (state(first.task), state(last.status_update)) == ("input_required", "completed")
