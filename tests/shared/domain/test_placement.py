"""Sessions and the machines that come and go under them, on a made-up clock."""

import base64

import pytest

from nightdesk.daemon.protocol.frames import Hello, Result
from nightdesk.router.machines import registry
from nightdesk.shared.db.schema import Job, Message, Session
from nightdesk.shared.settings.main import Settings
from nightdesk.watchdog.sweep import absence, cleanup
from tests.promises.test_state_machine import SETTINGS, VAULT
from tests.watchdog.test_judging import start, step


def join(world, name, journal=None, instance=""):
    hello = Hello(1, name, journal or name, "Linux", "bubblewrap", instance=instance)
    return world.write(registry.connect, hello, None, 10**9)[1]


def sweep(world, seconds):
    world.now += seconds
    world.write(absence.act, SETTINGS.daemon, 10**9)
    return [message.text for message in world.rows(Message)]


def open_on(world, name):
    return world.write(lambda tx: [job.operation.type for job in tx.rows(Job, state="open", machine_id=name)])


def test_with_no_machine_online_the_requester_is_told_and_the_next_to_connect_takes_the_work(world):
    world.write(registry.keep_online, "local", None, 0)
    start(world)
    step(world, "start")
    step(world)
    assert sweep(world, 30) == sweep(world, 30) == ["No machine is online, so s1 (task) waits for one."]
    join(world, "replacement")
    assert (open_on(world, "replacement"), open_on(world, "local")) == (["command"], [])
    world.write(registry.record, "replacement", Result(world.rows(Job)[0].wire_id, "exited", 0), VAULT)


def test_a_machine_whose_renewal_is_late_takes_the_work_that_found_it_offline(world):
    world.write(registry.keep_online, "local", None, 0)
    start(world)
    step(world, "start")
    assert open_on(world, "local") == []
    world.write(registry.keep_online, "local", None, 15)
    assert open_on(world, "local") == ["command"]


def test_a_session_whose_machine_is_gone_can_be_reopened_on_another(world):
    start(world)
    step(world, "start")
    step(world)
    world.write(registry.keep_online, "local", None, 0)
    join(world, "other")
    assert "local, is gone" in sweep(world, 4000)[-1]
    world.someone_speaks("a", True, "go on")
    world.the_router_answers("steer")
    step(world, "start")
    assert len(sweep(world, 4000)) == 1
    assert (open_on(world, "local"), open_on(world, "other")) == (["command", "release"], ["command"])


def test_a_name_in_use_is_not_taken_over_and_a_daemon_survives_its_own_stale_hello(world):
    with pytest.raises(registry.RefusalError, match="another machine named local") as refused:
        join(world, "local", "another journal")
    assert refused.value.retry
    for newcomer, retry in (("2", True), ("1", True), ("3", False)):  # itself, the daemon before it, and a later copy
        connection = join(world, "local", "journal", "2")
        join(world, "local", "journal", newcomer)
        with pytest.raises(registry.RefusalError) as refused:
            world.write(registry.due, "local", connection, {}, VAULT, Settings())
        assert refused.value.retry == retry


def test_a_workspace_whose_saved_changes_could_not_be_put_back_is_never_removed(world):
    def machine_answers(failing=None):
        for job in world.rows(Job, Job.state == "open"):
            kind = job.operation.type
            files = {"changes.patch": base64.b64encode(b"the work").decode()} if kind == "diff" else {}
            world.write(
                registry.record, "local", Result(job.wire_id, "exited", int(kind == failing), files=files), VAULT
            )

    def a_week_passes():
        world.now += SETTINGS.daemon.keep_seconds + 1
        for _ in range(3):
            machine_answers()
            world.write(cleanup.act, SETTINGS.daemon)
        return world.rows(Session)[0].workspace

    start(world)
    step(world, "start", "finish")
    world.turns_start_or_go_on()
    world.the_router_answers("reply")
    assert a_week_passes() == "removed"
    world.someone_speaks("a", True, "go on")
    world.the_router_answers("steer")
    step(world, "start")
    world.someone_speaks("a", True, "/stop")
    assert [job.stopping for job in world.rows(Job) if job.operation.type == "restore"] == [False]
    machine_answers(failing="restore")
    assert a_week_passes() == "kept"
