"""One run: start a cluster, play a plan against it, and gather the evidence."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx

from nightdesk.bench.model import ScriptedModel
from nightdesk.daemon.sandboxes import sandbox_kinds
from tests.promises.chaos import plan
from tests.promises.chaos.havoc import Havoc
from tests.promises.chaos.network import PartedCluster
from tests.promises.chaos.outside import Client, Webhook, script
from tests.promises.chaos.tally import Evidence, unanswered
from tests.support.programs import Postgres
from tests.support.service import eventually, on_model

FAULTS_AT_ONCE = 3
ROUNDS_OPEN = 8  # a round waits for the answers to all tasks but those of this many rounds before it
PATIENCE_SECONDS = 400
SETTINGS = {
    "watchdog__lease_seconds": plan.LEASE,
    "watchdog__judge_seconds": 30,
    "router__sender_per_minute": 10**6,
    "budget__daily_tokens": 10**12,
    "budget__person_daily_tokens": 10**12,
}


class Run:
    def __init__(self, folder, rounds, targets):
        self._folder, self._rounds, self._targets = folder, rounds, targets
        self._expected = {}  # the right answer to each task that has been sent
        self._over, self._stack = threading.Event(), ExitStack()
        self.sandbox = "host" if sandbox_kinds.problem("bubblewrap") else "bubblewrap"
        self.inflicted, self.amid_work, self.complete = Counter(), 0, False

    def perform(self, deadline):
        with self._stack:
            self._start()
            self._play(deadline)
            return self._evidence()

    def _start(self):
        stack, postgres = self._stack, Postgres()
        stack.callback(postgres.remove)
        model = stack.enter_context(ScriptedModel(script(task for this in self._rounds for task in this.tasks)))
        self._webhook = stack.enter_context(Webhook())
        counts = {f"{kind}s": self._targets[kind] for kind in ("router", "worker", "watchdog", "daemon")}
        own = {"database_url": postgres.new_database(), "outbox__webhook_url": self._webhook.url}
        own["outbox__webhook_spaces"] = '["team", "private:*", "public:*"]'
        settings = on_model(model) | SETTINGS | own | {"sandbox__kind": self.sandbox}
        self.cluster = PartedCluster(self._folder / "data", **counts, **settings).start()
        stack.callback(self.cluster.close)
        stack.callback(self.cluster.end)
        self._havoc = Havoc(self.cluster, postgres, self._over)
        self.client = Client([part.url for part in self.cluster.parts["router"]], self.cluster.token, self._over)
        stack.enter_context(self.client.http)
        self._threads = stack.enter_context(ThreadPoolExecutor(100))
        stack.callback(self._over.set)

    def _play(self, deadline):
        """The service sets the pace. If it stops answering the play ends early, and the tally names the tasks."""
        sending, under_way = [], {}
        for number, this in enumerate(self._rounds):
            fault, target = this.fault, (this.fault.kind, this.fault.index)
            if not self._until(self._recovered, self._rounds[: max(0, number - ROUNDS_OPEN)], under_way, target):
                print("The service has not recovered, so the rest is not played.", flush=True)
                return
            if number and time.monotonic() > deadline:
                print(f"Cut short after {number} of {len(self._rounds)} rounds.", flush=True)
                break
            self._expected |= {task.name: task.answer for task in this.tasks}
            sending += [self._threads.submit(self.client.send, task) for task in this.tasks]
            time.sleep(this.pause)
            waiting = len(self._open())
            self.inflicted[fault.name] += 1
            self.amid_work += bool(waiting)
            print(
                f"{time.strftime('%T')} fault {number + 1}: {fault.name} (number {fault.index}) for {fault.lasts} s"
                f"{', forgetting' * fault.forgets}, with {waiting} of {len(self._expected)} tasks open",
                flush=True,
            )
            under_way[target] = self._threads.submit(self._havoc.inflict, fault)
        self.complete = self._until(self._settled, sending, under_way)

    def _until(self, check, *arguments):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not check(*arguments):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    def _open(self):
        return unanswered(list(self._webhook.deliveries), self._expected)

    def _tend(self, under_way):
        for target, future in list(under_way.items()):
            if future.done():
                del under_way[target]
                future.result()
        self._havoc.revive(but=under_way)

    def _recovered(self, old_rounds, under_way, target):
        self._tend(under_way)
        overdue = {task.name for old in old_rounds for task in old.tasks}.intersection(self._open())
        return not overdue and target not in under_way and len(under_way) < FAULTS_AT_ONCE

    def _settled(self, sending, under_way):
        """Every task is answered and nothing more is coming, so that a late second answer is counted too."""
        self._tend(under_way)
        if under_way or self._open() or not all(future.done() for future in sending):
            return False
        status = self._get("/v1/status")
        return not any(status[count] for count in ("pending_triggers", "working_sessions", "pending_messages"))

    def _get(self, route, **params):
        """Just after the last fault, a router may still answer 503 once, or have closed the connection."""

        def attempt():
            with suppress(httpx.HTTPError):
                return self.cluster.get(route, **params)

        return eventually(attempt)

    def _evidence(self):
        triggers, page = [], {"more": True}
        while page["more"]:
            page = self._get("/v1/triggers", limit=1000, **({"after": triggers[-1]["id"]} if triggers else {}))
            triggers += page["items"]
        ledgers = self.cluster.data.glob("machine*/sessions/*/*/workspace/ledger")
        return Evidence(
            expected=self._expected,
            acknowledged=self.client.acknowledged,
            stored=[(trigger["thread"], trigger["id"]) for trigger in triggers if trigger["kind"] == "message"],
            ledger=[line for ledger in ledgers for line in ledger.read_text().splitlines()],
            deliveries=list(self._webhook.deliveries),
            daemon_kills=self.inflicted["kill daemon"],
            exits=self._havoc.exits,
            complete=self.complete,
        )
