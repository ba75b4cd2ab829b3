"""A workspace's setup, and the copies of its result that sessions start from."""

import base64
import json
import os

import pytest

from nightdesk.daemon.protocol.frames import REFUSED, Command, Read, Release, Remove, Restore, Stop, Write
from tests.daemon.machine import eventually, every_engine, every_kind, every_sandbox, running
from tests.daemon.network.test_network import serve  # noqa: F401 (a fixture)
from tests.daemon.workspace.test_workspace import shell

STAMP = "cat /proc/sys/kernel/random/uuid > ~/stamp"
GATED = f"{STAMP}; touch begun; until [ -e go ]; do sleep 0.02; done; rm begun go; echo finished"


def stamp(machine, session, **options):
    """What tells apart the runs of a setup that has `STAMP`."""
    return machine.ok("cat ~/stamp", session, **options).splitlines()[-1]


def under_way(machine):
    """The workspace of the one setup that waits in `GATED`."""
    (begun,) = eventually(lambda: list(machine.data.glob("*/*/copy/workspace/begun")))
    return begun.parent


def kept(machine):
    return list(machine.data.glob("environments/*"))


def with_constant(tmp_path, module, line):
    (tmp_path / "sitecustomize.py").write_text(f"from nightdesk.daemon.jobs.environments import {module}; {line}")
    return {"PYTHONPATH": str(tmp_path)}


@every_engine
def test_setup_runs_once_before_the_first_command_and_stays_out_of_the_diff(idle, settings):
    lines = ["setup = '''", "echo ran >> ~/count", "mkdir out; touch 'out/[a] *'", 'echo "it\'s $((6 * 7))%s"', "'''"]
    settings.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    idle.start("--workspace", settings.parent)
    idle.ok(Write("early", "written before any command"))
    first, second = idle.submit("ls out"), idle.submit("cat ~/count")
    output = idle.result(first).output
    assert "succeeded" in output
    assert output.endswith("it's 42%s\n[End of setup.]\n[a] *\n")
    assert idle.result(second).output.rpartition("[End of setup.]\n")[2] == "ran\n"  # the first may still have run
    idle.ok(Release())
    assert idle.ok("touch 'out/a b'; cat ~/count") == "ran\n"
    changed = [line.split(b" b/")[-1] for line in idle.patch().splitlines() if line.startswith(b"diff ")]
    assert changed == [b"early", b"out/a b"]


def test_only_the_original_names_the_setup_and_public_sessions_get_none(idle, settings):
    settings.write_text("setup = 'touch original'")
    idle.start("--workspace", settings.parent)
    idle.ok(Write(".nightdesk.toml", "setup = 'touch planted'"))
    idle.ok(Release())
    assert idle.ok("ls").endswith("]\noriginal\n")
    assert idle.ok("ls", "outside", public=True) == ""


def test_a_restored_diff_comes_after_setup_and_may_hold_its_changes(idle, settings):
    (settings.parent / "lock").write_text("old\n")
    (settings.parent / "setup.sh").write_text("echo new > lock; echo original > ~/ran\n")
    settings.write_text("setup = 'sh setup.sh'")
    idle.start("--workspace", settings.parent)
    idle.ok("echo 'echo planted > ~/ran' > setup.sh")
    idle.ok(Restore(base64.b64encode(idle.patch()).decode()), "s2")
    assert idle.ok("cat lock ~/ran setup.sh", "s2").endswith("]\nnew\noriginal\necho planted > ~/ran\n")


