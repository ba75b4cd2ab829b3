import re
import resource
import signal
import sys

import pytest

from nightdesk.daemon.protocol.frames import REFUSED, Command, Output, Release, Stop
from tests.daemon.machine import eventually, every_kind, every_sandbox, linux_only, running


def detached(seconds):
    return f"(setsid env -i /bin/sh -c '/bin/sleep {seconds} &' >/dev/null 2>&1 &)"


def sleeping(seconds):
    return [process for process in running(seconds) if process.info["cmdline"][0].endswith("sleep")]


@every_kind
def test_a_command_gets_bash_no_input_and_nothing_inherited(idle):
    idle.start(env={"PROVIDER_KEY": "hunter2"})
    result = idle.do("echo out; echo err >&2; [[ -z $(cat) ]] && printf partial; exit 3")
    assert (result.state, result.exit_code, result.output) == ("exited", 3, "out\nerr\npartial")
    environment = idle.ok("env")
    assert "TERM=dumb" in environment
    assert not re.search("hunter2|pool-token", environment)
    assert idle.do("kill -INT $$; echo ignored").signal == signal.SIGINT
    assert idle.errors.read_text() == ""


@every_kind
def test_jobs_share_workspace_and_home_only_within_their_session(machine):
    machine.ok("echo one > file; echo two > ~/file")
    assert machine.ok("cat file ~/file") == "one\ntwo\n"
    assert machine.ok("ls -A . ~ | grep -c file || true", "s2") == "0\n"


def test_bad_commands_are_refused_and_big_or_binary_ones_work(machine):
    assert "NUL" in machine.fails("echo \0", REFUSED)
    assert "surrogate" in machine.fails("echo \ud800", REFUSED)
    assert "timeout" in machine.fails(Command("true", float("nan")), REFUSED)
    assert machine.ok(Command(f"printf %s {'x' * 2**20} | wc -c", float("inf"))).strip() == str(2**20)
    assert machine.ok(r"printf 'a\0b\377c'") == "a\ufffdb\ufffdc"


@linux_only
@every_kind
def test_a_background_child_outlives_its_job_until_stop_or_release(machine, nap):
    first, second = nap(), nap()
    job = machine.submit(f"sleep {first} & seq 2000")
    assert machine.result(job).output.split() == [str(n) for n in range(1, 2001)]
    machine.ok(detached(second))
    eventually(lambda: sleeping(first) and sleeping(second))

    machine.send(Stop(job.job, job.session))
    assert machine.result(job).state == "exited"
    assert not sleeping(first)
    assert sleeping(second)

    waiting = machine.submit("echo kept > file; echo up; sleep 100")
    machine.until_printed(waiting, "up")
    machine.ok(Release())
    assert machine.result(waiting).state == "stopped"
    assert not sleeping(second)
    assert not machine.supervisors()
    assert machine.ok("cat file") == "kept\n"


def test_releasing_an_unused_session_makes_nothing(machine):
    machine.ok(Release())
    assert not list((machine.data / "sessions").iterdir())


@linux_only
@every_kind
def test_stop_ends_the_whole_tree_and_no_other_job(machine, nap):
    grandchild, bystander = nap(), nap()
    machine.submit(f"sleep {bystander}")
    job = machine.submit(f"trap 'echo tidied' TERM; (trap '' TERM; {detached(grandchild)}); sleep 100 & wait")
    eventually(lambda: sleeping(grandchild) and sleeping(bystander))
    machine.send(Stop(job.job, job.session))
    result = machine.result(job)
    assert (result.state, result.output) == ("stopped", "tidied\n")
    assert not sleeping(grandchild)
    assert sleeping(bystander)


@linux_only
@every_kind
def test_a_timeout_ends_the_whole_tree(machine, nap):
    grandchild = nap()
    result = machine.do(Command(f"{detached(grandchild)}; echo begun; sleep 100", 0.7))
    assert (result.state, result.exit_code, result.signal) == ("timed_out", None, signal.SIGTERM)
    assert result.output.startswith("begun\n")
    assert not running(grandchild)


@pytest.mark.parametrize("kind", ["host"])
def test_where_limits_cannot_mark_a_job_stop_still_finds_its_descendants(idle, nap):
    idle.start(preexec_fn=(lambda: resource.setrlimit(10, (99, 99))) if sys.platform == "linux" else None)
    child, bystander = nap(), nap()
    idle.submit(f"sleep {bystander}")
    job = idle.submit(f"(env -i /bin/sleep {child} &); sleep 100")
    eventually(lambda: sleeping(child) and sleeping(bystander))
    idle.send(Stop(job.job, job.session))
    assert idle.result(job).state == "stopped"
    assert not sleeping(child)
    assert sleeping(bystander)


@linux_only
def test_a_job_that_kills_its_group_or_its_parent_harms_no_other(machine, nap):
    bystander, orphan = nap(), nap()
    machine.submit(f"sleep {bystander}")
    assert machine.do("kill 0").signal == signal.SIGTERM
    assert machine.do(f"kill -9 $PPID; sleep {orphan}").state == "unknown"
    assert not sleeping(orphan)
    eventually(lambda: sleeping(bystander))
    assert machine.ok("echo fine") == "fine\n"


@every_sandbox
def test_a_job_that_kills_everything_does_not_wedge_the_session(machine):
    for command in ["kill -9 -1", "pkill bash", "pkill -9 dd; pkill -9 sh"]:
        machine.do(f'[ "$(uname -n)" = sandbox ] && {{ {command}; }}')
        assert machine.ok("echo fine") == "fine\n"


def test_long_output_is_cut_and_can_be_paged_whole(machine):
    expected = "".join(f"é{n}\n" for n in range(1, 9001))
    job = machine.submit("seq 9000 | sed s/^/é/")
    result = machine.result(job)
    head, missing, offset, tail = re.split(r"\n\[(\d+) bytes left out.* offset (\d+)\.\]\n", result.output)
    assert result.truncated
    assert expected.startswith(head)
    assert expected.endswith(tail)
    assert len((head + tail).encode()) + int(missing) == len(expected.encode())
    while offset:
        page, *rest = re.split(r"\n\[\d+ more bytes.* offset (\d+)\.\]$", machine.ok(Output(job.job, int(offset))))
        head, offset = head + page, rest and rest[0]
    assert head == expected
    assert machine.ok(Output(job.job)).endswith("é9000\n")
    assert "no command" in machine.fails(Output(job.job), session="s2")
    assert "no command" in machine.fails(Output("../j1"))


def test_a_partial_line_of_a_running_job_is_readable(machine):
    job = machine.submit("printf 'Continue? '; sleep 100")
    machine.until_printed(job, "Continue? \n[Still running")


@every_kind
def test_endless_output_is_bounded_on_disk_and_not_killed(machine):
    job = machine.submit("echo first; yes | head -c 60000000 && echo last")
    result = machine.result(job)
    assert result.exit_code == 0
    assert result.output.startswith("first\ny\n")
    assert result.output.endswith("y\nlast\n")
    assert sum(path.stat().st_size for path in machine.data.rglob("*") if path.is_file()) < 7 * 2**20
    assert "were not kept" in machine.ok(Output(job.job, 30_000_000))
    assert machine.ok(Output(job.job, 60_000_006)) == "last\n"

    assert machine.do("yes & echo done").exit_code == 0
    machine.ok(Release())
