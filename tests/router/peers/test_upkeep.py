"""Peers and handed-on tasks in a purge, a restore and retention, and what they cost when they are not used."""

import asyncio
import json
import subprocess
import sys

import pytest
import sqlalchemy as sa
from a2a.utils import errors

from nightdesk.shared.base.broker import LocalBroker
from nightdesk.shared.db.database import Store, create_engine
from nightdesk.shared.db.schema import Delegation, PeerTask, Session
from nightdesk.shared.settings.main import Settings
from nightdesk.watchdog.sweep import old_rows
from tests.router.peers.calling import Peer, answer, hand_on
from tests.router.peers.sample import Sample
from tests.support.scripts import run_and_report, team
from tests.support.service import client, eventually

pytestmark = pytest.mark.long


@pytest.fixture
def sample(own_model):
    own_model.script = team(run_and_report, hand_on)
    with Sample() as sample:
        sample.agents = json.dumps({"painter": sample.settings(), "stranger": sample.settings(trusted=False)})
        yield sample


def test_the_sdk_is_not_loaded_until_it_is_needed():
    code = "import sys, nightdesk.cli.serve.service, nightdesk.router.web.app as app; app.create_app(None, 9)"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('a2a' in sys.modules)"], check=True)


def test_a_purge_erases_a_peers_tasks_and_cancels_a_persons(new_service, sample):
    with new_service(agents=sample.agents) as service:
        peer = Peer(service)
        task = peer.send("echo the walrus sleeps at noon")
        service.say("painter: wait for the narwhal to wake")
        eventually(lambda: "GetTask" in sample.methods)
        for person in (f"a2a:{peer.name}", "member-1"):
            service.run("purge", "--person", person, "--yes", "--rewrite-later", check=True)
        eventually(lambda: sample.executor.canceled)
        with pytest.raises(errors.TaskNotFoundError):
            peer.get(task.id)
        assert "walrus" not in str(peer.list(include_artifacts=True))
        with create_engine(f"sqlite:///{service.data}/nightdesk.db", 15).connect() as store:
            tables = Session.metadata.tables.values()
            rows = str([store.execute(sa.select(table)).all() for table in tables])
        assert ("walrus" in rows, "narwhal" in rows) == (False, False)


def test_after_a_restore_a_token_is_off_an_open_task_goes_on_and_an_unsent_one_fails(new_service, sample, tmp_path):
    with new_service(agents=sample.agents) as old:
        peer = Peer(old)
        task = peer.send("echo kept")
        old.say("painter: wait", thread="open")
        eventually(lambda: "GetTask" in sample.methods)
        old.say("stranger: blue", thread="unsent")
        old.hears("unsent")
        old.run("backup", file := tmp_path / "desk.zip", check=True)
        old.kill()
    new = new_service(name="new", agents=sample.agents)
    assert f"peer:{peer.name}" in new.run("restore", file).stdout
    sample.executor.go.set()
    with new:
        assert client(new.url, peer.token).post("/a2a", json={}).status_code == 401
        new.run("reinstate", "--yes", check=True)
        peer.url = new.url
        assert answer(peer.get(task.id)) == ["kept"]
        assert new.hears("open") == ["painter answers:\n\nWAIT"]
        assert "may have sent this to stranger already" in new.hears("unsent", 2)[1]
    assert sample.texts == ["wait"]


def test_retention_deletes_what_ended_long_ago_and_the_session_can_still_go_on(new_service, sample):
    with new_service(agents=sample.agents) as service:
        peer = Peer(service)
        peer.send("echo old")
        kept = peer.start("sleep 600")
        session = service.session_of(service.say("painter: blue"))
        service.hears()
        store = Store(create_engine(f"sqlite:///{service.data}/nightdesk.db", 15), LocalBroker())

        def age(tx):
            tx.execute(sa.update(PeerTask).values(changed_at=1))
            tx.find(Session, session).ended_at = 1

        async def sweep():
            await store.write(age)
            await old_rows.sweep(store, Settings())
            return await store.read(lambda tx: tx.count(Delegation))

        assert asyncio.run(sweep()) == 0
        store.close()
        assert [task.id for task in peer.list().tasks] == [kept.id]
        service.say(f"{session}: red")
        assert service.hears(count=2)[1] == "painter answers:\n\nRED"
