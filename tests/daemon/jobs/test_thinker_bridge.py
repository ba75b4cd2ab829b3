"""A thinker's commands reach the service through the daemon, in every kind of sandbox."""

import base64
from importlib.resources import files

from nightdesk.daemon.protocol.frames import Return, Write
from tests.daemon.machine import PATIENCE, every_engine

CLIENT = files("nightdesk.router.agent_files.thinkers").joinpath("client.sh").read_text()
CALL = 'echo input | NIGHTDESK_CONTROL="${0%/*}" bash traj append "two words"'


def next_call(machine):
    call = machine._results.get(timeout=PATIENCE)
    return call, base64.b64decode(call.request)


@every_engine
def test_a_call_is_repeated_over_a_restart_and_answered_but_only_for_a_thinker(machine):
    machine.ok(Write("traj", CLIENT))
    assert machine.fails(CALL) == "traj: this thinker is off\n"

    job = machine.submit(CALL, hatch=True)
    first, request = next_call(machine)
    assert (first.session, request) == ("s1", b"3\0traj\0append\0two words\0")
    machine.kill()
    machine.start()
    while (again := machine._results.get(timeout=PATIENCE)) != first:
        assert again.job != job.job  # a result whose acknowledgement was lost
    machine.send(Return("s1", first.call, 99))
    second, request = next_call(machine)
    assert request.endswith(b"\0<input\n")
    machine.send(Return("s1", second.call, 3, "out\n", "err\n"))
    result = machine.result(job)
    assert (result.exit_code, result.output) == (3, "err\nout\n")
