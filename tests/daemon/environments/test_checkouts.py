"""A checked-out repository's environment, as the daemon prepares it."""

import base64

import pytest

from nightdesk.daemon.protocol.frames import Prepare, Stop, Write
from tests.daemon.environments.test_setup import GATED, STAMP, stamp, under_way
from tests.daemon.machine import every_engine, every_kind
from tests.daemon.network.test_network import serve  # noqa: F401 (a fixture)
from tests.support.programs import free_port

CLONE = "git init -q; echo 1 | tee code > lock; git add .; git commit -qm One"
DEVCONTAINER = ".devcontainer/devcontainer.json"


def prepare(text, folder="", file=".nightdesk.toml", project="acme/shop", clone=CLONE):
    return Prepare(project, folder, {file: base64.b64encode(text.encode()).decode()}, "v1", clone)


def told(machine, frame, session="s1", **options):
    """What the Worker hears of it, which the next command prints."""
    assert machine.ok(frame, session, **options) == ""
    return machine.ok("true", session).strip()


@every_engine
@pytest.mark.parametrize("folder", ["", pytest.param("repos/acme/shop", marks=pytest.mark.long)])
def test_the_folder_gets_a_clean_clone_with_what_the_setup_made(machine, folder):
    frame = prepare(f"setup = '{STAMP}; pwd > where; echo 2 > lock'\nvariables.DATA = '$PWD/a b$$'", folder)
    for session in ("s1", "s2"):
        machine.ok(Write("~/notes", "mine\n"), session)
        said = told(machine, frame, session)
        assert ("succeeded" in said, said.endswith("were undone: lock]")) == (True, True)
        assert told(machine, frame, session) == ""
        checks = '[ "$(cat where)/a b\\$" = "$DATA" ] && [ -e .git/nightdesk-prepared ] && git status --short'
        assert machine.ok(f"cd {folder and '~/'}{folder or '.'}; {checks} && cat lock ~/notes", session) == "1\nmine\n"
    assert (stamp(machine, "s1") == stamp(machine, "s2")) == (machine.kind != "host")


def test_nothing_that_a_job_did_reaches_the_setup_and_nothing_of_its_own_is_lost(machine):
    machine.ok("mkdir -p ~/repos/full; echo mine | tee ~/.toolrc ~/repos/full/work; ln -s /usr ~/.nightdesk-staged")
    frame = prepare("setup = 'cat ~/.toolrc > seen; echo theirs > ~/.toolrc'")
    assert "succeeded" in told(machine, frame)
    assert machine.ok("cat seen ~/.toolrc ~/.toolrc.before-setup") == "theirs\nmine\n"
    assert told(machine, prepare("setup = 'touch made'", "repos/full", project="acme/full")) == ""
    assert machine.ok("ls -A ~/repos/full") == "work\n"


def test_a_failed_clone_and_bad_settings_are_told_and_leave_the_folder_empty(machine):
    said = told(machine, prepare("setup = 'true'", clone="touch half; echo no such branch; exit 128"))
    assert ("fetching the default branch failed" in said, "no such branch" in said) == (True, True)
    assert "line 1: 'set_up' is not a setting" in told(machine, prepare("set_up = 'make'", project="acme/other"))
    assert machine.ok("ls -A") == ""
    assert "succeeded" in told(machine, prepare("setup = 'true'"), "s2")


@pytest.mark.long
def test_a_setup_that_was_stopped_with_its_checkout_is_still_told(machine):
    job = machine.submit(frame := prepare(f"setup = '{GATED}'"))
    under_way(machine)
    machine.send(Stop(job.job, job.session))
    assert machine.result(job).state == "stopped"
    assert "was stopped. It will not run again" in told(machine, frame)


@pytest.mark.long
def test_the_clone_has_the_setups_network_and_no_copy_outlasts_a_grant(idle, serve):  # noqa: F811
    server = serve()
    idle.start("--allow-private", server.place)
    frame = prepare(f"setup = '{STAMP}'", clone=f"curl -s {server.url}/hello; {CLONE}")
    told(idle, frame, repositories={"gitea/acme/module": "https://forge.test/acme/module"})
    assert [asked.ground for asked in idle.host_questions] == ["setup"]
    told(idle, frame, "s2")
    assert stamp(idle, "s1") != stamp(idle, "s2")


@every_kind
def test_a_devcontainer_reaches_nothing_of_the_host(idle, tmp_path):
    text = f"""{{
        "initializeCommand": "touch {tmp_path}/reached", "runArgs": ["--privileged"], "mounts": ["source=/,target=/x"],
        "features": {{"ghcr.io/devcontainers/features/node:1": {{}}}},
        "containerEnv": {{"TAKEN": "${{localEnv:OF_THE_HOST}}", "MODE": "${{localEnv:OF_THE_HOST:test}}"}},
        "postCreateCommand": "echo $MODE ${{localEnv:OF_THE_HOST}} > made",
    }}"""
    idle.start(env={"OF_THE_HOST": "private"})
    said = told(idle, prepare(text, file=DEVCONTAINER))
    assert "features (node), initializeCommand, mounts, runArgs, the variable TAKEN." in said
    made = "" if idle.kind == "host" else "test\n"
    assert idle.ok('cat made 2>/dev/null; [ ! -e /x ] && echo "$MODE$TAKEN"') == f"{made}test\n"
    assert not (tmp_path / "reached").exists()


@pytest.mark.parametrize("kind", ["docker"])
def test_the_repositorys_image_serves_the_setup_and_the_session_or_the_worker_hears_why_not(machine):
    api, absent = machine.engine.client.api, f"127.0.0.1:{free_port()}/absent:1"
    container = api.create_container(machine.engine.image, "true")
    image = api.commit(container, changes=["ENV OF_IMAGE=yes"])["Id"]
    api.remove_container(container)
    try:
        job = machine.submit("echo mine > ~/notes; echo begun; sleep 100")
        machine.until_printed(job, "begun")
        assert "was started again" in told(machine, prepare(f"image = '{image}'\nsetup = 'echo $OF_IMAGE > made'"))
        assert machine.result(job).state == "stopped"
        assert machine.ok("cat made ~/notes; echo $OF_IMAGE") == "yes\nmine\nyes\n"
        assert "keeps that of its first" in told(machine, prepare("image = 'other'", "repos/b", project="acme/b"))
        said = told(machine, prepare(f"image = '{absent}'\nsetup = 'echo no$OF_IMAGE > made'"), "s2")
        assert f"The default image is used in place of {absent}: The image {absent} could not be pulled" in said
        assert machine.ok("cat made", "s2") == "no\n"
    finally:
        machine.close()
        api.remove_image(image, force=True)
