"""Once a result is acknowledged, no file of the daemon's holds a secret."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightdesk.daemon.jobs.logs import secret_logs
from nightdesk.daemon.protocol.frames import Output, Read, Release
from tests.daemon.machine import eventually

SECRET = "k7Qw2ZxR9mTb4VnL8pYc3HdF"
GIVEN = {"secrets": {"TOKEN": SECRET}}


@pytest.fixture
def kind():
    return "bubblewrap"


def holders(machine):
    def holds(path):
        try:
            content = path.read_bytes() if path.is_file() else b""
        except FileNotFoundError:
            return False
        return any(form in content for form in (SECRET[:12].encode(), base64.b64encode(SECRET.encode())))

    return [path for path in machine.data.rglob("*") if holds(path)]


def test_logs_are_masked_in_place_and_the_journal_keeps_no_output(machine):
    command = 'echo "$TOKEN"; printf %s "$TOKEN" | base64; echo "$TOKEN" > file; seq 9000; echo "$TOKEN" last; exit 3'
    job = machine.submit(command, **GIVEN)
    assert machine.result(job).output.startswith(SECRET), "the service masks it, by name"
    assert SECRET in machine.ok(Read("file"))
    machine.ok("rm file", **GIVEN)
    eventually(lambda: not holders(machine))
    assert machine.ok(Output(job.job, 0)).startswith("[secret TOKEN]**********\n[secret TOKEN]")
    assert machine.ok(Output(job.job)).endswith("9000\n[secret TOKEN]********** last\n")
    machine.send(job)
    assert machine.result(job).exit_code == 3


def test_so_is_what_is_printed_across_a_restart_or_after_the_job_has_ended(machine):
    left = machine.submit('(until [ -e later ]; do sleep 0.05; done; echo "late $TOKEN") &', **GIVEN)
    machine.result(left)
    job = machine.submit('echo begun; until [ -e go ]; do sleep 0.05; done; echo "$TOKEN"', **GIVEN)
    machine.until_printed(job, "begun")
    machine.kill()
    machine.start()
    machine.ok("touch go")
    machine.result(job)
    (machine.workspace() / "later").touch()
    machine.until_printed(left, "late [secret TOKEN]")
    eventually(lambda: not holders(machine))


def test_what_an_older_release_left_is_removed(machine):
    job, plain = machine.submit("echo old", **GIVEN), machine.submit("echo kept", "s2")
    result = machine.result(job)
    machine.result(plain)
    machine.ok(Release())
    machine.kill()
    for name in ("secrets-masked", "sessions/s1/masked.json"):
        (machine.data / name).unlink()
    (machine.data / "sessions/s1/spool" / f"{job.job}.0").write_text(SECRET)
    frame = {"type": "result", "job": result.job, "state": "exited", "exit_code": 0, "output": SECRET}
    (machine.data / "journal/done" / job.job).write_text(json.dumps(frame))
    machine.start()
    assert not holders(machine)
    assert "no longer kept" in machine.ok(Output(job.job))
    assert machine.ok(Output(plain.job), "s2") == "kept\n"


@given(st.binary(max_size=20), st.integers(0, 12), st.integers(12, 24), st.sampled_from([b"\n", b"\x1b[01;31m\x1b[K"]))
def test_any_long_piece_is_hidden_even_if_wrapped_or_coloured(before, start, size, gap):
    piece = SECRET.encode()[start : start + size]
    data = before + b" " + piece[:5] + gap + piece[5:] + b" after"
    masked = secret_logs.mask(data, {("TOKEN", SECRET)})
    assert (len(masked), masked[: len(before)], masked[-6:]) == (len(data), before, b" after")
    assert piece[:5] not in masked
    assert piece[5:] not in masked


def test_an_address_loses_its_password_and_keeps_its_host_elsewhere():
    url = f"postgres://shop:{SECRET}@db.corp.example/shop"
    masked = secret_logs.mask(f"{url} {SECRET} db.corp.example/shop".encode(), {("DB", url)})
    assert SECRET.encode() not in masked
    assert masked.endswith(b"* db.corp.example/shop")


def test_a_key_that_comes_with_addresses_is_hidden_by_itself_too():
    key = base64.b64encode(bytes(range(200, 256)) * 3).decode().replace("A", "+")
    account = json.dumps({"private_key": key, "token_uri": "https://login.example/token"})
    masked = secret_logs.mask(f"{key} https://login.example/token".encode(), {("ACCOUNT", account)})
    assert masked == b"[secret ACCOUNT]".ljust(len(key), b"*") + b" https://login.example/token"
