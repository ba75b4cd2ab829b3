"""A database that is frozen, cut off, down or locked; and work that is only slow."""

import asyncio
import os
import signal
import socket
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest
import sqlalchemy as sa

from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.db.database import Store, create_engine
from nightdesk.shared.db.driver import locks
from nightdesk.shared.db.driver.statement import send
from nightdesk.shared.db.migrate import migrate
from nightdesk.shared.db.schema import Trigger
from tests.shared.db.test_store import SETTINGS, hear
from tests.support.programs import Postgres
from tests.support.scripts import until_file
from tests.support.service import client, eventually

PROMPT_SECONDS = 15  # a request that takes longer has hung


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    children = subprocess.run(["pgrep", "-P", str(server.process.pid)], capture_output=True, text=True).stdout.split()

    def tell(number):
        for pid in (*map(int, children), server.process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    tell(signal.SIGSTOP)
    try:
        yield
    finally:
        tell(signal.SIGCONT)


@contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


@contextmanager
def locked(file):
    with closing(sqlite3.connect(file, isolation_level=None, timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def own_postgres():
    server = Postgres()
    yield server
    server.remove()


def ask_all(service, key, *more):
    """Each answer by its route, with many writes queued at once."""
    body = {"thread": "during", "text": "echo during", "key": key}
    with client(service.url, service.token) as http, ThreadPoolExecutor(30) as pool:
        http.timeout = PROMPT_SECONDS
        posts = list(pool.map(lambda _: http.post("/v1/triggers", json=body).status_code, range(20)))
        routes = ["/healthz", "/readyz", "/metrics", *more]
        return set(posts), dict(zip(routes, pool.map(http.get, routes), strict=True))


def assert_down(service, key, *more):
    posts, answers = ask_all(service, key, *more)
    assert posts == {503}
    assert answers.pop("/healthz").status_code == 200
    assert "nightdesk_store_up 0" in answers.pop("/metrics").text
    assert {answer.status_code for answer in answers.values()} == {503}
    assert "database" in answers["/readyz"].json()["problems"][0]


def assert_back(service, key, outages):
    eventually(lambda: service.http.get("/readyz").is_success)
    assert ask_all(service, key)[0] == {202}
    assert service.hears("during", outages) == ["during"] * outages
    assert [service.log.count(news) for news in ("waiting for the database", "database is answering again")] == [
        outages
    ] * 2


def test_a_service_says_so_while_postgresql_is_frozen_or_down_and_then_carries_on(new_service, own_postgres):
    with new_service(database_url=own_postgres.new_database()) as service, client(service.url) as browser:
        member = service.person("member-2")
        browser.post("/signin", data={"token": member.token})
        session = service.session_of(service.say("echo ran >> runs; " + until_file("go", "cat runs")))
        eventually(service.workspace_file(session, "runs").exists)
        with service.http.stream("GET", "/v1/events"), frozen(own_postgres):
            service.workspace_file(session, "go").touch()
            assert_down(service, "first", "/v1/status", f"/v1/sessions/{session}")
            page = browser.get("/", headers={"Accept": "text/html"}, timeout=PROMPT_SECONDS)
            assert (page.status_code, "database is not answering" in page.text) == (503, True)
        assert_back(service, "first", 1)
        assert service.hears() == ["ran"]
        with stopped(own_postgres):
            assert_down(service, "second", "/v1/status")
            assert member.http.get("/v1/status").status_code == 503
        assert_back(service, "second", 2)


@pytest.mark.long
def test_a_locked_sqlite_file_refuses_writes_and_is_still_read(new_service):
    with new_service() as service:
        with locked(service.data / "nightdesk.db"):
            assert_down(service, "first")
            assert service.items("/v1/triggers") == []
            assert "database" in service.get("/v1/status")["problems"][0]
        assert_back(service, "first", 1)


def test_a_workers_probes_answer_while_postgresql_is_frozen(new_cluster, own_postgres):
    with new_cluster(database_url=own_postgres.new_database()) as cluster, client() as http:
        (worker,) = cluster.parts["worker"]
        with frozen(own_postgres):
            answer = http.get(f"{worker.url}/readyz", timeout=PROMPT_SECONDS)
            assert (answer.status_code, "database" in answer.text) == (503, True)
        eventually(worker.ready)
        eventually(cluster.parts["router"][0].ready)
        cluster.say("echo back")
        assert cluster.hears() == ["back"]


class Link:
    """A relay that loses all that the server says on a connection, from when the client has sent some word."""

    def __init__(self, url):
        self._listener, self._target, self.word = socket.create_server(("127.0.0.1", 0)), sa.make_url(url), None
        self.url = self._target.set(port=self._listener.getsockname()[1]).render_as_string()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                far, dead = socket.create_connection(("127.0.0.1", self._target.port)), threading.Event()
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._carry, args=(*ends, dead), daemon=True).start()

    def _carry(self, source, target, from_client, dead):
        with suppress(OSError), source:
            while data := source.recv(65536):
                if from_client and self.word and self.word in data:
                    self.word = dead.set()
                if from_client or not dead.is_set():
                    target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def serving(address):
    migrate(create_engine(address, 15))
    return closing(Store(create_engine(address, 15, serving=True), LocalBroker()))


def test_a_commit_whose_answer_is_lost_fails_and_its_retry_is_a_duplicate(postgres):
    def request(tx):

        return pipeline.accept(
            tx, Incoming("api", "team", "main", "member-1", "member", "hi", True, key="k"), SETTINGS
        )[1]

    async def main():
        with closing(Link(postgres.new_database())) as link, serving(link.url) as store:
            await store.read(lambda tx: tx.now)
            link.word = b"COMMIT\0"
            with pytest.raises(sa.exc.OperationalError, match="does not answer"):
                await asyncio.wait_for(store.write(request), PROMPT_SECONDS)
            assert (await store.write(request), await store.read(lambda tx: tx.count(Trigger))) == (True, 1)

    asyncio.run(main())


def test_a_long_query_and_a_wait_behind_a_purge_are_no_outage(postgres, caplog):
    async def main():
        with serving(address := postgres.new_database()) as store, psycopg.connect(address) as purge:
            purge.execute("SELECT pg_advisory_xact_lock(7420)")
            writing = asyncio.create_task(store.write(hear))
            assert await store.read(lambda tx: tx.scalar(sa.text("SELECT 7 FROM pg_sleep(6.5)"))) == 7
            assert not writing.done()
            purge.commit()
            assert (await writing)[0].text == "hi"

    asyncio.run(main())
    assert "database" not in caplog.text


def test_a_process_that_stops_in_the_middle_of_a_round_trip_loses_its_locks(postgres):
    """The server counts it as at work, so its limit on idle time does not apply."""

    async def main():
        address = postgres.new_database()
        with serving(address) as store, create_engine(address, 3, serving=True).connect() as connection:
            link = connection.connection.dbapi_connection.pgconn
            link.enter_pipeline_mode()
            for statement, values in locks.opening(connection, write=True):
                link.send_query_params(statement.sql.encode(), [value.encode() for value in values])
            link.send_flush_request()
            link.flush()
            held = sa.text("SELECT count(*) FROM pg_locks WHERE objid = 7420 AND granted")
            while not await store.read(lambda tx: tx.scalar(held)):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            assert (await store.write(hear))[0].text == "hi"
            connection.invalidate()

    asyncio.run(main())


def test_a_process_that_stops_after_writing_many_rows_loses_its_locks(postgres):
    """The server counts it as idle. But psycopg ends such a batch with a Flush, which stops the server's timer."""

    async def main():
        address = postgres.new_database()
        with serving(address) as store, create_engine(address, 3, serving=True).connect() as connection:
            send(connection, locks.opening(connection, write=True))
            rows = [{"kind": "a"}, {"kind": "b"}]
            connection.execute(sa.text("INSERT INTO heartbeats VALUES (:kind, 0)"), rows)
            assert (await store.write(hear))[0].text == "hi"
            connection.invalidate()

    asyncio.run(main())


def test_connections_that_the_server_has_closed_are_replaced_unnoticed(postgres, caplog):
    async def main():
        with serving(address := postgres.new_database()) as store, psycopg.connect(address, autocommit=True) as other:
            await asyncio.gather(*(store.read(lambda tx: tx.scalar(sa.text("SELECT pg_sleep(0.2)"))) for _ in range(4)))
            others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
            assert len(other.execute(f"SELECT pg_terminate_backend(pid, 30000) {others}").fetchall()) >= 2
            assert (await store.write(hear))[0].text == "hi"
            assert await store.read(lambda tx: tx.count(Trigger)) == 1

    asyncio.run(main())
    assert "database" not in caplog.text
