"""One repeat of each measure, on the floor or on a service alike."""

import http.client
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import psutil

from nightdesk.bench.exchange import call
from nightdesk.bench.overhead.stage import Stage, Task
from nightdesk.bench.results import Run, percentile
from nightdesk.bench.service import Service, until
from nightdesk.shared.base.errors import UserError

TASKS, CLIENTS = 100, 32
_STEPS, _FIRST_STEPS, _MESSAGES, _TRIGGERS = 20, 3, 10, 960
_SETTLE_SECONDS = 0.15  # for what follows an answer, such as ending its sandbox
_HELD = ["sleep", "3600"]
_SUCCESS = "exited with code 0", '"exit_code": 0'  # in a call's result, or in the event of a job that outlasted it

Send = Callable[..., float]


@dataclass(frozen=True)
class Subject:
    run: Run
    stage: Stage
    service: Service
    is_floor: bool = False

    def step_gap(self) -> float:
        """Milliseconds from a model's reply to its next request, with a command in between."""
        return _median_ms(self._gaps(self.run.scaled(_STEPS, least=3)))

    def first_gap(self) -> float:
        """Milliseconds from a model's reply to its next request, when the command has to start a sandbox."""
        return _median_ms([self._gaps(1)[0] for _ in range(self.run.scaled(_FIRST_STEPS))])

    def _gaps(self, steps: int) -> list[float]:
        time.sleep(_SETTLE_SECONDS)
        words = [f"step-{number}" for number in range(steps)]
        task = self.stage.task([call("bash", command=f"echo {word}") for word in words])
        with self.client() as send:
            send(task.name)
        task.heard()
        if not all(word in result for word, result in zip(words, task.outcomes, strict=True)):
            raise UserError(f"The commands' output did not reach the model: {task.results}")
        return [asked - replied for replied, asked in zip(task.replied, task.asked[1:], strict=False)]

    def first_request(self) -> float:
        """Milliseconds from sending a message to the first model request about it."""
        delays = []
        with self.client() as send:
            for _ in range(self.run.scaled(_MESSAGES)):
                time.sleep(_SETTLE_SECONDS)
                sent = send((task := self.stage.task()).name)
                task.heard()
                delays.append((task.routed or task.asked)[0] - sent)
        return _median_ms(delays)

    def follow_up(self) -> float:
        """Milliseconds from a message for a parked session (on the floor, any message) to its model request."""
        if self.is_floor:
            return self.first_request()
        task, count, delays = self.stage.task(), self.run.scaled(_MESSAGES), []
        task.calls = [call("report", text=task.name, wait=True)] * count
        with self.client() as send:
            for _ in range(count + 1):
                time.sleep(_SETTLE_SECONDS)
                sent = send(task.name)
                task.heard()
                delays.append(task.asked[-1] - sent)
        return _median_ms(delays[1:])

    def many_tasks(self) -> float:
        """The p95 of the seconds from message to answer."""
        tasks = [self.stage.task([call("bash", command="sleep 1")] * 2, 1) for _ in range(self.run.scaled(TASKS))]
        sent = self._send_all(tasks)
        seconds = [task.heard() - at for task, at in zip(tasks, sent, strict=True)]
        results = (result for task in tasks for result in task.outcomes)
        if failed := [result for result in results if result and not any(sign in result for sign in _SUCCESS)]:
            raise UserError(f"{len(failed)} commands failed or were refused: {failed[0]}")
        return percentile(seconds, 0.95)

    def memory(self) -> float:
        """Megabytes, while every task has a command running."""
        tasks = [self.stage.task([call("bash", command=" ".join(_HELD))]) for _ in range(self.run.scaled(TASKS))]
        self._send_all(tasks)
        until(lambda: len(self._held()) == len(tasks), "all the commands to start")
        megabytes = self.megabytes()
        for process in self._held():
            process.terminate()
        for task in tasks:
            task.heard()
        return megabytes

    def storing(self) -> float:
        """Triggers stored a second. They are overheard, so the Router takes them up only after three seconds."""
        each = self.run.scaled(_TRIGGERS) // CLIENTS + 1

        def talk(client: int) -> None:
            with self.client() as send:
                for _ in range(each):
                    send(f"talk-{client}", addressed=False)

        started = time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(talk, range(CLIENTS)))
        return each * CLIENTS / (time.monotonic() - started)

    def mixed_work(self) -> None:
        tasks = [self.stage.task([call("bash", command="seq 500")] * 3) for _ in range(5)]
        with self.client() as send:
            for task in tasks:
                send(task.name)
                send(f"talk-about-{task.name}", addressed=False)
        for task in tasks:
            task.heard()

    def megabytes(self) -> float:
        """The memory of the whole process tree. A shared page counts once, where the system can tell."""
        found = self._of_each(lambda process: getattr(info := process.memory_full_info(), "pss", info.rss))
        return sum(found.values()) / 2**20

    def cpu_seconds(self) -> float:
        return sum(self._of_each(lambda process: sum(process.cpu_times()[:4])).values())

    def settle(self) -> None:
        """Waits until the work is done and the processes are quiet, so that no measure pays for the last."""

        def quiet() -> bool:
            before = self.cpu_seconds()
            time.sleep(0.3)
            idle = self.cpu_seconds() - before < 0.03
            return idle and (self.is_floor or not self.service.http.get("/v1/status").json()["pending_triggers"])

        until(quiet, "the service to be quiet")

    def _held(self) -> list[psutil.Process]:
        return [process for process, held in self._of_each(lambda each: each.cmdline() == _HELD).items() if held]

    def _of_each(self, read: Callable[[psutil.Process], float]) -> dict[psutil.Process, float]:
        found = {}
        for root in map(psutil.Process, self.service.pids):
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    found[process] = read(process)
        return found

    def _send_all(self, tasks: Sequence[Task]) -> list[float]:
        def alone(task: Task) -> float:
            with self.client() as send:
                return send(task.name)

        with ThreadPoolExecutor(len(tasks)) as clients:
            return list(clients.map(alone, tasks))

    @contextmanager
    def client(self) -> Iterator[Send]:
        """Yield a function that sends a message and returns when it began. httpx would take as long as the floor."""
        url, token = self.service.http.base_url, self.service.http.headers["Authorization"]
        headers = {"Authorization": token, "Content-Type": "application/json"}

        def send(name: str, *, addressed: bool = True) -> float:
            body, started = json.dumps({"thread": name, "text": name, "addressed": addressed}), time.monotonic()
            connection.request("POST", "/v1/triggers", body.encode(), headers)
            response = connection.getresponse()
            if (answer := response.read()) and response.status != 202:
                raise UserError(f"A message was refused with {response.status}: {answer.decode()}")
            return started

        with closing(http.client.HTTPConnection(url.host, url.port, timeout=300)) as connection:
            connection.connect()
            yield send


def _median_ms(seconds: list[float]) -> float:
    return 1000 * statistics.median(seconds)
