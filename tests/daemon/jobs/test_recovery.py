import json
import os
import shutil
import signal

import pytest

from nightdesk.daemon.protocol.frames import Command, Edit, Read, Remove, Run, Stop, Welcome, Write
from tests.daemon.machine import eventually, every_engine, every_kind, linux_only, running

GATED = "echo ran >> count; echo before; until [ -e go ]; do sleep 0.02; done; echo after; exit 7"


@pytest.mark.parametrize("ends_unattended", [False, True])
@every_kind
def test_a_job_survives_sigkill_of_the_daemon_and_runs_once(idle, ends_unattended):
    journal = idle.start().journal
    job = idle.submit(GATED)
    idle.until_printed(job, "before")
    idle.kill()
    if ends_unattended:
        (idle.workspace() / "go").touch()
        eventually(lambda: not idle.supervisors())
    assert idle.start().journal == journal
    idle.send(job)
    idle.ok("test -e go || touch go")
    result = idle.result(job)
    assert (result.state, result.exit_code, result.output) == ("exited", 7, "before\nafter\n")
    assert idle.ok("cat count") == "ran\n"


def test_a_result_repeats_until_acknowledged_and_nothing_runs_twice(machine):
    machine.ok(Write("file", "a"))
    command, edit = machine.submit("echo ran >> count"), machine.submit(Edit("file", "a", "aa"))
    machine.send(command)
    first = machine.result(command, ack=False)
    edited = machine.result(edit)
    machine.socket.close()
    machine.hello()
    assert machine.result(command) == first
    machine.ok("true")
    machine.kill()
    machine.start()
    for frame, result in [(command, first), (edit, edited)]:
        machine.send(frame)
        assert machine.result(frame) == result
    assert machine.ok("cat count file") == "ran\naa"


def test_a_result_does_not_wait_for_the_disk_and_outlasts_a_crash_meanwhile(machine):
    job = Run("slow", "s1", Command("echo ran >> count; echo said"))
    os.mkfifo(draft := machine.data / "journal/open/slow.result.draft")  # a write to it never ends
    machine.send(job)
    first = machine.result(job)
    machine.kill()
    draft.unlink()
    machine.start()
    machine.send(job)
    assert (machine.result(job), first.output, machine.ok("cat count")) == (first, "said\n", "ran\n")
    eventually(lambda: not list(draft.parent.glob("slow.*")))


def test_a_timeout_is_enforced_with_no_daemon(machine, nap):
    seconds = nap()
    job = machine.submit(Command(f"sleep {seconds}", 1.5))
    eventually(lambda: running(seconds))
    machine.kill()
    eventually(lambda: not running(seconds))
    machine.start()
    assert machine.result(job).state == "timed_out"


@every_engine
def test_the_next_daemon_can_stop_a_job(machine, nap):
    seconds = nap()
    job = machine.submit(f"sleep {seconds}")
    eventually(lambda: running(seconds))
    machine.kill()
    machine.start()
    machine.send(Stop(job.job, job.session))
    assert machine.result(job).state == "stopped"
    assert not running(seconds)


def test_a_job_stopped_before_it_starts_never_runs(machine):
    job = Run("early", "s1", Command("touch ran"))
    machine.send(Stop(job.job, job.session))
    machine.send(job)
    assert machine.result(job).state == "stopped"
    queued = machine.submit("touch ran")
    machine.send(Stop(queued.job, queued.session))
    assert machine.result(queued).state == "stopped"
    machine.kill()
    machine.start()
    machine.send(job)
    assert machine.result(job).state == "stopped"
    assert "does not exist" in machine.fails(Read("ran"))


def test_a_crash_between_journal_and_spawn_is_unknown_and_not_rerun(machine):
    machine.ok("true")
    machine.kill()
    entry = {"job": "lost", "session": "s1", "deadline": None, "background": True}
    (machine.data / "journal" / "open" / "lost.start").write_text(json.dumps(entry))
    machine.start()
    job = Run("lost", "s1", Command("touch ran"))
    machine.send(job)
    assert machine.result(job).state == "unknown"
    assert machine.ok("ls") == ""


@linux_only
@every_engine
def test_a_lost_sandbox_is_noticed_and_replaced(machine, nap):
    seconds = nap()
    job = machine.submit(f"echo begun; sleep {seconds}")
    machine.until_printed(job, "begun")
    (supervisor,) = machine.supervisors()
    os.killpg(supervisor.pid, signal.SIGKILL)
    result = machine.result(job)
    assert (result.state, result.output) == ("unknown", "begun\n")
    eventually(lambda: not running(seconds))
    assert machine.ok("echo fine") == "fine\n"


@linux_only
@every_kind
def test_without_a_daemon_only_busy_sandboxes_stay_and_only_while_their_folder_does(machine, nap):
    seconds = nap()
    machine.ok("true", "s1")
    machine.ok(f"sleep {seconds} >/dev/null 2>&1 &", "s2")
    machine.process.stdin.close()
    assert machine.process.wait() == 0
    eventually(lambda: len(machine.supervisors()) < 2)
    assert running(seconds)
    shutil.rmtree(machine.data)
    eventually(lambda: not machine.supervisors() and not running(seconds))


@pytest.mark.parametrize("kind", ["host"])
def test_deleting_the_data_folder_ends_a_running_daemon_too(machine, nap):
    seconds = nap()
    machine.submit(f"sleep {seconds}")
    eventually(lambda: running(seconds))
    shutil.rmtree(machine.data)
    eventually(lambda: machine.process.poll() is not None and not running(seconds))
    machine.process.stdin.close()


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_a_host_supervisor_is_not_reused_once_a_sandbox_is_asked_for(idle):
    idle.start("--sandbox", "host")
    idle.ok("sleep 100 &")
    idle.kill()
    idle.start()
    assert idle.ok("uname -n") == "sandbox\n"


def test_a_job_of_which_only_the_id_is_left_never_runs_again(idle):
    idle.start()
    removed, aged, recent = jobs = [idle.submit(f"echo {name} >> count; echo {name}") for name in ("a", "b", "c")]
    for job in jobs:
        idle.result(job)
    idle.ok(Remove([removed.job]), "s2")
    done, (session,) = idle.data / "journal/done", idle.data.glob("sessions/s1")
    assert not (done / removed.job).exists()
    os.utime(done / aged.job, (0, 0))
    os.mkfifo(session / "control/calls")  # which makes it a thinker's
    idle.kill()
    idle.start()
    idle.ok("true")
    assert (done / aged.job).exists()
    idle.kill()
    idle.greeting = Welcome("m1", results_days=30)
    idle.start()
    eventually(lambda: not (done / aged.job).exists())
    assert [bool(list(session.glob(f"*/{job.job}.*"))) for job in (aged, recent)] == [False, True]
    for job, output in zip(jobs, ["This job ended long ago."] * 2 + ["c\n"], strict=True):
        idle.send(job)
        assert idle.result(job).output == output
    assert sorted(idle.ok("cat count").split()) == ["a", "b", "c"]
