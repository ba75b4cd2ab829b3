"""A night on call, on the `world` fixture's store and clock, with models that the test plays."""

import json

from nightdesk.router.channels.alerts.parsing import read
from nightdesk.router.decide import on_call
from nightdesk.router.decide import state as router
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.db.schema import InboxItem, Message, Owner, Session, Step, Trigger
from nightdesk.shared.settings.channels import Policy
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state, owners
from nightdesk.shared.turns.owners import Lease
from nightdesk.worker import state as worker
from tests.promises.test_state_machine import ESTIMATOR, sift_and_next_batch

ON_CALL = Policy(mode="investigate")
BUSY = [("start", {"command": "sleep 600"})]


def notification(name, hosts=("web-1",), status="firing", since="2030-01-01T00:00:00Z", severity="critical", group=""):
    labels = [{"alertname": name, "host": host, "severity": severity} for host in hosts]
    alerts = [{"status": status, "labels": each, "startsAt": since} for each in labels]
    body = {"status": status, "alerts": alerts, "groupKey": name + group, "groupLabels": {"alertname": name}}
    return json.dumps(body).encode()


def dispatches(triggers):
    return [("dispatch", {"triggers": [each["trigger"]], "brief": "Look.", "speculative": True}) for each in triggers]


def attaches(triggers):
    return [("attach", {"session": "s1", "triggers": [each["trigger"] for each in triggers]})]


def ignores(triggers):
    return [("ignore", {"triggers": [each["trigger"] for each in triggers]})]


def finishes(text="The disk is full.", outcome="done"):
    return [("finish", {"outcome": outcome, "text": text})]


class Night:
    """`router` is given a batch's triggers and returns calls. With None, its model never answers."""

    def __init__(self, world, **settings):
        self.world, self.settings = world, Settings.model_validate(settings)
        self.router, self.batches = dispatches, []

    def hear(self, incoming):
        return self.world.write(pipeline.accept, incoming, self.settings)[0]

    def page(self, name="DiskFull", *arguments, **fields):
        return self.hear(read(notification(name, *arguments, **fields), self.settings.alerts)[0])

    def say(self, text, thread="complaint", room="ops", policy=ON_CALL, space="team", role="member", addressed=False):
        where = {"room": room, "policy": policy, "address": {"channel": room, "thread_ts": thread}}
        return self.hear(Incoming("slack", space, thread, f"{role}-{thread}", role, text, addressed, **where))

    def answer(self, alert, text):
        """A member asks something under what was said at home of an alert."""
        where = {"policy": Policy(), "address": {"channel": "ops", "thread_ts": "1"}}
        return self.hear(Incoming(alert.source, "team", alert.thread.name, "member-1", "member", text, True, **where))

    def build_fails(self, policy=ON_CALL):
        name, fields = "acme/shop@main:build", {"kind": "ci", "status": "failure", "policy": policy}
        return self.hear(Incoming("github", "team", name, "ci", "bot", "CI failed", False, room=name, **fields))

    def wait(self, seconds=5, step=1):
        """Let time pass, in which the Router decides and code keeps its watch. Workers only come to their next call."""
        world = self.world
        for _ in range(seconds // step):
            world.now += step
            for trigger in world.rows(Trigger, Trigger.due_at <= world.now):
                world.write(on_call.act, trigger.id, self.settings)
            self._turns()
            while self.router and (asked := world.asked("router")):
                batch = world.turns[asked[0]]
                lines = [json.loads(line) for line in batch.events.split("\n")]
                self.batches.append(lines)
                calls = self.router([line for line in lines if "trigger" in line])
                world.in_turn(asked[0], router.commit, batch, world.answer(calls), self.settings)
                self._turns()

    def _turns(self):
        world = self.world
        due = world.rows(Owner, Owner.queue.in_(("router", "worker")), Owner.due_at <= world.now)
        for each in [] if world.write(halt_state.current) else due:
            if owner := world.write(owners.claim, each.id, "test", 10**6):
                world.turns[Lease(owner.id, owner.generation)] = None
        for lease in [lease for lease, move in world.turns.items() if move is None]:
            step = sift_and_next_batch if lease.owner.startswith("router") else worker.next_move
            world.in_turn(lease, step, self.settings, ESTIMATOR)

    def work(self, calls=(), text="", session="s1"):
        """Answer the session's model call, and return what it was shown."""
        self._turns()
        lease = self.world.asked(session)[-1]
        ask = self.world.turns[lease]
        self.world.in_turn(lease, worker.commit, ask, self.world.answer(calls, text), self.settings, ESTIMATOR)
        return [json.loads(line) for line in ask.events.split("\n") if line]

    def result(self, name, session="s1", **arguments):
        self.work([(name, arguments)], session=session)
        return self.world.rows(Step, Step.owner_id == session, Step.type == "result")[-1].content

    @property
    def sessions(self):
        return self.world.rows(Session)

    @property
    def said(self):
        """Each message's place and first line."""
        found = self.world.rows(Message)
        return [(each.thread.room if each.thread.via else "home", each.text.split("\n")[0]) for each in found]

    @property
    def given(self):
        """All that Workers were given to read."""
        return "\n".join(item.line for item in self.world.rows(InboxItem))
