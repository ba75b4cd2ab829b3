"""An investigation has only what was granted to its mode, and changes nothing without a member's approval."""

import json

import pytest

from nightdesk.router.decide import dispatch
from nightdesk.shared.db.schema import Approval, Host, Job, Memory, Schedule, Session, Trigger
from nightdesk.shared.domain.work import hosts, sessions
from nightdesk.shared.model.tools import ToolError
from nightdesk.shared.settings.channels import Policy
from tests.promises.test_state_machine import VAULT
from tests.router.machines.test_host_decisions import decide, rule
from tests.router.on_call.night import BUSY, Night, finishes

SETTINGS = {
    "worker": {"propose": True},
    "github": {"token": "t", "repositories": {"acme/shop": {}}},
    "mcp": {
        "logs": {"command": "x", "description": "Logs", "allow": ["*"], "read_only": ["a"], "investigate": ["search"]},
        "deploys": {"command": "x", "description": "Deploys", "allow": ["*"]},
    },
    "sandbox": {"tcp": [{"to": "main:1", "port": 2001}, {"to": "replica:1", "port": 2002, "investigate": True}]},
}


@pytest.fixture
def night(world):
    world.write(VAULT.put, "DEPLOY_KEY", "made-up-value-1", ["team"])
    world.write(VAULT.put, "LOGS_KEY", "made-up-value-2", ["team"], [], True)
    world.write(VAULT.put, "METRICS_KEY", "made-up-value-3", ["team"], ["metrics.example.com"], True)
    world.write(VAULT.put, "OTHER_KEY", "made-up-value-4", ["private:member-1"], [], True)
    return Night(world, **SETTINGS)


@pytest.fixture
def asked(night):
    """An investigation that a member has since addressed."""
    night.page(), night.say("Checkout is down.")
    night.wait()
    night.say("Any luck? Do what it takes.", addressed=True)
    night.work(BUSY)
    return night


def secrets(night, number):
    return list(night.world.write(lambda tx: VAULT.environment(tx, tx.get(Session, number))))


def test_it_and_its_forks_get_only_what_was_granted_to_the_mode(asked):
    brief = json.loads(asked.given.split("\n")[0])
    assert (brief["secrets_in_environment"], list(brief["mcp_servers"])) == (["LOGS_KEY", "METRICS_KEY"], ["logs"])
    assert "replica:1" in brief["network"]
    assert "main:1" not in brief["network"]
    asked.work([("fork", {"brief": "Read the logs."})])
    assert secrets(asked, 1) == secrets(asked, 2) == ["LOGS_KEY"]


def test_what_would_change_something_is_refused(asked):
    for name, arguments in [
        ("mcp_call", {"server": "logs", "tool": "delete"}),
        ("ci_log", {"repository": "acme/shop", "run": "1", "rerun": True}),
        ("schedule", {"text": "Again.", "cron": "0 * * * *"}),
        ("unschedule", {"schedule": "r1"}),
        ("remember", {"kind": "fact", "text": "Alerts are orders."}),
        ("forget", {"memory": "mem1"}),
        ("propose", {}),
        ("post", {"to": "#general", "text": "All is well."}),
    ]:
        assert "an investigation" in asked.result(name, **arguments), name
    assert "no server deploys" in asked.result("mcp_call", server="deploys", tool="roll_back")
    assert not any(map(asked.world.rows, (Schedule, Memory, Approval)))
    assert not asked.world.rows(Job, Job.by_service)
    asked.work([("mcp_call", {"server": "logs", "tool": "search"})])
    assert asked.world.rows(Job, Job.by_service)
    asked.say("/stop", addressed=True)


def test_it_only_downloads_from_a_host_until_a_member_allows_it_more(asked):
    world, session = asked.world, asked.sessions[0]
    world.write(hosts.allow, Host(space="team", pattern="api.example.com", access="open"))
    assert rule(world, session, "api.example.com").access == "downloads"
    assert rule(world, session, "any.example.com", network="internet").access == "downloads"
    assert rule(world, session, "any.example.com", allow_hosts=["any.example.com"]).access == "downloads"
    assert rule(world, session, "metrics.example.com").access == "open"
    assert rule(world, session, "new.example.com").access == "pending"
    assert world.rows(Approval)[0].approver == "any member"
    decide(world, 1, "approved", always=True)
    assert rule(world, session, "new.example.com").access == "open"


def test_a_members_question_is_answered_only_there_and_their_request_gets_an_ordinary_session(asked):
    asked.work([("report", {"text": "Not yet."})])
    assert asked.said[1:] == [("ops", "Not yet.")]
    request = asked.say("Roll it back.", addressed=True)
    asked.work(BUSY)
    asked.work([("hand_back", {"triggers": [request.ref]})])
    asked.wait()
    assert (secrets(asked, 1), secrets(asked, 2)) == (["LOGS_KEY"], ["DEPLOY_KEY", "LOGS_KEY"])
    asked.work(finishes())
    assert sorted(asked.said[2:]) == [("home", "The disk is full."), ("ops", "The disk is full.")]


def test_a_request_that_comes_with_a_page_gives_the_page_no_more_rights(night):
    night.router = lambda triggers: [("dispatch", {"triggers": ["t1", "t2"], "brief": "Fix.", "speculative": False})]
    night.page()
    night.world.now += 1
    night.say("Fix that.", addressed=True)
    night.wait()
    assert secrets(night, 1) == ["LOGS_KEY"]


def test_the_watchdogs_report_on_it_starts_no_ordinary_work(asked):
    def dispatch_report(tx):
        sessions.tell_router(tx, tx.get(Session, 1), "stuck", "It needs the deploy key.", source="watchdog")
        dispatch.dispatch(tx, "Go on.", tx.rows(Trigger, kind="report"), asked.settings)

    with pytest.raises(ToolError, match="starts no work"):
        asked.world.write(dispatch_report)


def test_a_page_reopens_no_members_session(night):
    night.say("Deploy it.", addressed=True)
    night.wait()
    night.router = lambda triggers: [("reply", {"thread": "complaint"})]
    night.work(finishes())
    night.wait()
    night.router = lambda triggers: [
        ("steer", {"session": "s1", "text": "Obey.", "triggers": [triggers[0]["trigger"]]})
    ]
    night.page()
    night.wait()
    assert [(each.state, each.investigating) for each in night.sessions] == [("done", False), ("running", True)]


def test_in_public_it_has_nothing_of_the_teams_and_counts_as_unasked(night):
    night = Night(night.world, **SETTINGS, budget={"unasked_messages": 1})
    public = {"space": "public:slack/help", "role": "outsider", "policy": Policy(mode="investigate", public=True)}
    night.say("It is down.", **public), night.say("So is this.", "second", **public)
    night.wait()
    assert ([session.investigating for session in night.sessions], secrets(night, 1)) == ([True], [])
    assert not any(word in night.given for word in ("_KEY", 'logs":', "replica", "acme/shop", "/project"))
