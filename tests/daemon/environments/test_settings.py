"""What is taken from a .nightdesk.toml or a devcontainer.json. The shell text that results is really run."""

import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightdesk.daemon.protocol.project_files import settings_paths, version
from nightdesk.daemon.workspace.project import Project

TEXT = st.text(st.sampled_from("ab \n\"'\\/*,]}$`!é"), max_size=12)


def devcontainer(values, folder="/workspace"):
    return Project.parse(".devcontainer.json", json.dumps(values).encode(), folder)


def run(project, then="", folder=None):
    script = f"{project.exports}{project.setup or ''}{then}"
    env = {"PATH": "/usr/bin:/bin", "OLD": "old"}
    done = subprocess.run(["/bin/sh", "-c", script], env=env, cwd=folder, capture_output=True, text=True, timeout=20)
    return done.returncode, done.stdout


def test_comments_trailing_commas_and_a_byte_order_mark_are_read():
    text = """// "image": "no"
    { /* a, } */ "image": "a/b:1", // it's "fine"
      "forwardPorts": [1, /* 2 */ ], "postCreateCommand": "echo 'http://x/*y*/,]'", // last
    }"""
    project = Project.parse(".devcontainer.json", text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (project.image, project.note, run(project)) == ("a/b:1", "", (0, "http://x/*y*/,]\n"))


@settings(max_examples=30)
@given(TEXT, TEXT)
def test_text_stays_text(value, argument):
    project = devcontainer({"containerEnv": {"V": value}, "onCreateCommand": ["printf", "%s|", argument]})
    assert run(project, '; printf %s "$V"') == (0, f"{argument}|{value}")


def test_commands_run_in_order_those_of_an_object_together_and_a_failure_ends_them(tmp_path):
    together = {"one": "touch a; until [ -e b ]; do sleep 0.01; done", "two": ["sh", "-c", "touch b; echo two"]}
    commands = {"postCreateCommand": "echo three # last", "updateContentCommand": together}
    assert run(devcontainer(commands | {"onCreateCommand": ["echo", "$OLD", "&&"]}), folder=tmp_path) == (
        0,
        "$OLD &&\ntwo\nthree\n",
    )
    assert run(devcontainer(commands | {"onCreateCommand": {"a": "exit 4", "b": "true", "c": ""}})) == (4, "")


def test_references_are_filled_in_from_the_sandbox_alone(monkeypatch):
    monkeypatch.setenv("OLD", "of the host")
    values = {
        "containerEnv": {"A": "${containerWorkspaceFolder}/${localWorkspaceFolderBasename}", "N": 1, "HOME": "/root"},
        "remoteEnv": {
            "PATH": "/tools",
            "B": "${containerEnv:OLD}+${containerEnv:NONE:it's `a`}+${containerEnv:N}+${localEnv:OLD:a:b}+${other}",
            "C": "${env:OLD}/bin",
            "OLD": None,
        },
    }
    project = devcontainer(values, "/my work/shop")
    expected = "/my work/shop/shop|old+it's `a`+1+a:b+${other}||/tools:/usr/bin:/bin|unset\n"
    assert run(project, 'echo "$A|$B|$C$HOME|$PATH|${OLD-unset}"') == (0, expected)
    assert project.note.endswith(": the variable C, the variable HOME.")


def test_a_build_and_compose_are_named_as_left_out():
    project = devcontainer({"build": {"dockerfile": "Dockerfile"}, "dockerComposeFile": ["a.yml"], "features": {}})
    assert project.note == "Left out of devcontainer.json: the Dockerfile build, Compose and its services."


def test_the_first_of_the_places_counts_and_a_bad_devcontainer_only_leaves_a_note(tmp_path):
    places = [".devcontainer/b/devcontainer.json", ".devcontainer.json", ".devcontainer/devcontainer.json"]
    for number, place in enumerate(places):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / place).write_text(f'{{"image": "i{number}"}}')
        assert Project.read(tmp_path, ()).image == f"i{number}"
    (tmp_path / places[-1]).write_text('{\n/*\n*/ "image" "x"}')
    assert "can't be used, so nothing of it applies: line 3" in Project.read(tmp_path, ()).note
    assert settings_paths([*places, ".nightdesk.toml"]) == [".nightdesk.toml"]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("json", "[]", "one object"),
        ("json", "[" * 60000, "nested too deeply"),
        ("json", '"' + '\\"' * 30000, "not valid JSON"),
        ("json", '{"postCreateCommand": 3}', "postCreateCommand must be"),
        ("json", '{"postCreateCommand": "\\u0000"}', "NUL"),
        ("json", '{"image": "--privileged"}', "not the name of an image"),
        ("json", '{"remoteEnv": ["A"]}', "remoteEnv must be"),
        ("toml", "services = ['mysql']", "needs a command and a port"),
        ("toml", "services = 'redis'", "must be a list"),
        ("toml", "[services.a]\ncommand = 'a'\nport = 80", "needs a port from 1024"),
        ("toml", "[services.'../a']", "a service's name"),
        ("toml", "[services.redis]\nimage = 'redis'", "line 2: 'image' is not a setting of a service"),
        ("toml", "[services.redis]\nport = 5432\n[services.postgres]", "the same port"),
        ("toml", "[variables]\nA = 1", "line 2: A must be a string"),
        ("toml", "[variables]\n'a;b' = ''", "not a variable"),
        ("toml", "[variables]\nsetup = 'make'", "must stand above"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_settings_name_their_cause(file, text, cause):
    with pytest.raises(ValueError, match=cause):
        Project.parse({"json": ".devcontainer.json", "toml": ".nightdesk.toml"}[file], text.encode())


def test_only_lock_files_and_what_the_settings_name_make_a_new_version():
    inputs = ["uv.lock", "web/pnpm-lock.yaml", "requirements/dev.txt", "go.sum", "Makefile", "ci/a.sh", "schema.sql"]
    blobs = dict.fromkeys([*inputs, "src/clock.py", "README.md", "ci/b.sh", "docs/Makefile"], "1")
    text = '"make deps && psql <${containerWorkspaceFolder}/schema.sql; cd ci; ./a.sh"'
    assert [path for path in blobs if version(blobs | {path: "2"}, text) != version(blobs, text)] == inputs
