"""Granted TCP destinations, as one machine serves them. The server is a real Redis on loopback."""

from urllib.parse import urlsplit

import pytest

from nightdesk.daemon.protocol.frames import Write
from tests.daemon.machine import every_sandbox
from tests.support.programs import Redis

pytestmark = pytest.mark.long

PING = "exec 3<>/dev/tcp/127.0.0.1/16379 && printf 'PING\\r\\n' >&3 && head -n 1 <&3"


@pytest.fixture(scope="module")
def server():
    redis = Redis()
    yield f"127.0.0.1:{urlsplit(redis.url).port}"
    redis.stop()


@every_sandbox
def test_a_grant_outlasts_the_daemon_and_ends_when_it_is_withdrawn(idle, server):
    flags, granted = ("--network=none", f"--allow-tcp={server}"), {server: 16379}
    idle.start(*flags)
    assert "PONG" in idle.ok(PING, forwards=granted)
    waiting = idle.submit(f"echo begun; until [ -e go ] && ({PING}); do sleep 0.2; done", forwards=granted)
    idle.until_printed(waiting, "begun")
    idle.kill()
    idle.start(*flags)
    idle.ok(Write("go", ""))
    assert "PONG" in idle.result(waiting).output
    assert "refused" in idle.fails(PING)
    assert "refused" in idle.fails(PING, session="s2", forwards=granted, public=True)


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_the_service_cannot_grant_what_the_machine_does_not_allow(idle, server):
    idle.start("--allow-private=127.0.0.1")
    result = idle.do(PING, forwards={server: 16379})
    assert "PONG" not in result.output
    assert result.refusals == [f"{server} is granted, but this machine's daemon lacks --allow-tcp {server}"]
