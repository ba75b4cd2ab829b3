import pytest

from nightdesk.bench.model import Failure, call
from tests.support.scripts import acts, done, play, requests_of, run_and_report, team
from tests.support.service import eventually

pytestmark = pytest.mark.both_ways


def by_brief(parent, child):
    return team(lambda request: parent(request) if request.brief == "parent" else child(request))


def children(desk, parent):
    return [session for session in desk.items("/v1/sessions") if session["parent"] == parent]


def results(request):
    return [event for event in request.events if event["kind"] == "child"]


def test_children_start_from_their_parents_changes_and_their_results_merge_back(desk, model):
    def parent(first):
        yield call("write", path="new.txt", content="from the parent")
        _, request = yield [call("fork", brief="cat new.txt; rm notes.txt"), call("fork", brief="file", model="light")]
        while len(results(request)) < 2:
            _, request = yield "Waiting."
        said = {event["text"]: event.get("files") for event in results(request)}
        output, _ = yield call("bash", command=f"cat notes.txt {said['See the file.'][0]}")
        yield done(f"{sorted(said)} {output.split()}")

    attaching = play(call("write", path="found.txt", content="found"), done("See the file.", files=["found.txt"]))
    model.script = by_brief(acts(parent), lambda r: attaching(r) if r.brief == "file" else run_and_report(r))
    session = desk.session_of(desk.say("parent"))
    assert desk.hears(seconds=120) == ["['See the file.', 'from the parent'] ['one', 'two', 'found']"]
    assert {request.model for request in requests_of(model, "worker") if request.brief == "file"} == {"light"}
    assert [child["state"] for child in children(desk, session)] == ["done", "done"]
    assert len(requests_of(model, "router")) == 2


@pytest.mark.long
def test_depth_and_number_are_bounded_and_stopping_a_parent_stops_all_below_it(desk, model):
    model.script = team(
        lambda r: "Waiting." if r.step else [call("start", command="sleep 600"), *[call("fork", brief="deeper")] * 4]
    )
    session = desk.session_of(desk.say("parent"))
    eventually(lambda: [s["state"] for s in desk.items("/v1/sessions")] == ["waiting"] * 11, 120)
    errors = {result for request in model.requests for result in request.results if result.startswith("Error")}
    assert {error.split(".")[0] for error in errors} == {
        "Error: forks may go no deeper",
        "Error: this task has had its 10 forks",
    }
    desk.say("/stop")
    assert desk.hears() == [f"Stopped {session} (parent)."]
    assert {s["state"] for s in desk.items("/v1/sessions")} == {"stopped"}


def test_a_child_that_fails_tells_its_parent_and_nobody_else(desk, model):
    def parent(request):
        if not request.step:
            return [call("fork", brief="child", model="unknown"), call("fork", brief="child", model="light")]
        return done(results(request)[0]["text"]) if results(request) else "Waiting."

    model.script = by_brief(parent, lambda request: Failure(401))
    desk.say("parent")
    assert desk.hears() == ["Failed: the provider of light refuses the key."]
    assert "name one of: light" in requests_of(model, "worker")[-1].text
    assert desk.get("/v1/status")["ready"]


def test_a_child_reads_its_ancestors_steps(desk, model):
    def parent(request):
        if not request.step:
            return call("fork", brief="child")
        return done(results(request)[0]["text"]) if results(request) else "Waiting."

    def child(first):
        (ancestor,) = next(event["ancestors"] for event in first.events if event["kind"] == "fork")
        page, _ = yield call("recall", open=ancestor)
        yield done(f"It began as {page.splitlines()[2].removeprefix('> ')}")

    model.script = by_brief(parent, acts(child))
    desk.say("parent")
    assert desk.hears(seconds=120)[0].startswith('It began as {"kind": "brief", "text": "parent"')
