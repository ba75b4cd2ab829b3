import sys

import pytest

from nightdesk.daemon.protocol.frames import Edit, Fetch, Output, Read, Release, Write
from tests.daemon.machine import PODMAN, TOKEN


@pytest.fixture(params=["docker", "bubblewrap"])
def kind(request):
    return request.param


on_podman_too = pytest.mark.parametrize("kind", ["docker", PODMAN, "bubblewrap"])


@on_podman_too
def test_a_job_finds_no_token_privilege_or_foreign_file(idle, tmp_path):
    machine = idle
    (tmp_path / "config.json").write_text('{"proxies": {"default": {"ftpProxy": "http://member-1:hunter2@proxy"}}}')
    machine.start(env={"PROVIDER_KEY": "hunter2", "DOCKER_CONFIG": str(tmp_path)})
    machine.ok("echo private > notes-of-s2; echo private > /tmp/notes-of-s2", "s2")
    seen = machine.ok("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null; true")
    assert "supervisor.sh" in seen
    assert TOKEN not in seen
    assert "hunter2" not in seen
    assert "nightdesk.daemon" not in seen
    assert machine.ok("grep -E 'Cap(Eff|Prm|Bnd)' /proc/self/status | cut -f2 | uniq") == "0" * 16 + "\n"
    assert machine.ok("find /run /tmp /home /workspace -name notes-of-s2 -o -name journal -o -type s") == ""
    machine.fails(f"test -e {tmp_path}")
    for path in ("/etc/shadow", "/etc/ssl/private", "/root"):
        machine.fails(f"test -r {path}")
    for path in ("/usr", "/etc", "/", "/run/session/control", "/run/session/base"):
        machine.fails(f"test -w {path}")
    assert machine.ok("whoami; echo shared > /tmp/file; awk 'BEGIN { print 1 }'") == "worker\n1\n"
    assert machine.ok("cat /tmp/file") == "shared\n"


def test_loopback_is_shared_by_a_session_and_does_not_reach_the_service(idle):
    idle.start(*(["--mount", sys.base_prefix] if idle.kind == "bubblewrap" else []))
    port = idle.url.rpartition(":")[2]
    knock = f"exec 3<>/dev/tcp/localhost/{port}"
    assert "refused" in idle.fails(knock)
    idle.ok(f"python3 -m http.server --bind 127.0.0.1 {port} &")
    idle.ok(f"until ({knock}) 2>/dev/null; do sleep 0.05; done")
    assert "refused" in idle.fails(knock, session="s2")


def test_symlinks_do_not_lead_file_operations_outside(machine, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("hunter2")
    machine.ok(f"ln -s {secret} link")
    for operation in (Read("link"), Fetch(["link"]), Edit("link", "hunter2", "x"), Write("link", "x")):
        assert "hunter2" not in machine.fails(operation)
    assert secret.read_text() == "hunter2"


@on_podman_too
def test_the_daemon_follows_nothing_that_a_job_plants_in_its_spool(machine, tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    job = machine.submit("echo honest")
    machine.result(job)
    log = f"/run/session/spool/{job.job}.0"
    for plant in (f"ln -s {tmp_path}/secret", "mkfifo", "mkdir"):
        machine.ok(f"rm -rf {log}; {plant} {log}")
        assert machine.ok(Output(job.job)) == ""
    machine.ok(f"rmdir {log}; truncate -s 100G {log}")
    assert "more bytes" in machine.ok(Output(job.job, 0))


def test_a_mount_is_read_only_first_on_path_and_hides_data_folders(idle, tmp_path):
    tmp_path.chmod(0o777)  # so that only the mount's being read-only stops a container's user
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "make").write_text("#!/bin/sh\necho our make\n")
    (tmp_path / "bin" / "make").chmod(0o755)
    for name in ("service", "project"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "key").write_text("hunter2")
    idle.data.mkdir()
    idle.start("--mount", tmp_path, "--hide", tmp_path / "service", "--workspace", tmp_path / "project")
    for _ in range(2):
        assert idle.ok("make", public=True) == "our make\n"
        idle.fails(f"touch {tmp_path}/new", public=True)
        assert idle.ok(f"cd {tmp_path}; find data service project -mindepth 1", public=True) == ""
        idle.ok(Release(), public=True)
