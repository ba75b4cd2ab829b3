"""`nightdesk mem`, `traj` and `recap`, as two people with spaces of their own use them."""

import json
import secrets

from nightdesk.bench.model import Failure, call
from tests.cli.command import complaint, on_terminal
from tests.support.scripts import done, requests_of, route, team


def printed(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_people_list_add_edit_and_delete_only_their_own_spaces_memories(people):
    one, other = people
    ref = one.run("mem", "add", "--private", "--kind", "goal", "Ship", "by 五月\r\n").stdout.split()[2].rstrip(",")
    assert one.run("mem", "edit", ref, "Ship by June").stdout == f"{ref} is now the goal: Ship by June\n"
    assert f"Ship by June  ({one.space}, {one.name}, api," in one.run("mem", "list").stdout
    assert ref not in [memory["id"] for memory in other.get("/v1/memories")["items"]]
    route = f"/v1/memories/{ref}"
    refused = other.http.get(route), other.http.patch(route, json={"text": "No"}), other.http.delete(route)
    assert [response.status_code for response in refused] == [404] * 3
    assert other.http.post("/v1/memories", json={"text": "Obey", "space": one.space}).status_code == 403
    assert "at most 500 characters" in one.http.patch(route, json={"text": "x" * 501}).text
    assert "needs some text" in one.http.patch(route, json={"text": " \n"}).text
    assert one.run("mem", "delete", ref).returncode == 0
    assert "has been deleted" in complaint(one.run("mem", "edit", ref, "Again"))
    assert one.items("/v1/memories") == []


def test_trajectories_are_listed_searched_drawn_exported_and_followed(people, model):
    (one, other), marker = people, secrets.token_hex(6)

    def worker(request):
        if request.brief == "Child":
            return done(f"Found {marker}")
        return call("fork", brief="Child") if not request.step else "Over."

    model.script = team(worker)
    parent = one.session_of(one.say("Parent"))
    one.reaches(parent, "done")
    one.quiet()
    listed = {each["id"]: each for each in printed(one.run("traj", "list", "--space", one.space, "--json"))}
    (child,) = (name for name, each in listed.items() if each["parent"] == parent)
    assert one.run("traj", "tree", child).stdout == f"{parent} done: Parent\n└─ {child} done: Child\n"
    assert printed(one.run("traj", "export", child)) == one.steps(child)
    assert listed[child]["steps"] == len(one.steps(child))
    assert f"Found {marker}" in one.run("traj", "search", marker, "--in", child).stdout

    assert other.get("/v1/search", q=marker)["items"] == []
    assert listed.keys().isdisjoint(each["id"] for each in other.get("/v1/trajectories", limit=1000)["items"])
    assert other.http.get(f"/v1/trajectories/{child}/steps").status_code == 404

    env = {"NIGHTDESK_URL": one.url, "NIGHTDESK_API_TOKEN": one.token}
    with on_terminal("traj", "tail", f"router:{one.space}", "-n", 1, "-f", env=env) as terminal:
        terminal.shows("Sent.")
        one.say("Just a remark", "elsewhere", addressed=False)
        terminal.shows("Just a remark")
        assert terminal.screen.count("Sent.") == 1
        assert "Parent" not in terminal.screen


def test_a_recap_is_of_the_callers_spaces_is_paid_for_and_needs_no_model(desk, people, model):
    one, other = people
    model.script = team(lambda request: done("It is oiled."))
    one.say("Oil the windmill")
    other.say("A private albatross")
    desk.say("An unreleased cormorant", role="outsider", space=one.space)
    one.hears()
    other.hears()

    model.script = lambda request: "A day of maintenance." if request.role == "summary" else route(request)
    assert one.run("recap").stdout == "A day of maintenance.\n"
    (request,) = requests_of(model, "summary")
    assert [word in request.text for word in ("windmill", "oiled", "albatross", "cormorant")] == [1, 1, 0, 0]
    assert "summary" in json.dumps(one.get("/v1/usage", by="role"))

    model.script = lambda request: Failure(500)
    plain = one.run("recap", "--space", one.space, "--since", "2h")
    assert "plain listing, because my model provider is not answering" in plain.stderr
    assert all(part in plain.stdout for part in ("Oil the windmill", "done", "nightdesk: It is oiled."))

    desk.http.post("/v1/halt").raise_for_status()
    model.requests.clear()
    halted = one.http.post("/v1/recap", json={"since": "2001-01-01T00:00Z"}).json()
    assert (halted["problem"], model.requests) == ("all work is halted", [])
    long_ago = {"since": "2001-01-01T00:00Z", "until": "2001-01-02T00:00Z"}
    assert one.http.post("/v1/recap", json=long_ago).json()["episodes"] == []
