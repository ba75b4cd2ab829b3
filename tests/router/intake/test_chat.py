"""`POST /v1/chat`: where a new message and a reply go."""

import pytest

from nightdesk.bench.model import call
from tests.support.scripts import Gate, done, play, route, team
from tests.support.service import eventually

ASKS = play(
    lambda request: call("report", text=f"Really {request.brief}?", wait=True),
    lambda request: done(f"{request.brief}: {request.triggers[0]['text']}"),
)


def post(person, text, **fields):
    return person.http.post("/v1/chat", json={"text": text, "space": person.space} | fields)


def write(person, text, **fields):
    return post(person, text, **fields).raise_for_status().json()


def said(person, text):
    return eventually(lambda: [each for each in person.messages() if each["text"].startswith(text)])[0]


@pytest.mark.both_ways
def test_a_new_message_is_not_taken_for_the_answer_and_a_reply_is(model, people):
    me, model.script = people[0], team(ASKS)
    write(me, "drop the table")
    question = said(me, "Really drop the table?")
    other = me.settled(write(me, "tell the time")["id"])
    assert (other["state"], other["session"] != question["session"]) == ("dispatched", True)

    reply = write(me, "no", reply_to=question["id"], key="once")
    assert (me.trigger(reply["id"])["state"], reply["thread"]) == ("forwarded", question["thread"])
    assert write(me, "no", reply_to=question["id"], key="once") == reply | {"duplicate": True}
    assert said(me, "drop the table:")["text"] == "drop the table: no"
    assert me.reaches(other["session"], "waiting")["question"] == "Really tell the time?"


def several_tasks(me, model, briefs):
    """The tasks that one request starts, once each has asked its question."""

    def router(request):
        ids = [trigger["trigger"] for trigger in request.triggers if trigger.get("addressed")]
        return [call("dispatch", triggers=ids, brief=brief) for brief in briefs] if ids else route(request)

    model.script = team(ASKS, router)
    write(me, "do them all")
    return eventually(lambda: len(found := me.items("/v1/sessions", state="waiting")) == len(briefs) and found)


def test_a_reply_finds_its_own_task_where_one_request_started_two(model, people):
    for task in several_tasks(me := people[0], model, "ab"):
        reply = write(me, f"yes to {task['brief']}", reply_to=task["id"])
        assert me.trigger(reply["id"])["session"] == task["id"]
        assert me.reaches(task["id"], "done")["result"] == f"{task['brief']}: yes to {task['brief']}"


def test_a_stop_ends_just_the_task_that_it_is_written_to(model, people):
    def live():
        return "".join(each["brief"] for each in me.items("/v1/sessions", state="waiting"))

    me = people[0]
    a, b, _, d = (task["id"] for task in several_tasks(me, model, "abcd"))
    assert "Several requests are under way" in post(me, "/stop").json()["detail"]
    write(me, "/stop", reply_to=d)  # to which the request's thread forwards
    assert live() == "abc"
    write(me, "/stop", reply_to=a)
    assert live() == "bc"
    me.http.post(f"/v1/sessions/{b}/steer", json={"text": "/stop"}).raise_for_status()
    assert live() == "c"


def test_a_reply_to_what_was_said_before_a_task_took_the_thread_is_not_its_answer(model, people):
    me, model.script = people[0], team(ASKS)
    write(me, "/status", conversation="main")
    earlier = said(me, "Nothing is running")
    write(me, "drop the table", conversation="main")
    question = said(me, "Really drop the table?")
    assert question["thread"] == earlier["thread"]
    reply = me.settled(write(me, "yes", conversation="main", reply_to=earlier["id"])["id"])
    assert (reply["state"], reply["session"] != question["session"]) == ("dispatched", True)


def test_a_reply_never_crosses_to_another_audience(desk, model, people):
    (me, other), model.script = people, team(ASKS)
    write(me, "a secret")
    private = said(me, "Really")
    for ref in (private["id"], private["session"], "m999999", "nonsense"):
        assert post(me, "yes", reply_to=ref, space="team").status_code == 409
        assert post(other, "yes", reply_to=ref).json()["detail"].startswith("There is no message or task")
    assert post(other, "yes", space=me.space).status_code == 403

    teams = me.session_of(write(me, "the team's", space="team")["id"])
    write(me, f"/stop {teams}")
    reply = write(me, "in confidence", reply_to=said(me, f"Stopped {teams}")["id"])
    settled = me.settled(reply["id"])
    assert (settled["space"], me.get(f"/v1/sessions/{settled['session']}")["space"]) == (me.space, me.space)


def test_a_bare_stop_ends_only_the_one_thing_that_its_sender_has_under_way(model, people):
    (me, other), gate = people, Gate()
    model.script = team(ASKS)
    theirs = other.session_of(write(other, "theirs", space="team")["id"])
    first, second = (me.session_of(write(me, text, space="team")["id"]) for text in ("one", "two"))
    assert f"as in /stop {second}" in post(me, "/stop", space="team").json()["detail"]
    write(me, "/stop", space="team", reply_to=first)
    write(me, "/stop", space="team")
    states = [me.get(f"/v1/sessions/{each}")["state"] == "stopped" for each in (first, second, theirs)]
    assert states == [True, True, False]

    model.script = team(ASKS, gate.holding(route))
    undecided = write(me, "three")["id"]
    write(me, "/stop")
    gate.open()
    assert me.trigger(undecided)["state"] == "ignored"


def test_a_new_task_is_given_the_talk_before_it(model, people):
    me = people[0]
    model.script = team(
        lambda request: done("|".join(e["text"] for e in request.events if e["kind"] == "earlier") or "-")
    )
    write(me, "the build is red")
    said(me, "-")
    write(me, "fix that")
    assert said(me, "the build")["text"] == "the build is red|-"
