"""Every cap here is small, and every job that passes one is bounded by itself too."""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from nightdesk.daemon.protocol.frames import Release
from nightdesk.daemon.sandboxes import cgroups
from tests.daemon.machine import eventually, every_sandbox, running
from tests.support.programs import missing

SMALL = "--memory-mb", "100", "--processes", "60", "--disk-mb", "20", "--network", "none"
CHUNKS = "for _ in range(150): {}(b'x' * 2**20)"


def python(*lines):
    return "python3 -c " + shlex.quote("\n".join(["import os, time, mmap, threading", *lines, "time.sleep(30)"]))


def hog(megabytes):
    return python(f"held = b'x' * {megabytes} * 2**20", "print('holding'.upper(), flush=True)")


GREEDY = {
    "memory_mb": [
        hog(200),
        f"for n in 1 2 3 4; do {hog(40)} & done; wait",
        "head -c 150M /dev/zero > /dev/shm/file; sleep 30",
        python("file = open(os.memfd_create('x'), 'wb')", CHUNKS.format("file.write")),
        python("shared = mmap.mmap(-1, 200 * 2**20)", CHUNKS.format("shared.write")),
    ],
    "processes": [
        "for n in $(seq 100); do sleep 30 & done; wait",
        python("for _ in range(100): threading.Thread(target=time.sleep, args=[30]).start()"),
    ],
    "disk_mb": [
        "head -c 40M /dev/zero > /tmp/file; sleep 30",
        "exec 3> file; rm file; head -c 40M /dev/zero >&3; sleep 30",
        "cd /tmp; seq 8000 | xargs touch; sleep 30",
    ],
}


@pytest.fixture
def kind():
    return "bubblewrap"


def test_a_greedy_job_is_stopped_and_told_which_limit_and_other_sessions_go_on(idle):
    idle.start(*SMALL)
    bystander = idle.submit("until [ -e go ]; do sleep 0.2; done; echo unharmed", "s2")
    for limit, commands in GREEDY.items():
        for command in commands:
            result = idle.do(f"echo begun; {command}")
            assert (result.state, result.output[:5]) == ("stopped", "begun"), command
            assert f"(sandbox.{limit})" in result.output, command
    assert idle.ok("echo fine") == "fine\n"
    idle.ok("touch go", "s2")
    assert idle.result(bystander).output == "unharmed\n"


def test_reserved_and_shared_memory_and_the_copy_itself_do_not_count(idle, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "large").write_bytes(os.urandom(12 * 2**20))
    idle.start(*SMALL, "--workspace", tmp_path / "source")
    lines = ["space = mmap.mmap(-1, 2**30)", "held = b'x' * 40 * 2**20", "os.fork(); os.fork()", "time.sleep(0.5)"]
    assert idle.ok(python(*lines, "exit()") + "; truncate -s 1G sparse; head -c 10M large > part; ln part twin") == ""


def test_what_a_job_left_behind_is_stopped_even_by_a_later_daemon_and_the_next_job_is_told(idle, nap):
    idle.start(*SMALL)
    seconds = nap()
    idle.ok(f"sleep {seconds} & (until [ -e go ]; do sleep 0.1; done; setsid {hog(200)}) &")
    idle.kill()
    idle.start(*SMALL)
    (idle.workspace() / "go").touch()
    eventually(lambda: not running(seconds))
    assert "(sandbox.memory_mb)" in idle.ok("true")
    assert idle.ok("true") == ""


@every_sandbox
def test_a_session_over_its_disk_limit_can_clean_up_but_not_grow(idle):
    idle.start(*SMALL)
    assert "(sandbox.disk_mb)" in idle.do("head -c 40M /dev/zero > /tmp/file; sleep 30").output
    assert "(sandbox.disk_mb)" in idle.do("head -c 40M /dev/zero > ~/file; sleep 30").output
    assert "Until a command has deleted some" in idle.do("head -c 40M /dev/zero > more").output
    assert (idle.workspace() / "more").stat().st_size <= 2**20
    idle.ok("rm ~/file")
    assert idle.ok("head -c 5M /dev/zero > more") == ""


@pytest.mark.parametrize("kind", ["docker"])
def test_docker_names_the_limit_too(idle):
    idle.start(*SMALL)
    assert "(sandbox.memory_mb)" in idle.do(hog(200)).output
    result = idle.do(GREEDY["processes"][0])
    assert (result.state, "(sandbox.processes)" in result.output) == ("stopped", True)


