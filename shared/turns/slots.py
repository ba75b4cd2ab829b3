"""Takes turns from RQ while the process has a free slot, and hands them to its event loop."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import rq
from redis import Redis, RedisError
from rq.job import Job
from rq.serializers import JSONSerializer

_RESTART_SECONDS = 0.5


def connect(url: str) -> Redis:
    return Redis.from_url(url, socket_connect_timeout=2, socket_timeout=5, socket_keepalive=True)


def take_turn(owner: str) -> None:
    """The function that every RQ job names. It returns once the turn has a slot."""
    slots = threading.current_thread()
    assert isinstance(slots, Slots)
    turn = slots.start_turn(owner)
    slots.free.acquire()
    turn.add_done_callback(lambda _: slots.free.release())


class Slots(threading.Thread):
    """A thread that runs one RQ worker, which takes a job whenever one of `count` slots is free.

    Redis hands a job to the client that has waited longest. If each slot had a worker, a frozen process would swallow a
    hundred turns before a live one got any; this way it swallows one, and processes share the load.
    """

    def __init__(
        self,
        url: str,
        queues: list[str],
        count: int,
        start_turn: Callable[[str], Future[None]],
        closed: Callable[[], bool],
    ) -> None:
        super().__init__(name="slots", daemon=True)
        self.free, self.start_turn, self.closed = threading.Semaphore(count), start_turn, closed
        self._url, self._queues = url, queues

    def run(self) -> None:
        """Run the worker until closed, starting it again when it gives up on a Redis error."""
        while not self.closed():
            try:
                with connect(self._url) as redis:
                    worker = _Worker(self._queues, connection=redis, serializer=JSONSerializer, worker_ttl=60)
                    worker.slots = self
                    worker.work()
            except RedisError:
                time.sleep(_RESTART_SECONDS)


class _Worker(rq.SimpleWorker):
    slots: Slots
    max_connection_wait_time = 1.0

    def dequeue_job_and_maintain_ttl(
        self, timeout: int | None, max_idle_time: int | None = None
    ) -> tuple[Job, rq.Queue] | None:
        with self.slots.free:
            return None if self.slots.closed() else super().dequeue_job_and_maintain_ttl(timeout, max_idle_time)

    def execute_job(self, job: Job, queue: rq.Queue) -> None:
        """Start the turn and forget the job. Its lease says who runs it, so RQ's own records of that are not kept."""
        take_turn(*job.args)
        with self.connection.pipeline(transaction=False) as pipeline:
            pipeline.delete(job.key)
            pipeline.lrem(queue.intermediate_queue_key, 1, job.id)
            pipeline.execute()

    def _install_signal_handlers(self) -> None:
        """Do nothing: signals belong to the process."""

    def subscribe(self) -> None:
        """Do nothing: RQ's remote commands would cost a second thread and connection."""

    def procline(self, message: str) -> None:
        """Do nothing: a thread does not own the process's title."""


def quiet_rq() -> None:
    """Silence RQ, which would log every job, and every worker's view of an outage that the broker reports once."""
    for name in ("rq", "rq.worker", "rq.job"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).setLevel(logging.CRITICAL)
