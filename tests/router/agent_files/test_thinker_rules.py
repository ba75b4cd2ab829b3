"""When thinkers are woken and what their commands may do, on real transactions. The test plays the machine."""

import asyncio
import json
import re
import secrets
from functools import partial

import pytest

from nightdesk.daemon.protocol.frames import REFUSED, Call, Result
from nightdesk.router.agent_files.thinkers import acts, calls, llm, state, traj, words
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.machines import registry
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.schema import Job, Message, Session, StreamStep, Thinker, ThinkerLog, Trigger
from nightdesk.shared.domain.history import stream
from nightdesk.shared.domain.team import agent_files, memories
from nightdesk.shared.domain.work import halt, messages, sessions
from nightdesk.shared.model.models import CostEstimator
from nightdesk.shared.settings.main import Budget, Thinkers
from tests.promises.test_state_machine import SETTINGS, VAULT
from tests.support.in_process import PricedModels, WorldStore


class Desk:
    def __init__(self, world, **subscriptions):
        self.world, files = world, {}
        for name, subscription in subscriptions.items():
            files[f"thinkers/{name}/step"] = b"#!/bin/sh\n", True
            files[f"thinkers/{name}/subscriptions.jsonl"] = json.dumps(subscription).encode(), False
        world.write(agent_files.replace, files)
        self.settle()

    def settle(self):
        """Ends every job but a step's, until nothing more is due."""
        while True:
            for job in self.world.rows(Job, Job.state == "open"):
                if not self.step_of(job):
                    self.end(job)
            if self.world.write(state.seconds_left, Thinkers()) > 0:
                return
            self.world.write(state.advance, Thinkers())

    def end(self, job, exit_code=0):
        self.world.write(registry.record, "local", Result(job.wire_id, "exited", exit_code), VAULT)

    def step_of(self, job):
        found = re.search(r"'({.*})' \|", getattr(job.operation, "command", ""))
        return found and json.loads(found[1])

    def job(self, name):
        return self.world.write(lambda tx: tx.get(Thinker, name).job)

    def takes(self, name, then=lambda: None):
        """The steps that it gets, until it has no more."""
        steps = []
        while (self.settle(), job := self.job(name))[1]:
            steps.append(self.step_of(job))
            then()
            self.end(job)
        return steps

    def hear(self, text, space="team", role="member", **more):
        incoming = Incoming("api", space, "main", "member-1", role, text, False, **more)
        self.world.write(pipeline.accept, incoming, SETTINGS)

    def run(self, name, command, *arguments, call=None, machine="local"):
        parsed = words.parse("\0".join([str(len(arguments)), *arguments, "<"]).encode())
        session = self.world.write(lambda tx: tx.get(Thinker, name).session.wire_id)

        def as_the_team(tx):
            tx.audience = Audience.of_prompts("team")
            return calls._once(tx, machine, Call(session, call or secrets.token_hex(16), ""), command, parsed)

        return self.world.write(as_the_team)

    def append(self, name, *fields, **more):
        return self.run(name, traj.append, "traj", "append", *(f"--field={field}" for field in fields), **more)


def contents(steps):
    return [step["content"] for step in steps]


def test_with_no_thinker_nothing_is_copied(world):
    world.someone_speaks("a", False, "hi", "team")
    assert world.write(state.seconds_left, Thinkers()) is None
    assert world.rows(StreamStep) == []


def test_a_thinker_sees_only_the_teams_words_from_its_start_on(world):
    world.someone_speaks("a", False, "before", "team")
    desk = Desk(world, one={})
    desk.hear("private", "private:member-1")
    desk.hear("public", "public:forum")
    desk.hear("outsider", role="outsider")
    desk.hear("disk full", role="bot", kind="alert", status="firing")
    desk.hear("hello")
    world.write(lambda tx: setattr(messages.say(tx, messages.home(tx), "quoted"), "quotes_outsider", True))
    world.write(lambda tx: messages.say(tx, messages.home(tx), "news"))
    assert [(step["type"], step["from"], step["content"]) for step in desk.takes("one")] == [
        ("observation", "member-1", "disk full"),
        ("message", "member-1", "hello"),
        ("message", "nightdesk", "news"),
    ]


def test_while_busy_messages_and_actions_queue_and_of_other_types_the_newest_is_kept(world):
    desk = Desk(world, one={})
    for number, kind in enumerate(["thought", "thought", "action", "merge", "message", "thought", "action", "thought"]):
        world.write(stream.append, kind, "other", str(number))
    assert contents(desk.takes("one")) == ["0", "2", "3", "4", "6", "7"]


def test_its_own_steps_wake_it_only_if_it_asks_whatever_source_they_claim(world):
    desk = Desk(world, one={"types": ["thought"]}, two={"types": ["merge"], "trigger_self": True})
    desk.append("one", "type=thought", "source=someone")
    desk.append("two", "type=merge", "content=again")
    assert desk.takes("one") == desk.takes("two") == []
    world.now += state.OWN_STEP_SECONDS
    assert desk.takes("one") == []
    assert contents(desk.takes("two")) == ["again"]


