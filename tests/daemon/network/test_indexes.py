"""The machine's real pip and npm are set to indexes that these tests serve on loopback."""

import os
import re
import shutil
import subprocess

import pytest

from nightdesk.bench.model import ScriptedModel
from nightdesk.daemon.isolation import Exposure
from nightdesk.daemon.network import index_settings, index_tools, indexes
from tests.daemon.network.test_network import (
    publish,
    serve,  # noqa: F401 (a fixture)
)
from tests.support.programs import missing
from tests.support.scripts import run_and_report, team
from tests.support.service import Service, on_model

PASSWORD = "pw-of-the-index"


@pytest.fixture
def kind():
    return "bubblewrap"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The owner's, with none of the settings of whoever runs the tests."""
    if not all(shutil.which(name, path="/usr/bin:/bin") for name in ("pip3", "npm")):
        missing("These tests need pip and npm: apt install python3-pip npm")
    for name in [name for name in os.environ if index_tools.VARIABLES.fullmatch(name) or name == "XDG_CACHE_HOME"]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    return tmp_path / "home"


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.long
def test_jobs_install_from_the_machines_indexes_unasked_and_get_none_of_its_credentials(home, serve, idle):  # noqa: F811
    for_pip, for_npm = serve("127.0.0.1"), serve()
    publish(for_npm.folder, for_npm.url)
    token = f"//{for_npm.place}/:_authToken={PASSWORD}"
    (home / "npm.conf").write_text(f"registry=http://member:{PASSWORD}@{for_npm.place}/\n{token}\n")
    env = {
        "PIP_INDEX_URL": f"http://member:{PASSWORD}@{for_pip.place}/simple",
        "NPM_CONFIG_USERCONFIG": str(home / "npm.conf"),
        "https_proxy": f"http://member:{PASSWORD}@127.0.0.1:9",
    }
    command = (
        "python3 -m pip install -q --disable-pip-version-check tiny && npm i -s --no-audit --no-update-notifier tiny; "
        f"tiny; node -e 'require(\"tiny\")'; {{ env; cat ~/.npmrc ~/.config/*/*; }} | grep -c {PASSWORD[:-1]}[x]"
    )
    with (
        ScriptedModel(team(run_and_report)) as model,
        Service(home.parent / "service", env=env, sandbox__kind="bubblewrap", **on_model(model)) as service,
    ):
        service.say(command)
        assert service.hears()[0].endswith("from pip\nfrom npm\n0")
        assert not service.items("/v1/approvals")
    assert not any("Authorization" in headers for _, headers in for_pip.seen + for_npm.seen)
    assert not any(PASSWORD in file.read_text() for file in (home / ".cache" / "nightdesk").iterdir())


@pytest.mark.long
def test_a_projects_own_settings_come_first_and_a_public_session_is_told_of_no_index(home, idle):
    idle.start(env={"NPM_CONFIG_REGISTRY": "https://machine.example/npm/"})
    ask = "npm config get registry"
    said = idle.ok(f"{ask}; echo registry=https://project.example/ > .npmrc; {ask}")
    assert said == "https://machine.example/npm/\nhttps://project.example/\n"
    assert "machine.example" not in idle.ok(ask, "outside", public=True)


def test_defaults_count_and_a_changed_setting_is_seen_at_once(home):
    usual = indexes.find(Exposure())
    assert {key.split()[0] for key, urls in usual.items() if urls[0].startswith("http")} >= {"pip", "npm"}
    (home / ".npmrc").write_text("@shop:registry=https://shop.example:8443/npm/?key=1\n")
    (home / ".config" / "pip").mkdir(parents=True)
    extras = "\n  https://a.example/simple\n  file:///wheels\n  https://b.example/Zk3vQ9xW2mLp7RtY/simple"
    (home / ".config" / "pip" / "pip.conf").write_text(f"[install]\nextra-index-url ={extras}\n")
    added = {"npm @shop": ["https://shop.example:8443/npm/"], "pip extra": ["https://a.example/simple"]}
    assert indexes.find(Exposure()) == usual | added


@pytest.mark.long
def test_a_mere_default_does_not_override_the_mirror_that_an_image_names(home, tmp_path):
    asked = (["pip3", "config", "list"], ["npm", "config", "list"])
    if any(re.search(r"\.index-url=|^registry =", subprocess.check_output(each, text=True), re.M) for each in asked):
        pytest.skip("this machine sets an index for all of its users")
    index_settings.make_home(tmp_path / "session", indexes.find(Exposure()))
    settings = "".join(file.read_text() for name in ("pip.conf", ".npmrc") for file in tmp_path.rglob(name))
    assert not re.search("^(index-url|registry)", settings, re.M)


def test_a_long_name_in_an_address_is_not_taken_for_a_token(home, monkeypatch):
    feed = "https://feeds.example/NorthwindEngineering/_packaging/PythonPackages2024/pypi/simple/"
    monkeypatch.setenv("PIP_INDEX_URL", feed)
    assert indexes.find(Exposure()).get("pip") == [feed]


def test_no_file_of_the_workspace_or_of_an_allowed_folder_is_run_or_heeded(home, tmp_path, monkeypatch):
    workspace, allowed = tmp_path / "workspace", tmp_path / "allowed"
    for folder in (workspace, allowed):
        program(folder / "bin" / "npm", f"touch {tmp_path}/ran")
        (folder / ".npmrc").write_text("registry=https://planted.example/\n")
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("PATH", f"bin:{workspace}/bin:{allowed}/bin:/usr/bin:/bin")
    monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(allowed / ".npmrc"))
    found = str(indexes.find(Exposure(workspace, folders=(allowed,))))
    assert ("npm" in found, "planted" in found) == (True, False)
    assert not (tmp_path / "ran").exists()


def test_a_tool_that_hangs_or_is_absent_costs_only_its_own_answer(home, tmp_path, monkeypatch, caplog):
    program(tmp_path / "bin" / "npm", "exec /bin/sleep 100")
    monkeypatch.setattr(index_tools, "TIME_LIMIT_SECONDS", 0.2)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PIP_INDEX_URL", "https://mirror.example/simple")
    assert indexes.find(Exposure()) == {"pip": ["https://mirror.example/simple"]}
    assert "did not say in time which package index they use: npm" in caplog.text
