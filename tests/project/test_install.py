"""Nightdesk runs when installed outside the checkout. Nothing is downloaded: dependencies are this venv's."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from nightdesk.bench.model import ScriptedModel, call
from tests.cli.command import commit_all, git
from tests.support.paths import ROOT
from tests.support.service import environment, eventually

pytestmark = pytest.mark.long


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def only_what_is_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout, since a build writes beside its source and would pack what an earlier one left."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    for name in git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def install(requirement, root):
    """Returns the `nightdesk` command of a new venv."""
    venv, python = root / "venv", root / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=root)
    (packages,) = venv.glob("lib/python*/site-packages")
    # Python reads no .pth file in a folder that a .pth file adds, so the editable install stays out of sight.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # Python's own copy of pip, which runs from its wheel.
    bundled = [Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled"), Path("/usr/share/python-wheels")]
    pip = next(wheel for folder in bundled for wheel in folder.glob("pip-*.whl"))
    offline = ["--isolated", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(python, pip / "pip", "install", *offline, requirement, cwd=root)
    found = run(python, "-c", "import nightdesk; print(*nightdesk.__path__)", cwd=root)
    assert found == f"{packages / 'nightdesk'}\n"
    return venv / "bin/nightdesk"


def test_the_demo_and_a_scene_play_from_the_wheel(source, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("nightdesk-*.whl")
    story = run(command := install(wheel, tmp_path), "demo", cwd=tmp_path)
    assert story.startswith("This demo's model is SCRIPTED")
    assert story.splitlines()[-1].startswith("That was a scripted model.")
    with ScriptedModel(lambda request: call("verdict", state="stuck", reason="It loops.")) as model:
        (tmp_path / "nightdesk.toml").write_text(f'[models]\nrouter = "openai/small"\napi_base = "{model.url}"')
        assert "1/1" in run(command, "eval", "--role=watchdog", "--scene=stuck-1", f"--data={tmp_path}", cwd=tmp_path)


def test_installed_from_a_git_url_it_runs_a_task_and_serves_a_daemon_that_runs(
    source, tmp_path, new_service, sandbox_kind
):
    (script := source / "worker/skills/probe/scripts/run").parent.mkdir(parents=True)
    script.touch(0o755)
    (source / "worker/skills/probe/SKILL.md").write_text("---\nname: probe\ndescription: A probe.\n---\n")
    commit_all(source)
    command = install(f"git+{source.as_uri()}", tmp_path)
    shutil.rmtree(source)
    with new_service(command=[command]) as desk:
        desk.say("echo $((6 * 7))")
        assert "42" in desk.hears()[0]
        assert eventually(lambda: desk.items("/v1/machines"))[0]["sandbox"] == sandbox_kind
        assert {"probe", "review-pull-request"} <= {skill["name"] for skill in desk.get("/v1/skills")["items"]}
        assert next(command.parents[1].glob("lib/*/*/nightdesk/worker/skills/probe/scripts/run")).stat().st_mode & 0o100
        (daemon,) = psutil.Process(desk.process.pid).children()
        assert Path(daemon.cmdline()[0]).parent == command.parent
        (tmp_path / "daemon.pyz").write_bytes(desk.http.get("/machines/daemon.pyz").raise_for_status().content)
    assert "--url" in run(sys.executable, "-I", "-S", "daemon.pyz", "--help", cwd=tmp_path)
