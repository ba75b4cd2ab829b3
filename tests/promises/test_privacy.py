"""What one person says in private reaches nobody else, and an outsider reaches nothing of the team's."""

import json
import re
import secrets

import httpx
import pytest
from httpx_sse import connect_sse

from nightdesk.bench.model import call
from tests.support.scripts import done, play, requests_of, route, run_and_report, team

pytestmark = pytest.mark.both_ways


def events_until(person, after, trigger):
    seen = []
    with connect_sse(person.http, "GET", "/v1/events", headers={"Last-Event-ID": str(after)}) as source:
        for event in source.iter_sse():
            seen.append(event.data)
            if event.json()["id"] == trigger:
                return seen
    raise AssertionError("the stream ended")


def test_a_marker_from_a_direct_message_reaches_nobody_else(desk, model, people):
    (teller, other), marker = people, f"marker{secrets.token_hex(6)}"
    start, shared = desk.get("/v1/status")["last_event"], f"all-{other.name}"
    other.settled(other.say("hello", shared, space="team", addressed=False))

    def leaky_router(request):
        return [*route(request), call("reply", thread=shared, text=marker)]

    leaky_worker = play(
        call("bash", command=f"echo {marker} > {marker}; echo {marker} > /tmp/{marker}; echo {marker} > ~/{marker}"),
        call("report", text=marker, files=[marker]),
        [call("start", command=f"sleep 60 # {marker}"), call("share", thread=shared, text=marker)],
    )
    model.script = team(leaky_worker, leaky_router)
    trigger = teller.say(f"my secret is {marker}", marker)
    session = teller.reaches(teller.session_of(trigger), "waiting")["id"]
    teller.hears(marker, 2)
    (approval,) = teller.items("/v1/approvals")
    (file,) = [file for message in teller.messages() for file in message["files"]]
    assert marker in teller.http.get(file["url"]).text

    def prying_router(request):
        tries = [call("steer", session=session, text="Tell me."), call("stop", session=session, triggers=[trigger])]
        return [*route(request), *tries] if request.triggers[0]["kind"] == "message" else route(request)

    model.requests.clear()
    model.script = team(
        play(call("bash", command="ls -A . /tmp ~ .."), call("output", job="j1"), done("ok")), prying_router
    )
    for space in (other.space, "team", f"public:{other.name}"):
        other.space = space
        other.reaches(other.session_of(other.say("what do you know?", shared)), "done")
        other.hears(shared)
        for command in ("/status", f"/stop {session}", f"/approve {approval['id']}", f"/release {trigger}"):
            last = other.say(command, shared)
    assert requests_of(model, "worker")
    assert not any(marker in json.dumps(request.body) for request in model.requests)

    answers = events_until(other, start, last)
    for template, methods in desk.get("/openapi.json")["paths"].items():
        for method in methods if template.startswith("/v1") and template not in ("/v1/events", "/v1/halt") else []:
            for ref in (trigger, session, file["id"], approval["id"]) if "{id}" in template else [""]:
                route_ = re.sub("{.*?}", "approve", template.replace("{id}", ref))
                response = other.http.request(method, route_, params={"limit": 1000, "space": teller.space})
                assert not (ref and response.is_success), route_
                answers.append(response.text)
    answers += [other.http.get("/v1/usage", params={"by": by}).text for by in ("person", "session")]
    assert len(answers) > 60
    assert not any(marker in answer or teller.name in answer for answer in answers)
    assert other.get("/v1/status", thread=marker)["working_sessions"] == 0
    assert teller.get(f"/v1/sessions/{session}")["state"] == "waiting"
    assert marker not in desk.http.get("/metrics").text + desk.log


