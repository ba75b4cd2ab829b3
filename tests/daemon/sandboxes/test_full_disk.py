"""The daemon's data folder is a small tmpfs, in a mount namespace of the daemon's own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from nightdesk.daemon.protocol.frames import REFUSED, Diff, Edit, Read, Release, Stop, Write
from tests.daemon.machine import eventually, running
from tests.support.programs import missing

pytestmark = pytest.mark.long


class Disk:
    def __init__(self, machine):
        unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
            missing("These tests need a mount namespace: run them on Linux, as root or with user namespaces")
        machine.data.mkdir()
        machine.start(under=[*unshare, "sh", "-ec", 'mount -t tmpfs -o size=4m tmpfs "$0"; exec "$@"', machine.data])
        self.root = Path(f"/proc/{machine.process.pid}/root{machine.data}")

    def fill(self, but=0):
        with (self.root / "filler").open("ab") as filler:
            filler.write(bytes(shutil.disk_usage(self.root).free - but))

    def free(self):
        (self.root / "filler").unlink()


@pytest.fixture
def disk(idle):
    yield Disk(idle)
    for session in ("s1", "s2"):  # a supervisor keeps the tmpfs, so deleting the folder outside would not end it
        idle.ok(Release(), session)


def test_jobs_fail_with_the_cause_and_work_again_once_there_is_space(idle, disk):
    idle.ok("echo kept > file")
    disk.fill()
    for operation in ("touch ran", Write("file", "lost"), Edit("file", "kept", "lost"), Read("file"), Diff()):
        assert "No space left" in idle.fails(operation, REFUSED)
    assert "No space left" in idle.fails("touch ran", REFUSED, session="s2")
    disk.free()
    assert idle.ok("ls; cat file") == "file\nkept\n"
    assert idle.ok("ls", "s2") == ""


def test_a_job_that_fills_the_disk_fails_and_says_that_output_is_missing(idle, disk):
    result = idle.do("head -c 8000000 /dev/zero > big")
    assert (result.state, result.exit_code) == ("exited", 1)
    assert "disk may be full" in result.output
    (disk.root / "sessions/s1/copy/workspace/big").unlink()
    assert idle.ok("echo fine") == "fine\n"


def test_a_job_can_be_stopped_on_a_full_disk_and_no_other_is(idle, disk, nap):
    stopped, bystander = nap(), nap()
    job = idle.submit(f"echo begun; sleep {stopped}")
    idle.submit(f"sleep {bystander}")
    eventually(lambda: running(stopped) and running(bystander))
    disk.fill()
    idle.send(Stop(job.job, job.session))
    assert idle.result(job).state == "stopped"
    assert not running(stopped)
    assert running(bystander)
    disk.free()


def test_a_write_that_does_not_fit_leaves_the_file_as_it_was(idle, disk):
    idle.ok("echo kept > file")
    for path in ("file", "new"):
        disk.fill(but=3 * 2**19)  # room to stage the content, and none for a second copy
        assert "No space left" in idle.fails(Write(path, "x" * 2**20))
        disk.free()
        assert idle.ok("ls; head -c 20 file") == "file\nkept\n"


def test_every_failure_for_want_of_space_names_the_disk(idle, disk):
    named = f"The disk that holds {idle.data}"
    assert named in idle.fails("head -c 8000000 /dev/zero > big")
    assert named in idle.fails("true", REFUSED)
    assert named in idle.fails("true", REFUSED, session="s2")
    (disk.root / "sessions/s1/copy/workspace/big").unlink()
    assert named in idle.fails("said=$(head -c 8000000 /dev/zero 2>&1 > big); rm big; echo $said; exit 1")
    assert idle.fails("echo plain; exit 1") == "plain\n"


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_what_a_session_left_in_tmp_is_freed_when_it_ends(idle, disk):
    for session in ("s1", "s2"):  # the disk holds only one of them
        idle.ok("mkdir /tmp/cache; head -c 3000000 /dev/zero > /tmp/cache/big && chmod 500 /tmp/cache /tmp", session)
        idle.ok(Release(), session)
    assert shutil.disk_usage(disk.root).used < 2**20


@pytest.mark.parametrize("kind", ["host"])
def test_without_a_sandbox_temporary_files_are_freed_too(machine):
    made = Path(machine.ok("mktemp").strip())
    assert made.exists()
    machine.ok(Release())
    assert not made.exists()
