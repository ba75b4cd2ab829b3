"""Real psql, redis-cli and ssh reach the servers that the operator grants, from the granted spaces alone."""

import getpass
import os
import subprocess
from contextlib import closing, suppress
from socket import create_connection
from urllib.parse import urlsplit

import pytest

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import main as settings_file
from tests.router.service_jobs.mirrors.stories import need, work
from tests.support.programs import Redis, free_port
from tests.support.service import eventually


@pytest.fixture
def redis_port():
    server = Redis()
    yield urlsplit(server.url).port
    server.stop()


@pytest.fixture
def sshd(tmp_path):
    """Its port, and a key that it accepts for one command only."""
    port, program = free_port(), need("sshd", "openssh-server")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    options = [f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={tmp_path}/user.pub", "ForceCommand=wc -c"]
    options += [f"HostKey={tmp_path}/host", "StrictModes=no", "PidFile=none", "PasswordAuthentication=no", "UsePAM=yes"]
    process = subprocess.Popen([program, "-D", "-f", os.devnull, *(f"-o{option}" for option in options)])

    def answers():
        with suppress(OSError), closing(create_connection(("127.0.0.1", port))):
            return True

    eventually(answers)
    yield port, (tmp_path / "user").read_text()
    process.kill()
    process.wait()


def test_granted_servers_are_reached_from_their_spaces_alone(
    new_service, own_model, postgres, redis_port, sshd, sandbox_kind
):
    if sandbox_kind == "host":
        pytest.skip("without a sandbox, commands have the machine's own network")
    database, (ssh_port, key) = urlsplit(postgres.new_database()), sshd
    granted = f"""[
        {{"to": "127.0.0.1:{database.port}", "port": 15432}},
        {{"to": "localhost:{ssh_port}", "port": 2222}},
        {{"to": "127.0.0.1:{redis_port}", "port": 16379, "spaces": ["private:member-1"]}},
        {{"to": "127.0.0.1:{(closed := free_port())}", "port": 1999}}
    ]"""
    psql = f"psql -At postgresql://nightdesk@127.0.0.1:15432{database.path} -c 'select 6 * 7'"
    ssh = f"ssh -q -i ~/key -o StrictHostKeyChecking=no -p 2222 {getpass.getuser()}@127.0.0.1"
    ping = "redis-cli -p 16379 ping"
    through_proxy = f"no_proxy= NO_PROXY= curl -sp http://127.0.0.1:{redis_port}"
    with new_service(sandbox__kind=sandbox_kind, sandbox__tcp=granted, sandbox__network="internet") as service:
        uploaded = f"umask 077; echo '{key}' >~/key; head -c 5000000 /dev/zero | {ssh}"
        team = work(service, own_model, psql, uploaded, ping, through_proxy, "redis-cli -p 1999 ping")
        assert team[:2] == ["42", "5000000"]
        assert "Connection refused" in team[2]
        assert "is a loopback address" in team[3]
        assert f"can't reach 127.0.0.1:{closed}: Connection refused" in team[4]
        assert f"localhost:{ssh_port} at 127.0.0.1:2222" in team.opening
        assert "16379" not in team.opening
        private = work(service, own_model, psql, ping, space="private:member-1")
        assert ("Connection refused" in private[0], private[1]) == (True, "PONG")
        public = work(service, own_model, psql, ping, space="public:forum")
        assert ["Connection refused" in said for said in public] == [True, True]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ('{to = "db.example", port = 15432}', "HOST:PORT"),
        ('{to = "db.example:5432", port = 15432, spaces = ["public:forum"]}', "team or a private space"),
        ('{to = "a.example:5432", port = 15432}, {to = "b.example:5432", port = 15432}', "of its own"),
    ],
)
def test_a_wrong_grant_is_refused(tmp_path, entries, cause):
    (tmp_path / "nightdesk.toml").write_text(f"[sandbox]\ntcp = [{entries}]\n")
    with pytest.raises(UserError, match=cause):
        settings_file.load(tmp_path, warn=print)