@every_sandbox
def test_later_sessions_get_a_copy_with_the_latest_files_and_cannot_change_it(idle, settings):
    source = settings.parent
    settings.write_text(f"setup = '{STAMP}; mkdir deps; echo clean > deps/a; ln deps/a deps/b; ln -s a deps/c'")
    shell(source, "git init -q; mkdir old; echo 1 | tee code > old/gone; git add .; git commit -qm One; git branch b")
    idle.start("--workspace", source)
    first = stamp(idle, "s1")
    idle.ok("echo spoilt | tee deps/a ~/stamp ~/task")
    shell(source, "echo 2 > code; touch -d 2001-01-01 code; git rm -qr old; git commit -qam Two; git branch -qD b")
    idle.ok(Remove([]))
    assert stamp(idle, "s2") == first
    listing = "cat code deps/*; ls -A . ~ | grep -e old -e task -e nightdesk-; git log -1 --format=%s; git branch -l b"
    assert idle.ok(listing, "s2") == "2\nclean\nclean\nclean\nTwo\n"
    assert idle.patch(session="s2") == b""
    idle.ok("[ code -nt deps/a ] && [ .nightdesk.toml -ot deps/a ]", "s2")  # as make would see it
    (original,) = idle.data.glob("environments/*/copy/workspace/deps/a")
    assert not original.samefile(idle.workspace("s2") / "deps" / "a")


@pytest.mark.long
def test_each_space_and_version_of_the_lock_files_has_its_own_setup_and_a_restart_keeps_them(idle, settings):
    source = settings.parent
    settings.write_text("setup = 'sh ./tools/install.sh'")
    shell(source, f"mkdir tools web; echo '{STAMP}' > tools/install.sh; echo 1 > web/package-lock.json")
    idle.start("--workspace", source)
    stamps = [stamp(idle, "s1", space="team"), stamp(idle, "s2", space="private:1")]
    for number, changed in enumerate(("web/package-lock.json", "tools/install.sh", ".nightdesk.toml")):
        shell(source, f"echo >> {changed}")
        stamps.append(stamp(idle, f"changed{number}", space="team"))
    assert len(set(stamps)) == 5
    eventually(lambda: len(list(idle.data.glob("environments/*/kept.json"))) == 5)
    idle.kill()
    idle.start("--workspace", source)
    assert stamp(idle, "s3", space="team") == stamps[-1]


@pytest.mark.long
@every_kind
def test_a_virtualenv_an_editable_install_and_node_modules_serve_each_sessions_own_code(idle, settings):
    script = """
    python3 -m venv --without-pip .venv && echo "$PWD/src" > "$(echo .venv/lib/*/site-packages)/shop.pth"
    printf '#!%s\\nimport shop\\n' "$PWD/.venv/bin/python" > .venv/bin/shop && chmod +x .venv/bin/shop
    npm install --install-links=false --offline --no-audit --no-fund ./tool
    """
    settings.write_text(f"setup = '''{script}'''\n[variables]\nPATH = '$PWD/.venv/bin:$PWD/node_modules/.bin'")
    shell(settings.parent, "mkdir src tool; echo 'print(1)' > src/shop.py; echo {} > package.json")
    (settings.parent / "tool/package.json").write_text('{"name": "tool", "version": "1.0.0", "bin": "main.sh"}')
    (settings.parent / "tool/main.sh").write_text("#!/bin/sh\necho 1\n")
    idle.start("--workspace", settings.parent)
    for session in ("s1", "s2"):
        assert idle.ok("shop; tool", session).endswith("]\n1\n1\n")
        assert idle.ok("sed -i s/1/22/ src/shop.py tool/main.sh; shop; tool", session) == "22\n22\n"


def test_sessions_that_arrive_together_wait_for_one_setup_that_has_no_secret(idle, settings):
    settings.write_text(f"setup = 'env > ~/seen; {GATED}'")
    idle.start("--workspace", settings.parent)
    jobs = [idle.submit("cat ~/stamp # task-7", f"s{n}", secrets={"KEY": "value-7f3a9c1e"}) for n in range(4)]
    gate = under_way(idle)
    eventually(lambda: len(list(idle.data.glob("sessions/*/sandbox.json"))) == 4)
    idle.send(
        Stop(
            (waiter := next(job for job in jobs if job.session not in str(gate.relative_to(idle.data)))).job,
            waiter.session,
        )
    )
    assert idle.result(waiter).state == "stopped"
    (gate / "go").touch()
    assert (
        len({idle.result(job).output.splitlines()[-1] for job in jobs if job != waiter} | {stamp(idle, waiter.session)})
        == 1
    )
    (root,) = kept(idle)
    held = b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())
    assert (b"HOME=" in held, b"value-7f3a9c1e" in held, b"task-7" in held) == (True, False, False)