@contextlib.contextmanager
def on_a_disk_of(idle, megabytes, *options):
    """Starts the daemon. Yields its data folder, as it sees that."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        missing("This test needs a mount namespace: run it on Linux, as root or with user namespaces")
    idle.data.mkdir()
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0"; exec "$@"'
    idle.start("--network", "none", *options, under=[*unshare, "sh", "-ec", mount, idle.data])
    try:
        yield Path(f"/proc/{idle.process.pid}/root{idle.data}")
    finally:
        for session in ("s1", "s2"):  # a supervisor keeps the tmpfs, so deleting the folder outside would not end it
            idle.ok(Release(), session)


@pytest.mark.long
def test_the_machines_disk_keeps_a_reserve(idle):
    with on_a_disk_of(idle, 200):
        result = idle.do("head -c 170M /dev/zero > /tmp/file; sleep 30")
        assert (result.state, "disk was running out of space" in result.output) == ("stopped", True)
        assert idle.ok("head -c 50M /dev/zero > file", "s2") == ""


@pytest.mark.parametrize("limit", ["20", "20480"])
def test_a_job_that_fills_the_disk_at_a_stroke_loses_that_file(idle, limit):
    with on_a_disk_of(idle, 200, "--disk-mb", limit) as data:
        idle.ok("head -c 17M /dev/zero > work")
        job = idle.submit("echo ready; until [ -e ~/go ]; do sleep 0.1; done; rm ~/go; cat /dev/zero > ~/all; sleep 30")
        idle.until_printed(job, "ready")
        idle.process.send_signal(signal.SIGSTOP)  # so that the job is surely the quicker
        (data / "sessions/s1/home/go").touch()
        eventually(lambda: not shutil.disk_usage(data).free)
        idle.process.send_signal(signal.SIGCONT)
        result = idle.result(job)
        assert (result.state, "deleted: home/all" in result.output) == ("stopped", True), result
        assert idle.ok("head -c 5M /dev/zero > file", "s2") == ""
        assert idle.ok("ls; ls ~") == "work\n"


@pytest.mark.long
def test_no_sandbox_is_ended_for_disk_that_others_took(idle):
    with on_a_disk_of(idle, 1000) as data:
        steady = idle.submit("head -c 40M /dev/zero > file; echo written; until [ -e go ]; do sleep 0.1; done")
        idle.until_printed(steady, "written")
        subprocess.run(["fallocate", "-l", "780M", data / "other"], check=True)
        assert idle.ok("head -c 40M /dev/zero > file; sleep 0.3", "s2") == ""
        subprocess.run(["fallocate", "-l", "60M", data / "more"], check=True)
        assert idle.ok("sleep 0.3; touch go") == ""
        assert idle.result(steady).exit_code == 0
        assert "disk was running out" in idle.do("head -c 60M /dev/zero > /tmp/file; sleep 30", "s2").output


@pytest.fixture
def groups(idle):
    """New cgroups below the test's own, for memory and for processes. `under` starts a daemon in them."""
    name = f"test-{secrets.token_hex(4)}"
    made = [own / name for own in map(cgroups._own, cgroups.CONTROLLERS) if own and (own / "tasks").exists()]
    if len(made) < 2 or not all(os.access(group.parent, os.W_OK) for group in made):
        pytest.skip("this test makes cgroups of the first version, which needs root and a machine that has them")
    for group in made:
        group.mkdir()
    yield made
    idle.close()
    for group in (each for top in made for each in (*top.glob("nightdesk-*"), top)):
        eventually(lambda group=group: is_removed(group))


def is_removed(group):
    with contextlib.suppress(OSError):
        group.rmdir()
    return not group.exists()


def under(groups):
    return ["sh", "-ec", 'echo $$ > "$0/cgroup.procs"; echo $$ > "$1/cgroup.procs"; shift; exec "$@"', *groups]


def test_a_delegated_cgroup_holds_the_limits_even_with_no_daemon(idle, groups):
    for group in groups:
        os.setxattr(group, "trusted.delegate", b"1")
    idle.start(*SMALL, under=under(groups))
    result = idle.do(hog(200))
    assert ("HOLDING" in result.output, "(sandbox.memory_mb)" in result.output) == (False, True)
    assert "(sandbox.processes)" in idle.do(GREEDY["processes"][0]).output
    idle.ok(f"(until [ -e go ]; do sleep 0.1; done; {hog(200)}; echo $? > status) &")
    idle.kill()
    (idle.workspace() / "go").touch()
    status = idle.workspace() / "status"
    assert eventually(lambda: status.exists() and status.read_text()) == "137\n"
    idle.start(*SMALL, under=under(groups))
    idle.ok(Release())
    assert not [group for top in groups for group in top.glob("nightdesk-*")]


@pytest.mark.long
def test_sandboxes_that_are_each_within_their_limits_cannot_together_take_all(idle, groups):
    (groups[0] / "memory.limit_in_bytes").write_text(str(400 * 2**20))
    (groups[1] / "pids.max").write_text("200")
    idle.start("--network", "none", under=under(groups))
    largest = idle.submit(hog(190))
    idle.until_printed(largest, "HOLDING")
    idle.ok(f"{hog(115)} &", "s2")
    assert "the machine was running out of memory" in idle.result(largest).output
    assert not list(groups[0].glob("nightdesk-*")), "it was not delegated"
    sleepers = "for n in $(seq {}); do sleep 30 & done; echo all; wait"
    most = idle.submit(sleepers.format(90))
    idle.until_printed(most, "all")
    other = idle.submit(sleepers.format(55), "s3")
    assert "the machine was running out of processes" in idle.result(most).output
    idle.until_printed(other, "Still running")


@pytest.mark.long
def test_a_large_program_may_start_others(idle):
    """For a moment, each new process shows all of its parent's memory as its own."""
    idle.start(*SMALL)
    starts = "subprocess.run('true'); os.waitpid(os.fork() or os._exit(0), 0)"
    lines = ["import subprocess", "held = b'x' * 70 * 2**20", "end = time.time() + 4"]
    assert idle.ok(python(*lines, f"while time.time() < end: {starts}", "exit()")) == ""


@pytest.mark.long
def test_no_sandbox_is_ended_for_memory_that_others_took(idle, groups):
    (groups[0] / "memory.limit_in_bytes").write_text(str(1000 * 2**20))
    idle.start("--network", "none", under=under(groups))
    steady = idle.submit(f"{hog(60)} & until [ -e go ]; do sleep 0.1; done; kill $!")
    idle.until_printed(steady, "HOLDING")
    with subprocess.Popen([*under(groups), "sh", "-c", f"exec {hog(720)}"], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline() == b"HOLDING\n"
            idle.ok(python("held = b'x' * 35 * 2**20", "time.sleep(0.5)", "exit()"), "s2")
            idle.ok("touch go")
            assert idle.result(steady).exit_code == 0
        finally:
            other.kill()
