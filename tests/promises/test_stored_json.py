"""The exact JSON of events and operations. Providers cache prompts by their bytes, and old stores must still load."""

import json
from pathlib import Path

import pytest
from sqlalchemy import text

from nightdesk.router.decide import batch, dispatch
from nightdesk.router.decide.idle import loop as idle
from nightdesk.router.intake import briefing, pipeline
from nightdesk.router.intake.incoming import Attachment, Incoming
from nightdesk.shared.base.text import json_lines, steer_event
from nightdesk.shared.db import operations
from nightdesk.shared.db.schema import Approval, Job, Machine, Pull, Session, Thread, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team import lists, memories, schedules
from nightdesk.shared.domain.work import approvals, forks, inbox, jobs, pulls
from nightdesk.shared.model import context, tiers, tools
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners
from nightdesk.watchdog.judge import cases
from nightdesk.worker.tools import fetch, forge, fork, machine, mcp_tools, memory, people, propose
from nightdesk.worker.tools.checkout import Checkout

SETTINGS = Settings.model_validate(
    {
        "worker": {"propose": True},
        "github": {"token": "t", "repositories": {"a/b": {}}},
        "mcp": {"docs": {"command": "docs", "description": "Docs", "spaces": ["team"]}},
    }
)


@pytest.fixture
def run(world):
    """Runs a function on a store with one session, s1, that t2 asked for after some talk."""

    def begin(tx):
        local = tx.get(Machine, "local")
        local.workspace, local.instructions = "/project", "Be brief."
        memories.add(tx, "team", "goal", "Ship it", source="t1", person="ann")
        talk = Incoming("api", "team", "a", "ann", "member", "Look", False, files=[Attachment("a.png", b"")])
        pipeline.accept(tx, talk, SETTINGS)
        request, _ = pipeline.accept(tx, Incoming("api", "team", "a", "ann", "member", "Fix", True, name="A"), SETTINGS)
        dispatch.dispatch(tx, "Fix it", [request], SETTINGS)

    world.settle = world.every_request_ended_visibly = lambda: None  # no Router takes part
    world.write(begin)
    return lambda work: world.write(lambda tx: work(tx, tx.get(Session, 1)))


def unread(tx, session, start=0):
    return "\n".join(item.line for item in inbox.unread(tx, session)[start:] if '"skills"' not in item.line[:20])


def router_batch(tx, session):
    schedules.add(tx, tools.Schedule(text="Ping", cron="0 9 * * *"), tx.get(Thread, 1), "ann", "UTC")
    tx.add(Machine(id="laptop", workspace="/w"))
    session.question, session.speculative, session.following = "Which?", True, True
    request, _ = pipeline.accept(tx, Incoming("api", "team", "b", "bob", "member", "Hi", True), SETTINGS)
    pipeline.accept(tx, Incoming("api", "team", "a", "ci", "bot", "Red", False, "ci", status="failure"), SETTINGS)
    return batch.compose(tx, owners.ROUTER.of(tx, "team"), [request], 10_000, SETTINGS).events


def personal_machine(tx, session):
    session.machine = tx.insert(Machine(id="laptop", owner="ann", journal="j", system="Darwin", folders=["/w"]))
    session.speculative = True
    return json_lines([*briefing.opening_events(tx, session, SETTINGS), *lists.of_machines(tx, "private:ann")])


def forked(tx, session):
    fork.Fork(brief="Half of it").carry_out(tx, session, SETTINGS)
    forks.tell_parent(tx, child := tx.get(Session, 2), "done", "Here", [1])
    forks.tell_parent(tx, child, "failed", "No")
    return "\n".join([unread(tx, child, -1), unread(tx, session, -2)])


def follower(tx, session):
    session = tx.insert(Session(space="team", requester="ann", brief="Follow", state="waiting", **BEGUN))
    inbox.link(session, tx.insert(Thread(space="team", source=pulls.RELAY, name="r")), asked=True)
    pull = Pull(space="team", session=session, source="github", repository="a/b", branch="b", base="main", url="u")
    pull.title, pull.body = "Title", ""
    tx.insert(pull)
    briefing.brief_follower(tx, session, SETTINGS)
    return unread(tx, session)


def decided(tx, session):
    for approval in (Approval(kind="share"), Approval(kind="host", proposal={"hosts": ["example.org"]})):
        approval.summary = approval.text = "x"
        approvals.decide(tx, approvals.ask(tx, approval, tx.get(Thread, 1), "ann", session), "denied")
    return unread(tx, session, -2)


def ended_jobs(tx, session):
    plain = Job(id=1, state="unknown", output="")
    return json_lines(
        map(jobs.event, [plain, Job(id=2, state="exited", exit_code=0, signal=9, truncated=True, output="x")])
    )


def judged(tx, session):
    machine.Start(command="make").carry_out(tx, session, SETTINGS).announce = True
    steps.append(tx, owners.SESSION.of(tx, session), "reply", "worker", "Hm", calls=[CALL])
    return cases.open_case(tx, session, 60, 10_000).events