def test_a_quiet_thinker_gets_an_idle_step(world):
    desk = Desk(world, never={}, soon={"watchdog_secs": 20}, late={"trigger_self": True})
    woken = []
    for seconds in (19, 1, 280):
        world.now += seconds
        woken.append([name for name in ("never", "soon", "late") for s in desk.takes(name) if s["type"] == "idle"])
    assert woken == [[], ["soon"], ["soon", "late"]]


def test_two_thinkers_stop_waking_each_other_and_go_on_for_a_person(world):
    desk = Desk(world, ping={"types": ["message", "merge"]}, pong={"types": ["action"]})
    for _ in range(2):
        desk.hear("go")
        runs = 0
        while runs < 50 and (
            steps := desk.takes("ping", lambda: desk.append("ping", "type=action"))
            + desk.takes("pong", lambda: desk.append("pong", "type=merge"))
        ):
            runs += len(steps)
        assert runs == 1 + Thinkers().max_hops
    assert len(world.rows(ThinkerLog, ThinkerLog.text.contains("thinkers.max_hops"))) == 2


def test_one_thinker_may_follow_anothers_long_monologue(world):
    desk = Desk(world, talker={"trigger_self": True}, listener={})
    desk.append("talker", "type=thought")
    for _ in range(20):
        assert len(desk.takes("listener")) == 1
        world.now += state.OWN_STEP_SECONDS
        assert len(desk.takes("talker", lambda: desk.append("talker", "type=thought"))) == 1


def test_a_side_trajectory_wakes_only_its_subscribers(world):
    desk = Desk(world, one={}, two={"traj_id": "notes"}, three={})
    desk.run("one", traj.append, "traj", "append", "notes", "--field", "type=thought", "content=aside")
    assert (contents(desk.takes("two")), desk.takes("three"), world.write(stream.recent, 5)) == (["aside"], [], [])


def test_a_step_that_its_sandbox_never_began_is_given_again(world):
    desk = Desk(world, one={})
    desk.hear("hello")
    desk.settle()
    desk.end(desk.job("one"), REFUSED)
    assert desk.takes("one") == []
    world.now += state.RETRY_SECONDS
    assert contents(desk.takes("one")) == ["hello"]


def test_a_repeated_command_changes_nothing_and_only_a_thinker_that_is_on_may_give_one(world):
    desk = Desk(world, one={})
    assert desk.append("one", "type=thought", call="same") == desk.append("one", "type=thought", call="same")
    with pytest.raises(UserError, match="no thinker's sandbox"):
        desk.append("one", "type=thought", machine="another")
    world.write(halt.halt, "member-1")
    with pytest.raises(UserError, match="is off"):
        desk.append("one", "type=thought")
    assert len(world.rows(StreamStep)) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one JSON object"),
        (["--field", "content=x"], "needs a `type`"),
        (["--field", "type"], "NAME=VALUE"),
        (["--field", "type=thought", "content=" + "x" * 100_001], "at most 100,000"),
        (["s7"], "not open to thinkers"),
        (["--force"], "unrecognized arguments: --force"),
    ],
)
def test_a_bad_step_is_refused_with_its_cause(world, arguments, cause):
    with pytest.raises(UserError, match=cause):
        Desk(world, one={}).run("one", traj.append, "traj", "append", *arguments)


def test_replies_and_model_calls_stop_at_the_caps_on_unasked_work(world):
    desk, caps = Desk(world, one={}), Budget(unasked_messages=1, daily_tokens=1000)
    desk.hear("hello")
    reply = "one", lambda *given: acts.reply(caps, *given), "chat", "reply", "member-1", "hi"
    desk.run(*reply)
    with pytest.raises(UserError, match="limit on unasked messages"):
        desk.run(*reply)
    assert [(message.thread.name, message.text) for message in world.rows(Message)] == [("main", "hi")]
    models, said = PricedModels(world, CostEstimator(1000), 800), [{"role": "user", "content": "Well?"}]
    ask = partial(llm.ask, WorldStore(world), models, caps, "one", None, said)
    assert asyncio.run(ask()) == "Well."
    with pytest.raises(UserError, match="budget for unasked work"):
        asyncio.run(ask())


def test_a_private_memory_is_out_of_reach(world):
    desk = Desk(world, one={})
    ref = world.write(lambda tx: memories.add(tx, "private:member-1", "fact", "x", source="t1", person="member-1")).ref
    for command, verb in ((acts.show, "show"), (acts.forget, "forget")):
        with pytest.raises(UserError, match="no memory"):
            desk.run("one", command, "mem", verb, ref)


def test_a_thinkers_workers_report_to_nobody_and_end_with_it(world):
    desk = Desk(world, one={})
    first, second = (desk.run("one", acts.start_worker, "shellm", "look") for _ in range(2))
    world.write(lambda tx: sessions.finish(tx, tx.find(Session, first), "done", "found"))
    world.write(agent_files.replace, {"thinkers/one/disabled": (b"", False)})
    desk.settle()
    assert world.write(lambda tx: tx.find(Session, second)).state == "stopped"
    assert world.rows(Trigger) == world.rows(Message) == []
