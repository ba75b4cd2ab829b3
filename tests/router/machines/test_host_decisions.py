"""The service's rulings on hosts, with a clock that the test moves."""

import random

import pytest

from nightdesk.daemon.protocol.frames import Connections, HostQuestion
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.machines import connections, host_decisions
from nightdesk.shared.db import operations
from nightdesk.shared.db.schema import Approval, Host, InboxItem, Machine, Session
from nightdesk.shared.domain.work import approvals, jobs
from nightdesk.shared.settings.main import Sandbox
from tests.promises.test_bad_days import SPACE, hear, start_session, worker_calls
from tests.promises.test_state_machine import SETTINGS, VAULT
from tests.support.service import eventually

HOSTS = ["a.example.com", "b.example.com", "c.example.com"]


def rule(world, session, host, ground=None, machine="local", **sandbox):
    """Asks a person where it has to, as the machine's socket does."""
    host_question, given = HostQuestion(session.wire_id, host, ground), (Sandbox(**sandbox), VAULT)
    world.write(host_decisions.ask_person, machine, [host_question], *given)
    return world.write(lambda tx: host_decisions.decide_connection(tx, machine, host_question, *given))


def decide(world, number, state, always=False):
    world.write(lambda tx: approvals.decide(tx, tx.get_one(Approval, number), state, by="member-1", always=always))


def sessions(world, *threads):
    for thread in threads:
        worker_calls(world, start_session(world, thread), ("start", {"command": "curl"}))
    return world.rows(Session)


@pytest.mark.parametrize("seed", range(8))
def test_only_a_persons_word_opens_a_host_and_no_task_asks_twice(world, seed):
    chance, tasks = random.Random(seed), sessions(world, "a", "b", "c")
    granted, may_ask = set(), {task.id for task in tasks}
    for _ in range(40):
        world.now += 1
        task, pending = chance.choice(tasks), world.rows(Approval, Approval.state == "pending")
        if pending and chance.random() < 0.3:
            asked, state = chance.choice(pending), chance.choice(["approved", "denied", "expired"])
            decide(world, asked.id, state, always := state == "approved" and chance.random() < 0.3)
            covered = [each.id for each in tasks if state == "approved" and (always or each.id == asked.session_id)]
            granted |= {(number, host) for number in covered for host in asked.proposal["hosts"]}
        elif chance.random() < 0.15:
            hear(world, "go on", thread="abc"[tasks.index(task)])
            may_ask.add(task.id)
        else:
            before, host = len(world.rows(Approval)), chance.choice(HOSTS)
            assert (rule(world, task, host).access == "open") == ((task.id, host) in granted)
            if len(world.rows(Approval)) > before:
                may_ask.remove(task.id)
    assert world.rows(Approval)


def test_a_question_that_nobody_answers_fails_the_connection_and_wakes_the_session(world):
    [task] = sessions(world, "a")
    assert rule(world, task, HOSTS[0]).wait_seconds == host_decisions.WAIT_SECONDS
    world.now += host_decisions.WAIT_SECONDS + 1
    late = rule(world, task, HOSTS[0])
    assert (late.access, late.wait_seconds) == ("pending", 0)
    world.now += approvals.LIFETIME_SECONDS
    world.write(approvals.expire)
    assert "was not answered" in rule(world, task, HOSTS[0]).reason
    assert '"state": "expired"' in world.rows(InboxItem)[-1].line
    assert world.rows(Session)[0].live


@pytest.mark.parametrize(
    ("ground", "sandbox", "access"),
    [
        (None, {"network": "internet"}, "open"),
        (None, {"network": "none"}, "refused"),
        ("setup", {"network": "none"}, "refused"),
        ("setup", {}, "open"),
        ("machine", {}, "open"),
        ("index", {}, "downloads"),
        ("index", {"network": "internet"}, "open"),
        ("mirror", {"network": "internet"}, "downloads"),
        (None, {"allow_hosts": ["*.example.com"]}, "open"),
        (None, {"allow_hosts": ["example.org"]}, "refused"),
        ("setup", {"allow_hosts": ["example.org"]}, "refused"),
        ("index", {"allow_hosts": ["example.org"]}, "refused"),
    ],
)
def test_settings_and_the_machines_grounds_decide_with_no_question(world, ground, sandbox, access):
    [task] = sessions(world, "a")
    assert rule(world, task, HOSTS[0], ground, **sandbox).access == access
    assert not world.rows(Approval)


