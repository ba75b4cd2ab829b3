"""The broker of a service that is many processes: RQ for turns, pub/sub for wake-ups."""

import asyncio
import logging
import secrets
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import get_args

import rq
from redis import RedisError
from redis.asyncio import Redis
from rq.serializers import JSONSerializer

from nightdesk.shared.base.broker import CONNECTING, Broker, Lane, Queue, Signal, TakeTurn, spare_slots
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.turns import slots as rq_slots

log = logging.getLogger(__name__)

UNREACHABLE = "Redis is not answering, so work waits."
_CHANNEL = "nightdesk:wake"
_PING_SECONDS = 5
_CROWD_SECONDS = 0.1


class RedisBroker(Broker):
    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            self._url, self._redis = url, rq_slots.connect(url)
        except ValueError:
            raise UserError("redis_url is not an address such as redis://host:6379/0") from None
        rq_slots.quiet_rq()
        self.problem = CONNECTING
        self._me = secrets.token_hex(4)
        self._queues = {
            (queue, lane): rq.Queue(f"nightdesk-{queue}-{lane.name.lower()}", self._redis, serializer=JSONSerializer)
            for queue in get_args(Queue)
            for lane in Lane
        }
        self._to_enqueue: dict[tuple[Queue, str], Lane] = {}
        self._topics: set[str] = set()
        self._outgoing = Signal()
        self._waiting: dict[Queue, Lane | None] = {}

    def enqueue(self, queue: Queue, owner: str, lane: Lane) -> None:
        self._to_enqueue[queue, owner] = lane
        self._outgoing.set()

    def publish(self, topic: str) -> None:
        super().publish(topic)
        self._topics.add(topic)
        self._outgoing.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            while True:
                await self._outgoing.next(3600)
                await self.flush()

    async def flush(self) -> None:
        """Send what is queued, or drop it: the sweep enqueues again, and subscribers look again by themselves."""
        to_enqueue, topics, self._to_enqueue, self._topics = self._to_enqueue, self._topics, {}, set()
        with suppress(RedisError):
            await asyncio.to_thread(self._send, to_enqueue, topics)

    async def queued(self) -> set[str]:
        def read() -> set[str]:
            ids = (job for queue in self._queues.values() for job in queue.get_job_ids())
            return {bytes.fromhex(job.partition("-")[0]).decode() for job in ids}

        with suppress(RedisError):
            return await asyncio.to_thread(read)
        return set()

    async def serve(self, queue: Queue, slots: int, take_turn: TakeTurn) -> None:
        self._slots[queue], loop, closed = slots, asyncio.get_running_loop(), threading.Event()
        running, filled = set[asyncio.Task[object]](), Signal()

        async def turn(owner: str) -> None:
            if self.draining or closed.is_set():  # a slot was already waiting for it
                self.enqueue(queue, owner, Lane.ASKED)
                return
            task = asyncio.current_task()
            assert task
            running.add(task)
            self._busy[queue] += 1
            if self.is_full(queue):
                filled.set()
            try:
                await take_turn(owner)
            finally:
                self._busy[queue] -= 1
                running.discard(task)

        def start_turn(owner: str) -> Future[None]:
            return asyncio.run_coroutine_threadsafe(turn(owner), loop)

        for lanes, count in ((list(Lane), slots), ([Lane.FOLLOW_UP], spare_slots(queue, slots))):
            names = [self._queues[queue, lane].name for lane in lanes]
            if count:
                rq_slots.Slots(self._url, names, count, start_turn, lambda: self.draining or closed.is_set()).start()
        try:
            await self._watch_crowd(queue, filled)
        finally:
            closed.set()
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _first_waiting(self, queue: Queue) -> Lane | None:
        return self._waiting.get(queue)

    async def _watch_crowd(self, queue: Queue, filled: Signal) -> None:
        """Keep track of the first lane that is waiting. Redis is asked only while every slot here is taken."""

        def first() -> Lane | None:
            with suppress(RedisError):
                return next((lane for lane in Lane if self._queues[queue, lane].count), None)
            return None

        while True:
            await filled.next(3600)
            while self.is_full(queue):
                self._waiting[queue] = await asyncio.to_thread(first)
                await asyncio.sleep(_CROWD_SECONDS)
            self._waiting[queue] = None

    def _send(self, to_enqueue: dict[tuple[Queue, str], Lane], topics: set[str]) -> None:
        with self._redis.pipeline(transaction=False) as pipeline:
            if topics:
                pipeline.publish(_CHANNEL, "\n".join([self._me, *topics]))
            for (queue, owner), lane in to_enqueue.items():
                # The id names the owner, for `queued`.
                name = f"{owner.encode().hex()}-{secrets.token_hex(4)}"
                job = rq.Queue.prepare_data(rq_slots.take_turn, (owner,), job_id=name)
                self._queues[queue, lane].enqueue_many([job], pipeline=pipeline)
            pipeline.execute()

    async def _listen(self) -> None:
        warned = False
        while True:
            try:
                async with Redis.from_url(self._url, socket_connect_timeout=2) as redis, redis.pubsub() as pubsub:
                    await pubsub.subscribe(_CHANNEL)
                    while True:
                        if (message := await pubsub.get_message(timeout=_PING_SECONDS)) is None:
                            await pubsub.ping()
                            message = await pubsub.get_message(timeout=_PING_SECONDS)
                        if message is None:
                            raise RedisError("no answer to a ping")
                        self._heard(message["type"], message["data"])
                        self.problem, warned = None, False
            except (RedisError, OSError) as error:
                if not warned:
                    log.warning("Lost Redis, and will keep trying: %s", error)
                self.problem, warned = UNREACHABLE, True
                await asyncio.sleep(0.3)

    def _heard(self, kind: str, data: bytes) -> None:
        sender, *topics = data.decode().split("\n") if kind == "message" else [""]
        if kind == "subscribe":  # anything may have been missed
            topics = list(self._signals)
        for topic in topics if sender != self._me else []:
            super().publish(topic)
