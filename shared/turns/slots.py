"""RQ workers as threads. A slot only holds a place: it hands its turn to the process's event loop, and waits."""

import logging
import threading
import time
from collections.abc import Callable

import rq
from redis import Redis, RedisError
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.timeouts import TimerDeathPenalty

_RESTART_SECONDS = 0.5


def connect(url: str) -> Redis:
    return Redis.from_url(url, socket_connect_timeout=2, socket_timeout=5, socket_keepalive=True)


def take_turn(owner: str) -> None:
    """The function that every RQ job names."""
    slot = threading.current_thread()
    assert isinstance(slot, Slot)
    slot.run_turn(owner)


class Slot(threading.Thread):
    """A thread that runs one RQ worker. Slots that share `listening` wait on Redis one at a time.

    Redis hands a job to the client that has waited longest. If every idle slot waited, a frozen process would swallow a
    hundred turns before a live one got any; this way it swallows one, and processes share the load.
    """

    def __init__(
        self,
        url: str,
        queues: list[str],
        listening: threading.Lock,
        run_turn: Callable[[str], None],
        closed: Callable[[], bool],
    ) -> None:
        super().__init__(name="slot", daemon=True)
        self.listening, self.run_turn, self.closed = listening, run_turn, closed
        self._url, self._queues = url, queues

    def run(self) -> None:
        """Run the worker until closed, starting it again when it gives up on a Redis error."""
        while not self.closed():
            try:
                with connect(self._url) as redis:
                    with self.listening:  # so that slots join, and rejoin after an outage, only as they are needed
                        worker = _Worker(self._queues, connection=redis, serializer=JSONSerializer, worker_ttl=60)
                    worker.slot = self
                    worker.work()
            except RedisError:
                time.sleep(_RESTART_SECONDS)


class _Worker(rq.SimpleWorker):
    slot: Slot
    death_penalty_class = TimerDeathPenalty
    max_connection_wait_time = 1.0

    def dequeue_job_and_maintain_ttl(
        self, timeout: int | None, max_idle_time: int | None = None
    ) -> tuple[Job, rq.Queue] | None:
        with self.slot.listening:
            return None if self.slot.closed() else super().dequeue_job_and_maintain_ttl(timeout, max_idle_time)

    def _install_signal_handlers(self) -> None:
        """Do nothing: signals belong to the process."""

    def subscribe(self) -> None:
        """Do nothing: RQ's remote commands would cost each slot a second thread and connection."""

    def procline(self, message: str) -> None:
        """Do nothing: a slot does not own the process's title."""


def quiet_rq() -> None:
    """Silence RQ, which would log every job, and every slot's view of an outage that the broker reports once."""
    for name in ("rq", "rq.worker", "rq.job"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).setLevel(logging.CRITICAL)