def test_only_the_setup_has_the_open_network_and_its_hosts_are_reported(idle, settings, serve):  # noqa: F811
    server = serve()
    settings.write_text(f"setup = 'curl -s {server.url}/hello'")
    idle.start("--workspace", settings.parent, "--allow-private", server.place)
    assert idle.ok(f"curl -s {server.url}/hello").count("hello") == 2
    assert [(asked.session, asked.ground) for asked in idle.host_questions] == [("s1", "setup"), ("s1", None)]


@pytest.mark.long
def test_a_failed_setup_tells_why_its_connections_were_refused(idle, settings, serve):  # noqa: F811
    settings.write_text(f"setup = 'curl -sf {serve().url}/hello'")
    idle.start("--workspace", settings.parent)
    assert "is not listed in sandbox.allow_private" in idle.ok("true")


@pytest.mark.long
def test_a_failed_setup_is_shown_once_blocks_nothing_and_is_tried_again_later(idle, settings):
    settings.write_text(f"setup = '{STAMP}; seq 9000; echo no such package >&2; exit 3'")
    idle.start("--workspace", settings.parent)
    output = idle.ok("echo first")
    assert "failed with exit code 3" in output
    assert output.endswith("no such package\n[End of setup.]\nfirst\n")
    assert idle.ok("echo second") == "second\n"
    assert "failed with exit code 3" in idle.ok("true", "s2")
    assert stamp(idle, "s2") == (first := stamp(idle, "s1"))
    (record,) = eventually(lambda: list(idle.data.glob("environments/*/kept.json")))
    idle.kill()
    saved = json.loads(record.read_text())
    record.write_text(json.dumps(saved | {"made": saved["made"] - 601}))
    idle.start("--workspace", settings.parent)
    assert stamp(idle, "s3") != first
    eventually(lambda: not record.parent.exists())


@pytest.mark.long
@every_sandbox
def test_a_crash_in_mid_setup_leaves_nothing_and_the_setup_starts_afresh(idle, settings):
    settings.write_text(f"setup = 'echo ran >> ~/count; {GATED}'")
    idle.start("--workspace", settings.parent)
    job = idle.submit("cat ~/count")
    abandoned = under_way(idle)
    idle.kill()
    idle.start("--workspace", settings.parent)
    eventually(lambda: not kept(idle) and not running(str(abandoned.parent.parent)))
    idle.send(job)
    (under_way(idle) / "go").touch()
    assert idle.result(job).output.endswith("finished\n[End of setup.]\nran\n")


@pytest.mark.parametrize("kind", ["host"])
@pytest.mark.long
def test_without_a_sandbox_setup_runs_in_the_session_and_outlives_the_daemon(idle, settings):
    settings.write_text(f"setup = 'echo ran >> ~/count; {GATED}'")
    idle.start("--workspace", settings.parent)
    job = idle.submit("cat ~/count")
    assert under_way(idle) == idle.workspace()
    idle.kill()
    idle.start("--workspace", settings.parent)
    idle.send(job)
    (idle.workspace() / "go").touch()
    assert idle.result(job).output.endswith("finished\n[End of setup.]\nran\n")


@pytest.mark.long
def test_stopping_the_waiting_command_stops_setup_and_another_session_takes_it_on(idle, settings):
    settings.write_text(f"setup = '{GATED}'")
    idle.start("--workspace", settings.parent)
    job = idle.submit("touch ran")
    abandoned = under_way(idle)
    other = idle.submit("ls ~", "s2")
    idle.send(Stop(job.job, job.session))
    assert idle.result(job).state == "stopped"
    output = idle.ok("ls . ~")
    assert ("was stopped" in output, GATED in output, output.endswith("]\n.:\n\n/home/worker:\n")) == (True,) * 3
    assert not abandoned.exists()
    (under_way(idle) / "go").touch()
    assert idle.result(other).output.endswith("finished\n[End of setup.]\nstamp\n")