def test_a_refusal_tells_no_part_of_a_hosted_secret_and_takes_no_ordinary_name_for_one(world):
    world.write(VAULT.put, "HOSTED", "sk-live-Zq81LmXw0TrVb5Yc", [SPACE], ["api.example.org"])
    world.write(VAULT.put, "PLAIN", "hunter2-for-prod", [SPACE])
    guesses = ["x.sk-live-z", "sk-live-zq81lm.example.com", "prod.example.com"]
    for task, host in zip(tasks := sessions(world, "a", "b", "c"), guesses, strict=True):
        assert rule(world, task, host).access == "pending"
    for host in ("sk-live-zq81lmxw0trvb5yc.example.com", "hunter2-for-p.example.com"):
        assert "holds a secret" in rule(world, tasks[0], host).reason


def test_a_question_shows_an_mcp_servers_own_command(world):
    [task] = sessions(world, "a")
    serving = {"type": "command", "command": "mkfifo in; npx docs", "serves": "docs", "as": ["npx docs", False]}
    world.write(lambda tx: jobs.create(tx, tx.get_one(Session, task.id), operations.load(serving)))
    rule(world, task, HOSTS[0])
    assert world.rows(Approval)[0].text == "$ curl\n$ npx docs  # the MCP server docs"


def test_a_reminder_which_a_worker_can_set_earns_no_second_question(world):
    [task] = sessions(world, "a")
    rule(world, task, HOSTS[0])
    decide(world, 1, "denied")
    world.now += 60
    world.write(
        pipeline.accept, Incoming("api", SPACE, "a", "member-1", "member", "hi", True, kind="reminder"), SETTINGS
    )
    assert [rule(world, task, host).access for host in HOSTS[:2]] == ["refused", "refused"]


def test_a_machine_speaks_only_for_its_own_sessions(world):
    [task] = sessions(world, "a")
    assert rule(world, task, HOSTS[0], "machine", machine="laptop").access == "refused"
    world.write(connections.record, "laptop", Connections(task.wire_id, HOSTS[0], "allowed", 1, ""), VAULT)
    assert rule(world, task, HOSTS[0]).access == "pending"


def test_what_a_setup_used_is_for_downloads_on_that_project_alone(world):
    def work_on(project):
        world.write(lambda tx: setattr(tx.get_one(Machine, "local"), "workspace", project))

    work_on("/srv/shop")
    first, second = sessions(world, "a", "b")
    for host, project in zip(HOSTS, ("", "acme/never-checked-out", None), strict=True):
        world.write(connections.record, "local", Connections(first.wire_id, host, "allowed", 1, project), VAULT)
    assert [rule(world, second, host).access for host in HOSTS] == ["downloads", "pending", "refused"]
    work_on("/srv/payroll")
    assert rule(world, first, HOSTS[0]).access == "pending"


@pytest.mark.both_ways
def test_a_denial_reaches_the_waiting_connection_through_any_process(desk, sandbox_kind):
    if sandbox_kind == "host":
        pytest.skip("needs bubblewrap")
    desk.say("curl -sS http://unheard-of.invalid/")
    [asked] = eventually(lambda: desk.items("/v1/approvals", state="pending"))
    desk.say(f"/deny {asked['id']}")
    assert eventually(lambda: [text for text in desk.texts() if f"about it, {asked['id']}, was denied" in text])
    [counted] = desk.items(f"/v1/sessions/{asked['session']}/connections")
    assert (counted["host"], counted["refused"], counted["approval"]) == ("unheard-of.invalid", 1, asked["id"])


def test_a_public_session_on_a_repository_that_the_world_may_not_read_asks_at_home(world):
    for space in ("public:forum", "public:gitlab/acme/internal"):
        world.write(pipeline.accept, Incoming("api", space, "a", "member-1", "member", "hi", True), SETTINGS)
        world.turns_start_or_go_on()
        world.the_router_answers("dispatch")
    assert [rule(world, each, HOSTS[0]).access for each in world.rows(Session)] == ["open", "pending"]
    [asked] = world.rows(Approval)
    assert (asked.space, asked.approver) == ("team", approvals.ANY_MEMBER)
    decide(world, asked.id, "approved", always=True)
    assert rule(world, world.rows(Session)[1], HOSTS[0]).access == "open"
    assert [row.space for row in world.rows(Host)] == ["public:gitlab/acme/internal"]