def small_ones(tx, session):
    memories.forget(tx, forgotten := memories.find(tx, "mem1"))
    report = Trigger(id=9, kind="report", thread=tx.get(Thread, 1), sender="s1", outcome="done", text="Done")
    events = [memories.event(forgotten), steer_event("router", "Go"), inbox.trigger_event(report)]
    summary = tiers.render([tiers.Line("st1", "st10", 10, "Began")], 1000)
    return "\n".join([json_lines([*events, *lists.unlisted("sessions", 2)]), summary, context.unseen("a.png", "no")])


BEGUN = {"speculative": False, "began_speculative": False, "judged_at": 0, "began_at": 0, "created_at": 0, "links": []}
CALL = {"id": "c1", "name": "bash", "arguments": "{}"}
EVENTS = {
    "a new session": unread,
    "the Router's batch": router_batch,
    "a personal machine": personal_machine,
    "a fork": forked,
    "a follower": follower,
    "approvals": decided,
    "jobs": ended_jobs,
    "the judge's case": judged,
    "idle thinking": lambda tx, session: idle._events(tx, SETTINGS, 10_000),
    "the rest": small_ones,
}


@pytest.mark.parametrize("scene", EVENTS)
def test_events_are_spelled_as_they_always_were(run, scene):
    expected = Path(__file__).with_name("stored_events.txt").read_text().split(f"# {scene}\n")[1].split("\n#")[0]
    assert run(EVENTS[scene]) == expected.strip()


OPERATIONS = [
    (machine.Bash(command="ls"), '{"type": "command", "command": "ls", "timeout_seconds": null}'),
    (machine.Read(path="a"), '{"type": "read", "path": "a", "line": 1, "lines": null}'),
    (machine.Write(path="a", content="b"), '{"type": "write", "path": "a", "content": "b", "base64": false}'),
    (machine.Edit(path="a", old="b", new="c"), '{"type": "edit", "path": "a", "old": "b", "new": "c", "all": false}'),
    (people.Report(text="t", files=["a"]), '{"type": "fetch", "paths": ["a"]}'),
    (fetch.Fetch(url="http://a"), '{"type": "page", "url": "http://a", "offset": 0}'),
    (Checkout(repository="A/b"), '{"repository": "a/b", "ref": null, "type": "checkout", "source": "github"}'),
    (
        forge.CiLog(repository="a/b", run="7"),
        '{"repository": "a/b", "run": "7", "job": null, "line": null, "type": "ci_log", "source": "github"}',
    ),
    (mcp_tools.McpTools(server="docs"), '{"type": "mcp", "server": "docs", "call": null, "only": null}'),
    (mcp_tools.McpCall(server="docs", tool="t"), '{"type": "mcp", "server": "docs", "call": "t", "arguments": "{}"}'),
    (
        memory.Recall(query="q"),
        '{"type": "recall", "space": "team", "arguments": {"query": "q", "open": null, "offset": null}}',
    ),
    (propose.Propose(), '{"type": "mind_copy"}'),
    (propose.Propose(title="t"), '{"type": "mind_branch", "title": "t"}'),
    (operations.Put(path="a", file=1, temporary=True), '{"type": "put", "path": "a", "file": 1, "temporary": true}'),
    (operations.Diff(since=None), '{"type": "diff", "since": null}'),
    (operations.Diff(wakes=2), '{"type": "diff", "wakes": 2}'),
    (operations.Restore(file=None), '{"type": "restore", "file": null}'),
    (operations.Publish(report="r", files=[]), '{"type": "publish", "report": "r", "files": []}'),
    (operations.Publish(approved=1).changed(told=True), '{"type": "publish", "approved": 1, "told": true}'),
    (operations.Merge(approval=1), '{"type": "mind_merge", "approval": 1}'),
]


@pytest.mark.parametrize(("made_by", "expected"), OPERATIONS, ids=lambda value: type(value).__name__)
def test_operations_are_stored_as_they_always_were(run, made_by, expected):
    def store(tx, session):
        is_tool = isinstance(made_by, tools.Tool)
        made_by.carry_out(tx, session, SETTINGS) if is_tool else jobs.add(tx, session, made_by)
        return tx.scalar(text("SELECT operation FROM jobs"))

    assert run(store) == expected


@pytest.mark.parametrize(
    ("stored", "kind", "missing"),
    [
        ('{"repository": "a/b", "run": "7", "type": "ci_log", "source": "github"}', operations.CiLog, "job"),
        ('{"type": "publish", "approved": 1}', operations.Publish, "bundle"),
        ('{"type": "command", "command": "", "then": {}, "purged": true}', operations.Command, "serves"),
        ('{"type": "remove", "jobs": [], "purged": true}', operations.Operation, None),
    ],
)
def test_purged_operations_and_those_of_an_earlier_release_load_whole(run, stored, kind, missing):
    run(lambda tx, session: jobs.add(tx, session, operations.Diff()))
    run(lambda tx, _: tx.execute(text("UPDATE jobs SET operation = :stored"), {"stored": stored}))
    operation = run(lambda tx, _: tx.get(Job, 1).operation)
    assert (type(operation), json.dumps(vars(operation))) == (kind, stored)
    assert operation.purged == ("purged" in stored)
    assert missing is None or getattr(operation, missing) is None