@pytest.mark.long
def test_setup_has_a_time_limit_of_its_own(idle, settings, tmp_path):
    settings.write_text("setup = 'touch half; sleep 100'")
    idle.start("--workspace", settings.parent, env=with_constant(tmp_path, "steps", "steps.TIME_LIMIT_SECONDS = 3"))
    output = idle.ok(Command("ls; echo ran", 2))
    assert "was ended after 3 seconds" in output
    assert output.endswith("]\nran\n")
    assert not kept(idle)


@pytest.mark.long
def test_the_least_recently_used_copies_go_when_the_cap_is_passed(idle, settings):
    settings.write_text(f"setup = '{STAMP}; head -c ${{MB:-4}}M /dev/urandom > large'")
    idle.start("--workspace", settings.parent, "--environments-mb", "10")
    first = {space: stamp(idle, f"{space}1", space=space) for space in "ab"}
    assert stamp(idle, "a2", space="a") == first["a"]
    stamp(idle, "c1", space="c")
    assert idle.ok("wc -c < large", "too-large", variables={"MB": "11"}).endswith(f"{11 * 2**20}\n")
    eventually(lambda: sorted(root.stem for root in kept(idle)) == ["a1", "c1"])
    assert stamp(idle, "a3", space="a") == first["a"]
    assert stamp(idle, "b2", space="b") != first["b"]


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_copy_that_fails_is_told_and_leaves_no_part(idle, settings):
    settings.write_text("setup = 'touch ~/small; head -c 2M /dev/urandom > large'")
    workspace = idle.workspace()
    small = f'mkdir -p {workspace} {workspace.with_name("base")}; mount -t tmpfs -o size=1m none {workspace}; exec "$@"'
    idle.start("--workspace", settings.parent)
    idle.ok(Read(settings.name))
    idle.ok(Release())
    idle.kill()
    idle.start("--workspace", settings.parent, under=["unshare", "--mount", "sh", "-ec", small, "sh"])
    output = idle.ok("ls -A . ~ | grep -e small -e large -e staged; echo ran")
    assert ("is missing here" in output, "No space left on device" in output, output[-6:]) == (True, True, "]\nran\n")


@pytest.mark.long
def test_a_session_of_the_last_release_is_set_up_unless_it_was(idle, settings):
    settings.write_text("setup = 'touch made'")
    idle.start("--workspace", settings.parent)
    for session in ("was", "was-not"):
        idle.ok(Read(settings.name), session)
        idle.workspace(session).with_name("project.json").write_text('{"image": null, "setup": "touch made"}')
    (idle.data / "sessions/was/setup.json").write_text('{"deadline": 1, "report": "[Done.]", "told": "j0"}')
    assert idle.ok("ls", "was") == ""
    assert idle.ok("ls", "was-not").endswith("succeeded.]\nmade\n")


def test_bad_settings_name_their_cause_and_are_read_again(idle, settings):
    idle.start("--workspace", settings.parent)
    for content, cause in [
        (b"\nsetup = make\n", "line 2"),
        (b"set_up = 'make'", "'set_up' is not a setting"),
        (b"setup = ['make']", "setup must be a string"),
        (b"image = '../ info'", "not the name of an image"),
        (b"setup = '\xff'", "line 1: this is not UTF-8"),
        (b"#" * 2**17, "64 KiB"),
    ]:
        settings.write_bytes(content)
        output = idle.fails("true", REFUSED)
        assert ".nightdesk.toml" in output
        assert cause in output
    settings.write_text("")
    assert idle.ok("echo fine") == "fine\n"
