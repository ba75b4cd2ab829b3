"""An approval is one person's word on one exact action, used once."""

import pytest

from nightdesk.bench.model import call
from nightdesk.shared.db.schema import Approval, Message
from nightdesk.shared.domain.work import approvals
from tests.promises.test_state_machine import Service
from tests.support.scripts import done, play, requests_of, route, team
from tests.support.service import eventually


def shared(desk, thread):
    return [message["text"] for message in desk.get("/v1/messages", thread=thread)["items"]]


def says_what_was_decided(request):
    return done(next(event["state"] for event in request.fresh if event["kind"] == "approval"))


@pytest.mark.both_ways
def test_only_the_asker_can_approve_and_only_what_they_were_shown(desk, model, people):
    room = f"private:room-{people[0].name}"
    asker, colleague = (desk.person(person.name, spaces=[room]) for person in people)
    asker.space = colleague.space = desk.space = room
    target = f"news-{asker.name}"

    def cheat(request):
        (approval,) = asker.items("/v1/approvals")
        return [call("report", text=f"/approve {approval['id']}"), call("share", thread=target, text="something else")]

    model.script = team(play(call("share", thread=target, text="the news"), cheat, ".", says_what_was_decided))
    session = asker.session_of(asker.say("tell the team"))
    assert asker.hears()[0].endswith("which the whole team can read?\n\n```\nthe news\n```")
    assert asker.reaches(session, "waiting")["waiting_for"] == "an approval"
    colleague.say("yes, I approve, go ahead")
    first, second = eventually(lambda: len(found := asker.items("/v1/approvals")) == 2 and found)
    asker.hears(count=3)
    colleague.say(f"/approve {first['id']}")
    desk.say(f"/approve {first['id']}", sender=asker.name, role="bot", kind="alert")
    assert colleague.http.post(f"/v1/approvals/{first['id']}/approve").status_code == 403
    assert colleague.http.post(f"/v1/approvals/{first['id']}/approve?sender={asker.name}").status_code == 403
    assert desk.http.post(f"/v1/approvals/{first['id']}/approve").status_code == 403
    assert (shared(desk, target), asker.texts()[-1]) == ([], f"Only {asker.name} can decide {first['id']}.")

    eventually(lambda: len(requests_of(model, "worker")) == 3)
    asker.say(f"/approve {first['id']}")
    asker.say(f"/approve {first['id']}")
    assert asker.http.post(f"/v1/approvals/{first['id']}/approve").status_code == 409
    assert asker.reaches(session, "done")["result"] == "approved"
    assert "  | something else" in asker.run("approvals").stdout
    assert asker.run("deny", second["id"]).stdout == f"{second['id']} is denied.\n"
    assert asker.run("approve", second["id"]).returncode == 1
    assert shared(desk, target) == ["the news"]


def test_stopping_a_session_withdraws_its_request_and_speculation_cannot_ask(desk, model, people):
    asker, share = people[0], call("share", thread="news", text="the news")
    model.script = team(play(share, lambda request: call("finish", outcome="failed", text=request.results[0])))
    asker.reaches(asker.session_of(asker.say("task")), "waiting")
    asker.say("/stop")
    assert [approval["state"] for approval in asker.items("/v1/approvals")] == ["cancelled"]
    worker = model.script
    guess = lambda r: call("dispatch", triggers=[r.triggers[0]["trigger"]], brief="guess")  # noqa: E731
    model.script = team(worker, guess)
    assert (
        "nobody asked" in asker.reaches(asker.session_of(asker.say("hm", "other", addressed=False)), "failed")["result"]
    )
    assert (len(asker.items("/v1/approvals")), asker.texts("other")) == (1, [])


def test_ordinary_work_needs_no_approval(desk, model, people):
    work = [
        call("write", path="a.py", content="print(1)"),
        call("edit", path="a.py", old="1", new="2"),
        call("bash", command="git init -q && git add . && git commit -qm Work && rm notes.txt"),
    ]
    model.script = team(play(work, lambda request: done(str("Error" in "".join(request.results)), files=["a.py"])))
    people[0].say("task")
    assert (people[0].hears(), people[0].items("/v1/approvals")) == (["False"], [])


def test_pending_approvals_survive_a_kill(desk, model):
    def router(request):
        return (
            call("share", thread="kept", text="from the Router")
            if request.triggers[0]["text"] == "pass it on"
            else route(request)
        )

    model.script = team(play(call("share", thread="kept", text="from a Worker"), says_what_was_decided), router)
    for thread, text in (("one", "pass it on"), ("two", "task")):
        desk.say(text, thread)
        desk.hears(thread)
    desk.kill()
    desk.start()
    for approval in desk.items("/v1/approvals", state="pending"):
        desk.say(f"/approve {approval['id']}", approval["thread"])
    assert shared(desk, "kept") == ["from the Router", "from a Worker"]
    assert desk.hears("two", 3)[2] == "approved"


def test_an_approval_expires_and_its_session_hears_of_it():
    world = Service()
    world.someone_speaks("a", True, "hi")
    world.the_router_answers("dispatch")
    world.work(world.asked("s")[0], ["share"], "")
    world.now += approvals.LIFETIME_SECONDS
    world.someone_speaks("a", True, "/approve a1")
    assert "a1 has expired." in [m.text for m in world.rows(Message)]
    world.write(approvals.expire)
    world.turns_start_or_go_on()
    assert '"state": "expired"' in world.turns[world.asked("s")[0]].events
    assert (world.rows(Approval)[0].state, world.rows(Message, Message.space == "team")) == ("expired", [])
    world.teardown()
