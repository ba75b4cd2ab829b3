"""Two Nightdesks on one machine, each with its own name, persona and store, work for each other."""

import json
from contextlib import ExitStack

import pytest

from nightdesk.bench.model import ScriptedModel, call
from tests.router.peers.calling import Peer, hand_on
from tests.support.programs import free_port
from tests.support.scripts import done, play, route, team
from tests.support.service import Service, eventually, on_model

pytestmark = pytest.mark.long


@pytest.fixture
def pair(tmp_path, sandbox_kind):
    """Set up as the manual says: each is started, adds the other as a peer, and is restarted with the other's token."""
    with ExitStack() as stack:
        desks = {}
        for name in ("lead", "reviewer"):
            model = stack.enter_context(ScriptedModel(route))
            desk = Service(tmp_path / name, "--port", str(free_port()), **on_model(model), sandbox__kind=sandbox_kind)
            (desk.data / "nightdesk.toml").write_text(f'name = "{name.title()}"\n')
            (desk.data / "prompts").mkdir()
            (desk.data / "prompts/peers.md").write_text(f"You have the manners of a {name}.")
            desk.model, desks[name] = model, stack.enter_context(desk)
        for own, other in (("lead", "reviewer"), ("reviewer", "lead")):
            with (desks[own].data / "nightdesk.toml").open("a") as file:
                file.write(
                    f'[agents.{other}]\nurl = "{desks[other].url}"\ntoken = "{Peer(desks[other], name=own).token}"\n'
                    f'description = "The {other}."\ntrusted = true\nspaces = ["team", "public:a2a/{other}"]\n'
                )
            desks[own].stop()
            desks[own].start()
        yield desks["lead"], desks["reviewer"]


def restart(desk):
    desk.kill()
    desk.start()


def test_one_writes_and_the_other_reviews_while_both_are_killed(pair):
    lead, reviewer = pair

    def leads(request):
        (trigger,) = request.triggers
        if trigger["text"] == "Drafted.":
            return call("delegate", agent="reviewer", text="Review the draft.", triggers=[trigger["trigger"]])
        return hand_on(request)

    drafts = play(
        call("bash", command="echo hello > draft.txt", wait_seconds=60), done("Drafted.", files=["draft.txt"])
    )
    reviews = play(
        call("report", text="How strict?", wait=True),
        call("bash", command="tr a-z A-Z < ~/attachments/*/draft.txt > fixed.txt", wait_seconds=100),
        done("It needed capitals.", files=["fixed.txt"]),
    )
    lead.model.script, reviewer.model.script = team(drafts, leads), team(reviews)
    lead.say("Write a draft and have it reviewed.")
    assert lead.hears() == ["reviewer asks:\n\nHow strict?"]
    restart(lead)
    reviewer.kill()
    session = lead.messages()[0]["session"]
    lead.say(f"{session}: Very.")
    eventually(lambda: lead.get(f"/v1/sessions/{session}")["standing"]["code"] == "agent_offline")
    reviewer.start()
    eventually(lambda: "Sent to reviewer: Very." in json.dumps(lead.steps(session)))
    restart(reviewer)
    restart(lead)
    assert lead.hears(count=2)[1:] == ["reviewer answers:\n\nIt needed capitals."]
    assert lead.http.get(lead.messages()[1]["files"][0]["url"]).content == b"HELLO\n"
    reviewer.space = "public:a2a/lead"
    asked = [each["text"] for each in reviewer.items("/v1/triggers") if each["kind"] == "message"]
    assert asked == ["Review the draft.", "Very."]
    system = json.dumps(reviewer.model.requests[-1].messages[0])
    assert "You are Reviewer" in system
    assert "manners of a reviewer" in system


def test_two_that_pass_a_task_back_and_forth_come_to_an_end(pair):
    def passes_to(other):
        def router(request):
            (trigger,) = request.triggers
            if trigger["kind"] == "report":
                return route(request)
            if "too many agents" in "".join(request.results):
                return call("reply", thread=trigger["thread"], text="I did it myself.")
            return call("delegate", agent=other, text="You do it.", triggers=[trigger["trigger"]])

        return router

    lead, reviewer = pair
    lead.model.script, reviewer.model.script = passes_to("reviewer"), passes_to("lead")
    lead.say("Do it.")
    assert lead.hears() == ["reviewer answers:\n\nlead answers:\n\nreviewer answers:\n\nI did it myself."]
