"""Proposals and replays, through one real service whose models are scripted."""

import json
import secrets
import shlex
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from nightdesk.bench.exchange import pass_over
from nightdesk.bench.model import Failure, ScriptedModel, call, pass_nothing
from tests.support.scripts import acts, done, requests_of, route, team
from tests.support.service import Service, eventually, on_model

pytestmark = pytest.mark.xdist_group("improving")


def router(request):
    """Answers questions, unless it is the cheap model or is told to be silent, and dispatches the rest."""
    questions = [trigger for trigger in request.triggers if trigger["text"].endswith("?")]
    if not questions:
        return route(request)
    if request.model == "down":
        return Failure(500)
    if request.model == "cheap" or "Never answer." in request.messages[0]["content"]:
        return call("ignore", triggers=[trigger["trigger"] for trigger in questions])
    return [call("reply", thread=trigger["thread"], text="Yes.") for trigger in questions]


@pytest.fixture(scope="module")
def running(tmp_path_factory, sandbox_kind):
    with ScriptedModel(team(None, router)) as model:
        own = on_model(model) | {"sandbox__kind": sandbox_kind, "worker__propose": True, "name": "Owl"}
        with Service(tmp_path_factory.mktemp("improving") / "data", **own) as service:
            yield service, model
        assert not model.rejected


@pytest.fixture
def desk(running):
    running[0].space = "team"
    running[1].requests.clear()
    running[1].sift = pass_nothing
    return running[0]


@pytest.fixture
def model(running, desk):
    return running[1]


def ask(desk, text, **fields):
    return desk.settled(desk.say(text, thread=secrets.token_hex(3), **fields))


def propose(desk, model, *commands):
    """Has a Worker run each command in its copy and propose the result. Returns the thread, and what it was told."""
    told, thread = [], secrets.token_hex(3)

    def story(request):
        told.append((yield call("propose"))[0])
        for command in commands:
            yield call("bash", command=f"cd ~/mind && {command}")
            told.append((yield call("propose", title="Less noise"))[0])
        yield done("Proposed.")

    model.script = team(acts(story), router)
    session = desk.session_of(desk.say("Improve yourself", thread=thread))
    eventually(lambda: desk.get(f"/v1/sessions/{session}")["state"] == "done", 120)
    desk.quiet()
    return thread, told


def write(path, text):
    return f"printf %s {shlex.quote(text)} > {path}"


def rule(pattern):
    return f"[[rules]]\nname = 'noise'\ntext = '{pattern}'\n"


def pending(desk, thread):
    (approval,) = [each for each in desk.items("/v1/approvals", state="pending") if each["thread"] == thread]
    return approval


def git(desk, *arguments):
    return subprocess.check_output(["git", "--git-dir", desk.data / "mind.git", *arguments], text=True)


def replay(desk, **trial):
    response = desk.http.post("/v1/replay", json=trial)
    assert response.status_code == 200, response.text
    last = json.loads(response.text.splitlines()[-1])
    return last.get("report") or last


def changed(report):
    return {each["trigger"]: (each["before"], each["after"]) for each in report["differences"]}


def stored(desk):
    """All but the cost, and what ticks by itself."""
    tables = ("triggers", "threads", "messages", "sessions", "steps", "jobs", "approvals", "mind_files", "changes")
    with closing(sqlite3.connect(desk.data / "nightdesk.db")) as database:
        return {table: database.execute(f"SELECT * FROM {table}").fetchall() for table in tables}


def test_a_rule_that_would_drop_requests_shows_up_and_changes_nothing_until_approved(desk, model):
    request = ask(desk, "Is the deploy done?")
    chatter = ask(desk, "deploy went fine", addressed=False)
    ask(desk, "Is my secret deploy done?", space="private:member-2")
    thread, _ = propose(desk, model, write("rules/noise.toml", rule("deploy")))
    approval = pending(desk, thread)
    text = approval["text"]
    assert text.startswith("1 request would be dropped")
    assert text.index(f"! {request['id']},") < text.index(f"- {chatter['id']},") < text.index("+text = 'deploy'")
    assert "secret" not in text
    assert "You are a Worker of Owl," in requests_of(model, "worker")[0].text

    ran = desk.run("replay", approval["id"])
    assert ran.stdout.startswith("2 requests would be dropped"), ran.stderr
    assert "answered -> dropped by noise.toml:noise" in ran.stdout
    for role in ("bot", "outsider"):
        desk.settled(desk.say(f"/approve {approval['id']}", thread=thread, role=role, sender="visitor"))
    assert ask(desk, "Is the next deploy done?")["state"] == "answered"
    assert not (desk.data / "rules").exists()

    (desk.data / "rules").mkdir()
    (desk.data / "rules" / "own.toml").write_text("# the operator's\n")
    desk.say(f"/approve {approval['id']}", thread=thread, sender="member-2")
    eventually(lambda: desk.texts(thread)[-1].startswith(f"Merged {approval['id']}"))
    assert (desk.data / "rules" / "noise.toml").read_text() == rule("deploy")
    assert git(desk, "rev-parse", "main^2").startswith(approval["summary"].split()[-1])
    assert git(desk, "ls-tree", "-r", "--name-only", "main").split() == ["rules/noise.toml", "rules/own.toml"]
    dropped = eventually(lambda: (trigger := ask(desk, "A deploy?"))["state"] == "dropped" and trigger)
    assert changed(replay(desk, files={"rules/noise.toml": None}))[dropped["id"]][1] == "heard"


