"""Everything that uses the store, through a real PgBouncer in transaction mode."""

import json
import subprocess
import sys

import psycopg
import pytest
from alembic import command

from nightdesk.shared.db import migrate
from nightdesk.shared.db.database import create_engine
from tests.support import launch
from tests.support.programs import pgbouncer
from tests.support.scripts import every_role
from tests.support.service import NIGHTDESK, environment, eventually

LEASE = 10
HOLDS_THE_LOCK = """
import asyncio, os, signal, sys
from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.db.database import Store, create_engine

store = Store(create_engine(sys.argv[1], float(sys.argv[2]), serving=True), LocalBroker())
asyncio.run(store.write(lambda tx: (print("holding", flush=True), os.kill(os.getpid(), signal.SIGSTOP))))
"""
SESSION_STATE = """SELECT pg_backend_pid(), ARRAY(
    SELECT name FROM pg_settings WHERE source = 'session'
    UNION ALL SELECT statement FROM pg_prepared_statements
    UNION ALL SELECT name FROM pg_cursors WHERE is_holdable
    UNION ALL SELECT pg_listening_channels()
    UNION ALL SELECT relname::text FROM pg_class WHERE relnamespace = pg_my_temp_schema()
    UNION ALL SELECT mode FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""
SET_BY_PGBOUNCER = {"application_name", "client_encoding", "DateStyle", "TimeZone", "standard_conforming_strings"}


@pytest.fixture
def pooled(postgres):
    with pgbouncer(postgres.new_database()) as url:
        yield url


def nightdesk(settings, data, *arguments):
    return launch.run([NIGHTDESK, *arguments, "--data", data], env=environment(**settings), timeout=200)


def left_on_connections(url):
    """Hold all of the pool's 20 connections to the server at once, and return what outlasts a transaction on any."""
    clients = [psycopg.connect(url, prepare_threshold=None) for _ in range(20)]
    try:
        found = dict(client.execute(SESSION_STATE).fetchone() for client in clients)
    finally:
        for client in clients:
            client.close()
    assert len(found) == 20
    return {each for left in found.values() for each in left} - SET_BY_PGBOUNCER


def at_the_last_release(url):
    with (engine := create_engine(url, LEASE)).connect() as connection:
        migrate.begin_long(connection, write=True)
        command.upgrade(migrate.alembic_config(connection), "2")
        connection.commit()
    engine.dispose()


@pytest.mark.timeout(600)
def test_a_service_runs_and_is_looked_after_through_pgbouncer(
    new_cluster, new_service, own_model, pooled, postgres, tmp_path
):
    at_the_last_release(pooled)  # so each process that starts wants to migrate it
    with new_cluster(watchdogs=1, database_url=pooled, watchdog__lease_seconds=LEASE) as desk:
        for number in range(8):
            desk.say(f"echo walrus {number}", f"thread-{number}", sender=f"member-{number % 2}")
        assert [desk.hears(f"thread-{number}") for number in range(8)] == [[f"walrus {number}"] for number in range(8)]
        eventually(lambda: desk.get("/v1/search", q="walrus")["items"])

        with subprocess.Popen(
            [sys.executable, "-c", HOLDS_THE_LOCK, pooled, str(LEASE)], stdout=subprocess.PIPE
        ) as frozen:
            try:
                assert frozen.stdout.readline() == b"holding\n"
                desk.say("echo past the lock", "locked")
                assert desk.hears("locked") == ["past the lock"]
            finally:
                frozen.kill()
        desk.quiet()

        own_model.script = every_role
        findings = map(json.loads, nightdesk(desk.settings, desk.data, "doctor", "--json").stdout.splitlines())
        assert [each["state"] for each in findings if each["check"] == "database"] == ["ok"]
        purged = nightdesk(desk.settings, desk.data, "purge", "--person", "member-0", "--yes")
        assert purged.returncode == 0, purged.stderr
        saved = nightdesk(desk.settings, desk.data, "backup", tmp_path / "desk.zip")
        assert saved.returncode == 0, saved.stderr
        refused = nightdesk(desk.settings, tmp_path / "elsewhere", "restore", tmp_path / "desk.zip")
        assert "Stop every router" in refused.stderr
    assert left_on_connections(pooled) == set()

    with pgbouncer(postgres.new_database()) as fresh:
        settings = {"database_url": fresh, "watchdog__lease_seconds": LEASE}
        assert left_on_connections(fresh) == set()  # which leaves the pooler with spare connections
        restored = nightdesk(settings, tmp_path / "restored", "restore", tmp_path / "desk.zip")
        assert restored.returncode == 0, restored.stderr
        with new_service(name="restored", **settings) as desk:
            assert desk.texts("thread-1") == ["walrus 1"]
            assert "walrus 0" not in json.dumps([desk.items("/v1/triggers"), desk.messages()])
            assert desk.get("/v1/search", q="walrus")["items"]
        assert left_on_connections(fresh) == set()