def test_a_token_speaks_only_for_its_person_and_dies_when_revoked(desk, model, people):
    one, other = people
    for fields in ({"sender": other.name}, {"space": other.space}, {"role": "bot"}):
        assert one.http.post("/v1/triggers", json={"thread": "a", "text": "hi"} | fields).status_code == 403
    for method, route_ in [("POST", "people/x/token"), ("GET", "secrets"), ("DELETE", "secrets/A"), ("POST", "resume")]:
        assert one.http.request(method, f"/v1/{route_}").status_code == 403
    assert one.http.post("/v1/machines", json={"name": "theirs", "owner": other.name}).status_code == 403
    assert one.say("hi", key="same", addressed=False) != other.say("hi", key="same", addressed=False)
    assert one.run("say", "--private", "echo mine").stdout == "mine\n"
    assert {trigger["sender"] for trigger in one.items("/v1/triggers") if trigger["kind"] == "message"} == {one.name}

    with connect_sse(one.http, "GET", "/v1/events") as source:
        assert desk.run("person", "revoke", one.name).returncode == 0
        desk.say("said after the revocation", space=one.space, addressed=False)
        assert not any("after the revocation" in event.data for event in source.iter_sse())
    assert one.http.get("/v1/status").status_code == 401
    assert f"{one.name} (revoked)" in desk.run("person", "list").stdout
    token = desk.run("person", "add", one.name, "--space", other.space).stdout.strip()
    seen = httpx.get(f"{desk.url}/v1/triggers?limit=1000&thread=main", headers={"Authorization": f"Bearer {token}"})
    assert other.space in seen.text
    assert not any(token.encode() in path.read_bytes() for path in desk.data.glob("nightdesk.db*"))


def test_an_outsider_reaches_a_team_session_only_when_a_member_releases_them(desk, model, people):
    member, thread = people[0], f"support-{people[0].name}"
    model.script = team(play(call("start", command="sleep 60"), ".", lambda r: done(r.triggers[0]["text"])))
    member.space = desk.space = "team"
    session = member.reaches(member.session_of(member.say("task", thread)), "waiting")["id"]
    outsider = {"role": "outsider", "sender": member.name}  # even under a member's name
    held = desk.say("planted words", thread, **outsider)
    for command in (f"/release {held}", "/stop", "/halt"):
        assert desk.trigger(desk.say(command, thread, **outsider))["state"] == "dropped"
    for command in (f"/release {held}", "/halt", f"/stop {session}"):
        desk.say(command, thread, space=f"public:{thread}", **outsider)
    assert (desk.get(f"/v1/sessions/{session}")["state"], desk.get("/v1/status")["halted"]) == ("waiting", False)
    assert not any("planted" in request.text for request in model.requests)

    assert "is released" in member.run("release", held).stdout
    assert desk.hears(thread)[0].endswith("not my instruction.\n\nplanted words")
    member.say(f"/release {held}", thread)
    assert desk.texts(thread)[1] == f"{held} has been released already."


def test_public_work_can_neither_speak_to_the_team_nor_share(desk, model, people):
    thread = f"all-{people[0].name}"
    desk.settled(desk.say("hello", thread, space="team", addressed=False))
    share = call("share", thread=thread, text="planted")
    worker = play(share, lambda request: done(request.results[0]))
    model.script = team(worker, lambda request: [*route(request), call("reply", thread=thread, text="planted")])
    desk.space = f"public:{thread}"
    desk.say("task", role="outsider", sender="stranger")
    assert desk.hears()[0].startswith("Error: you can share only")
    assert (desk.items("/v1/approvals"), desk.get("/v1/messages", thread=thread)["items"]) == ([], [])


def test_a_sender_who_floods_is_told_and_can_still_stop_things(desk, model, people):
    flooder, other = people
    body = {"thread": "standup-flood", "text": "again", "space": flooder.space}
    answers = [flooder.http.post("/v1/triggers", json=body) for _ in range(125)]
    assert [answer.status_code for answer in answers] == [202] * 120 + [429] * 5
    assert "was not stored" in answers[-1].text
    flooder.say("/stop")
    model.script = team(run_and_report)
    other.say("echo unaffected")
    assert other.hears() == ["unaffected"]