def test_a_proposed_prompt_is_replayed_and_a_conflict_is_reported(desk, model):
    request = ask(desk, "Are you there?")
    thread, _ = propose(desk, model, write("prompts/router.md", "Never answer."))
    approval = pending(desk, thread)
    assert f"! {request['id']}," in approval["text"]
    assert "reply -> ignore" in approval["text"]
    (desk.data / "prompts").mkdir()
    (desk.data / "prompts" / "router.md").write_text("Be quick.")
    desk.http.post(f"/v1/approvals/{approval['id']}/approve").raise_for_status()
    eventually(lambda: "was not merged. Conflict in prompts/router.md" in desk.texts(thread)[-1])
    assert (desk.data / "prompts" / "router.md").read_text() == "Be quick."


def test_a_worker_is_told_what_is_wrong_and_a_denial_changes_nothing(desk, model):
    thread, told = propose(
        desk,
        model,
        write("nightdesk.toml", "name = 'x'"),
        "rm nightdesk.toml; " + write("rules/bad.toml", "[[rules]"),
        "rm rules/bad.toml; " + write("prompts/worker.md", "One."),
        write("prompts/worker.md", "Two."),
    )
    assert "Settings can't be changed" in told[1]
    assert "rules/bad.toml is not valid" in told[2]
    approval = pending(desk, thread)
    assert approval["text"].startswith("Title: Less noise")
    assert "+Two." in approval["text"]
    desk.http.post(f"/v1/approvals/{approval['id']}/deny").raise_for_status()
    desk.quiet()
    assert not (desk.data / "prompts" / "worker.md").exists()


def test_only_the_teams_space_proposes(desk, model):
    desk.space = "private:member-1"
    assert "only in the team's space" in propose(desk, model)[1][0]


def test_a_cheaper_model_is_tried_with_no_effect_but_its_cost(desk, model):
    desk.space = f"private:{secrets.token_hex(3)}"
    first, second = ask(desk, "One?"), ask(desk, "Two?")
    desk.quiet()
    before, sent = stored(desk), [request.events for request in model.requests]
    model.requests.clear()
    ran = desk.run("replay", "--model", "openai/cheap", "--space", desk.space, "--json")
    report = json.loads(ran.stdout)
    assert changed(report) == dict.fromkeys([first["id"], second["id"]], ("reply", "ignore"))
    assert "2 of 2 model calls" in ran.stderr
    assert [request.events for request in model.requests] == sent
    assert stored(desk) == before
    with closing(sqlite3.connect(desk.data / "nightdesk.db")) as database:
        query = "SELECT sum(tokens) FROM usage WHERE role = 'replay' AND space = ?"
        assert database.execute(query, [desk.space]).fetchone()[0] == report["tokens"] > 0
    assert changed(replay(desk, model="light", space=desk.space)) == {}
    assert list(changed(replay(desk, model="openai/cheap", space=desk.space, calls=1))) == [second["id"]]
    assert replay(desk, model="openai/down", space=desk.space)["stopped"].startswith("the model failed")


def test_a_caller_sees_their_spaces_and_each_trigger_only_its_own(desk, model):
    member = desk.person("member-3")
    own = ask(member, "Apples?")
    ask(desk, "Pears?", space="private:member-4")
    outside = ask(desk, "Plums?", space="public:forum", role="outsider")
    desk.quiet()
    model.requests.clear()
    assert changed(replay(member, files={"rules/x.toml": rule("Apples|Pears|Plums")}, last=2)).keys() == {
        own["id"],
        outside["id"],
    }
    assert not model.requests
    assert member.http.post("/v1/replay", json={"model": "openai/cheap"}).status_code == 403

    assert replay(desk, model="light", files={"prompts/persona.md": "Be dry."}, last=3)["calls"] == 3
    seen = [[word for word in ("Apples", "Pears", "Plums", "Be dry.") if word in r.text] for r in model.requests]
    assert seen == [["Apples", "Be dry."], ["Pears", "Be dry."], ["Plums"]]
    assert model.requests[-1].text.startswith("You are Owl,")


