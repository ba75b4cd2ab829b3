import base64

import pytest

from nightdesk.daemon.protocol.frames import REFUSED, Command, Part, Read, Release, Restore, Setup, Stop, Write
from tests.daemon.machine import eventually, every_kind, every_sandbox, running
from tests.daemon.network.test_network import serve  # noqa: F401 (a fixture)
from tests.daemon.workspace.test_workspace import shell

GATED = "echo ran >> ~/count; touch begun; until [ -e go ]; do sleep 0.02; done; echo finished"


@pytest.fixture
def kind():
    return "bubblewrap"


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source" / ".nightdesk.toml"


@every_kind
def test_setup_runs_once_before_the_first_command_and_stays_out_of_the_diff(idle, settings):
    lines = ["setup = '''", "echo ran >> ~/count", "mkdir out; touch 'out/[a] *'", 'echo "it\'s $((6 * 7))%s"', "'''"]
    settings.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    idle.start("--workspace", settings.parent)
    idle.ok(Write("early", "written before any command"))
    first, second = idle.submit("ls out"), idle.submit("cat ~/count")
    output = idle.result(first).output
    assert "succeeded" in output
    assert output.endswith("it's 42%s\n[End of setup.]\n[a] *\n")
    assert idle.result(second).output == "ran\n"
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


def test_in_a_copy_that_an_older_release_let_a_job_change_setup_gets_no_open_network(idle, settings, serve):  # noqa: F811
    server = serve()
    settings.write_text(f"setup = 'curl -s {server.url}/hello'")
    idle.start("--workspace", settings.parent, "--allow-private", server.place)
    idle.ok(Read(".nightdesk.toml"), "old")
    (idle.workspace("old").parent / "untouched").unlink()
    for session in ("old", "new"):
        assert "hello" in idle.ok("true", session)
    assert [(host_question.session, host_question.ground) for host_question in idle.host_questions] == [
        ("old", None),
        ("new", "setup"),
    ]


@every_sandbox
def test_only_the_rehearsal_of_a_checkouts_setup_has_the_open_network(idle, serve, tmp_path):  # noqa: F811
    server, fetch = serve(), "curl -s --proxytunnel {}/hello?{}"
    shell(tmp_path, f"git init -q -b main forge; cd forge; echo '{fetch.format(server.url, 'forge')}' > setup.sh")
    shell(tmp_path / "forge", "git add .; git commit -qm One; tar -cf ../git.tar -C .git .")
    idle.start("--allow-private", server.place)
    idle.ok(Write("~/shop/setup.sh", fetch.format(server.url, "job")))
    idle.ok(Part("j9", 0, base64.b64encode((tmp_path / "git.tar").read_bytes()).decode()))
    settings = base64.b64encode(b"setup = 'sh setup.sh'").decode()
    assert idle.ok(Setup("j9", "acme/shop", "main", "shop", settings)) == "hello\n"
    assert [path for path, _ in server.seen] == ["/hello?forge", "/hello?job"]
    assert [(host_question.session, host_question.ground) for host_question in idle.host_questions] == [
        ("s1", "setup"),
        ("s1", None),
    ]


def test_a_failed_setup_is_shown_once_and_blocks_nothing(idle, settings):
    settings.write_text("setup = 'seq 9000; echo no such package >&2; exit 3'")
    idle.start("--workspace", settings.parent)
    output = idle.ok("echo first")
    assert "failed with exit code 3" in output
    assert output.endswith("no such package\n[End of setup.]\nfirst\n")
    assert idle.ok("echo second") == "second\n"


@every_kind
def test_setup_outlives_the_daemon_and_runs_once(idle, settings):
    settings.write_text(f"setup = '{GATED}'")
    idle.start("--workspace", settings.parent)
    job = idle.submit("cat ~/count")
    eventually((idle.workspace() / "begun").exists)
    idle.kill()
    idle.start("--workspace", settings.parent)
    idle.send(job)
    (idle.workspace() / "go").touch()
    assert idle.result(job).output.endswith("finished\n[End of setup.]\nran\n")


def test_stopping_the_waiting_command_stops_setup_and_the_next_is_told(idle, settings, nap):
    seconds = nap()
    settings.write_text(f"setup = 'touch begun; sleep {seconds}'")
    idle.start("--workspace", settings.parent)
    job = idle.submit("touch ran")
    eventually((idle.workspace() / "begun").exists)
    idle.send(Stop(job.job, job.session))
    assert idle.result(job).state == "stopped"
    output = idle.ok("ls")
    assert "was stopped" in output
    assert output.endswith("\nbegun\n")
    assert not running(seconds)


def test_setup_has_a_time_limit_of_its_own(idle, settings, tmp_path):
    shorten = "import nightdesk.daemon.jobs.project_setup as setup; setup.TIME_LIMIT_SECONDS = 3"
    (tmp_path / "sitecustomize.py").write_text(shorten)
    settings.write_text("setup = 'sleep 100'")
    idle.start("--workspace", settings.parent, env={"PYTHONPATH": str(tmp_path)})
    output = idle.ok(Command("echo ran", 2))
    assert "was ended after 3 seconds" in output
    assert output.endswith("\nran\n")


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