@pytest.mark.long
def test_a_replay_shows_nothing_more_once_its_caller_is_revoked(desk, model):
    def revoking(request):
        desk.http.post("/v1/people/member-5/revoke").raise_for_status()
        time.sleep(5.5)  # a stream's caller is identified again after five seconds
        return router(request)

    member = desk.person("member-5")
    ask(member, "Quinces?")
    desk.quiet()
    model.script = team(None, revoking)
    last = replay(member, files={"prompts/persona.md": "Be dry."}, last=1)
    model.script = team(None, router)
    assert list(last) == ["progress"]


def test_a_halt_or_a_spent_budget_stops_a_replay_before_any_call(desk, model):
    ask(desk, "Awake?")
    desk.quiet()
    model.requests.clear()
    desk.http.post("/v1/halt").raise_for_status()
    assert replay(desk, model="light", last=1)["stopped"] == "all work is halted"
    desk.http.post("/v1/resume").raise_for_status()
    with closing(sqlite3.connect(desk.data / "nightdesk.db", isolation_level=None, timeout=30)) as database:
        database.execute("UPDATE tallies SET usd = usd + 17 WHERE scope = ''")
        assert "budget is spent" in replay(desk, model="light", last=1)["stopped"]
        assert not model.requests
        assert ask(desk, "Still awake?")["state"] == "answered"
        database.execute("UPDATE tallies SET usd = usd - 17 WHERE scope = ''")


def test_bad_input_to_a_replay_is_named(desk):
    ask(desk, "a" * 60 + "?")
    assert "x.toml:noise is too slow" in replay(desk, files={"rules/x.toml": rule("(a|aa)+$")})["error"]
    for trial, cause in [
        ({"files": {"rules/x.toml": "[[rules]"}}, "rules/x.toml is not valid"),
        ({"files": {"prompts/router.md": "x" * 4001}}, "the limit is 4,000"),
        ({"files": {"nightdesk.toml": ""}}, "no bearing on the Router"),
        ({"proposal": "a999"}, "no approval a999"),
    ]:
        assert cause in desk.http.post("/v1/replay", json=trial).json()["detail"]


def test_a_decision_that_follows_a_look_up_is_the_one_that_is_compared(desk, model):
    def looking(request):
        looked = any('for "pears"' in result for result in request.results)
        if request.model == "curious" or (request.triggers[0]["text"] == "Pears?" and not looked):
            return [call("recall", query="pears"), call("reply", thread=request.triggers[0]["thread"], text="Wait.")]
        return router(request)

    desk.space, model.script = f"private:{secrets.token_hex(3)}", team(None, looking)
    looked_up, plain = ask(desk, "Pears?")["id"], ask(desk, "Plums?", addressed=False)["id"]
    desk.quiet()
    cheap = replay(desk, model="openai/cheap", space=desk.space)
    assert (changed(cheap), cheap["calls"]) == (dict.fromkeys([looked_up, plain], ("reply", "ignore")), 3)
    curious = replay(desk, model="openai/curious", space=desk.space)
    assert changed(curious) == dict.fromkeys([looked_up, plain], ("reply", "recall"))
    assert changed(replay(desk, model="light", space=desk.space)) == {}


def test_a_replay_sifts_talk_again(desk, model):
    def sift(request):
        idle = "Figs?" if "Mind the dates." in request.messages[0]["content"] else "Dates?"
        return pass_over(request, idle.__eq__)

    desk.space, model.script, model.sift = f"private:{secrets.token_hex(3)}", team(None, router), sift
    passed, answered = (ask(desk, text, addressed=False) for text in ("Dates?", "Figs?"))
    desk.quiet()
    assert (passed["reason"], answered["state"]) == ("sifted out as small talk", "answered")
    before = stored(desk)
    assert changed(replay(desk, model="light", space=desk.space)) == {}
    report = replay(desk, files={"prompts/router.md": "Mind the dates."}, space=desk.space)
    assert changed(report) == {passed["id"]: ("ignore", "reply"), answered["id"]: ("reply", "ignore")}
    assert (report["asked"], report["calls"], stored(desk)) == (2, 2, before)
