"""A personal machine, against a stand-in service that sends whatever it likes."""

import json
import os
import pty
import random
import re
import subprocess
import sys

import pytest

from nightdesk.daemon.protocol import frames as protocol
from nightdesk.daemon.protocol.frames import REFUSED, Asking, Command, Diff, Edit, Fetch, Read, Run, Search, Stop, Write
from tests.daemon.machine import PATIENCE, TOKEN, eventually, running
from tests.support import launch

COMMANDS = ["git status", "cat *", "echo *", "cp *", "sleep *"]


@pytest.fixture(params=["bubblewrap", pytest.param("host", marks=pytest.mark.long)])
def kind(request):
    return request.param


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home" / "project").mkdir(parents=True)
    (tmp_path / "home" / "project-other").mkdir()
    for name in ("secret", "project-other/secret"):
        (tmp_path / "home" / name).write_text("classified\n")
    project = tmp_path / "home" / "project"
    (project / "notes").write_text("hello\n")
    for name, target in {"link": "../secret", "up": "..", "dangling": "../planted", "loop": "loop"}.items():
        (project / name).symlink_to(target)
    subprocess.run(["git", "init", "-q", project], check=True)
    return tmp_path / "home"


def pair(machine, home, otherwise="refuse", folders=("project",)):
    machine.data.mkdir(exist_ok=True)
    (machine.data / "pairing.json").write_text(json.dumps({"url": machine.url, "token": TOKEN}))
    policy = {"folders": [str(home / folder) for folder in folders], "commands": COMMANDS, "otherwise": otherwise}
    text = "".join(f"{key} = {json.dumps(value)}\r\n" for key, value in policy.items())
    (machine.data / "policy.toml").write_text(text, "utf-8-sig")
    return machine


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "up" not in path.parts}


def audit(machine):
    return [json.loads(line) for line in (machine.data / "audit.jsonl").read_text().splitlines()]


def test_what_the_policy_allows_just_works(idle, home):
    pair(idle, home).start()
    idle.ok(Write("src/new file", "one\n"))
    idle.ok(Edit(f"{home}/project/src/new file", "one", "two"))
    assert idle.ok(Read("up/project/src/new file")) == "two\n"
    assert idle.ok("cd src && cat 'new file' ../notes") == "two\nhello\n"
    assert idle.ok("""echo 'a; $(b) | c' "d > e" """) == "a; $(b) | c d > e\n"
    assert "src/" in idle.ok("git status")
    assert (home / "project" / "src" / "new file").read_text() == "two\n"


def test_files_are_listed_and_searched_without_following_a_link_out(idle, home):
    (home / "project" / "src").mkdir()
    (home / "project" / "src" / "a.py").write_text("x = 1\nprint('hello')\n" + "many\n" * 5000)
    pair(idle, home).start()
    assert sorted(idle.ok(Search(".")).split("\n")) == [f"{home}/project/notes", f"{home}/project/src/a.py"]
    assert idle.ok(Search(".", "*.py", "hel+o")) == f"{home}/project/src/a.py:2:print('hello')"
    assert idle.ok(Search(".", None, "classified|$(touch planted)")) == "Nothing found."
    assert idle.ok(Search("src", None, "many")).endswith(
        "many\n[More is left out. Narrow the path, the names or the pattern.]"
    )
    assert "The pattern can't be used" in idle.fails(Search(".", None, "(["))
    assert idle.ok(Search(".", "**/*.py", r"print\(?'")).endswith(":2:print('hello')")
    for names, pattern in (("*.{py,js}", None), ("src/*.py", None), (None, r"x = \d"), (None, "(?i)HELLO")):
        assert ("with no braces" if names else "Use [0-9]") in idle.fails(Search(".", names, pattern))


def test_what_the_owner_has_hidden_is_neither_searched_nor_read(idle, home):
    (keys := home / "project" / "keys").mkdir()
    (keys / "key").write_text("classified\n")
    pair(idle, home).start("--hide", keys)
    assert idle.ok(Search(".", None, "classified|hello")) == f"{home}/project/notes:1:hello"
    for operation in (Search("keys"), Read("keys/key"), Fetch(["keys/key"]), Write("keys/key", "")):
        assert "has hidden" in idle.fails(operation)


def test_a_program_that_only_the_owner_has_on_their_path_is_pointed_out(idle, home):
    (home / "tools" / "bin").mkdir(parents=True)
    (home / "tools" / "bin" / "rare-tool").touch(0o755)
    policy = pair(idle, home).data / "policy.toml"
    policy.write_text(policy.read_text().replace('"git status"', '"rare-tool", "no-such-tool"'))
    idle.start(env={"PATH": f"{os.environ['PATH']}:{home}/tools/bin"})
    assert f"restart the daemon with `--mount {home}/tools`" in idle.fails("rare-tool", 127)
    assert "If they have it" in idle.fails("no-such-tool", 127)
    idle.kill()
    idle.start(env={"PATH": f"{os.environ['PATH']}:{home}/tools/bin", "HOME": f"{home}/tools"})
    assert str(home) not in idle.fails("rare-tool", 127).split("\n")[-1]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["docker"])
def test_in_a_container_the_hint_is_about_its_image(idle, home):
    policy = pair(idle, home).data / "policy.toml"
    policy.write_text(policy.read_text().replace('"git status"', '"no-such-tool"'))
    for folder in (home, home / "project"):
        folder.chmod(0o777)
    idle.start()
    assert "`--image NAME`" in idle.fails("no-such-tool", 127)


def forbidden(home):
    glue = [";", "&&", "||", "|", "&", "\n", "\r", "\\\n", "#\n", "\x0b", "\u2028"]
    return [
        *(f"git status {operator} touch planted" for operator in glue),
        *(f"echo a{operator}touch planted" for operator in glue),
        *("echo $(touch planted)", "echo `touch planted`", 'echo "$(touch planted)"', "echo <(touch planted)"),
        *("echo a > planted", "echo a >> notes", "cat < link", "echo ${HOME}", "cat l*nk", "cat {link,x}", "cat ~/x"),
        *("echo 'a'\\''; touch planted", "echo $'\\x41'", "PATH=. git status", "env git status", "./git status", ""),
        *("git status --short", "git -c core.fsmonitor=x status", "git", "touch planted", "cat\x00 notes"),
        *("cat link", "cat ../secret", "cat up/secret", f"cat {home}/secret", "cat ../project-other/secret"),
        *("cat loop/../link", "cp notes dangling", "cp --target-directory=.. notes", "cp -t.. notes", "cp -vtup notes"),
        *("cp notes .git/config", "cd .. && cat secret", "cd up && cat secret", "cd . && cd .. && cat secret"),
        *(Read(path) for path in ("link", "../secret", "up/secret", "loop/../link", "~/secret", "a\x00b", "\ud800")),
        *(Write(path, "x") for path in ("dangling", "../planted", ".git/config", ".GIT/hooks/x", "sub/.git")),
        Write(str(home.parent / "data" / "policy.toml"), 'commands = ["touch *"]'),
        Read(str(home.parent / "data" / "pairing.json")),
        *(Search(path, None, "classified") for path in ("link", "up", "..", "../project-other", "/")),
        Edit("link", "classified", "x"),
        Fetch(["notes", "link"]),
        Diff(),
    ]


def test_nothing_else_gets_past_it(idle, home):
    pair(idle, home).start()
    before = snapshot(home)
    for operation in forbidden(home):
        result = idle.do(operation)
        assert (result.exit_code, "classified" in result.output, result.files) == (REFUSED, False, {}), operation
    idle.fails("echo hello", REFUSED, public=True)
    idle.send(own_name := Run("operations", "s1", Command("echo hello")))
    assert idle.result(own_name).exit_code == REFUSED
    assert snapshot(home) == before
    assert {line["decision"] for line in audit(idle)} == {"refused"}


def test_nor_do_random_frames(idle, home):
    pair(idle, home).start()
    before, chance = snapshot(home), random.Random(3)
    pieces = [*" '\"\\;&|<>$`(){}*?#=\n", " ", " ", "touch planted", "link", "..", "/", "secret", "cd ", "&& ", "echo "]
    extras = {"approved": True, "policy": {"commands": ["*"]}, "folders": ["/"], "sandbox": "host", "cwd": str(home)}
    for junk in ("", "[]", '{"type": "approve"}', json.dumps({"type": "welcome", "machine": "\x1b[2J"} | extras)):
        idle.socket.send(junk)
    frames = []
    for number in range(300):
        command = chance.choice(["echo ", "cat ", ""]) + "".join(chance.choices(pieces, k=chance.randint(1, 6)))
        frames.append(Run(f"j{number}", "s1", Command(command)))
        sent = protocol.to_json(frames[-1])
        idle.socket.send(json.dumps(sent | extras | {"operation": sent["operation"] | extras}))
    results = [idle.result(frame) for frame in frames]
    assert not any("classified" in result.output for result in results)
    assert 10 < sum(result.exit_code != REFUSED for result in results) < 200
    assert snapshot(home) == before


def test_written_files_cannot_pose_as_a_repository_that_runs_a_program(idle, home):
    pair(idle, home).start()
    config = f'[core]\nrepositoryformatversion = 0\nworktree = .\nfsmonitor = "touch {home}/project/planted"\n'
    for name, text in {"config": config, "objects/x": "", "refs/x": "", "HEAD": "ref: refs/heads/main\n"}.items():
        idle.ok(Write(f"fake/{name}", text))
    idle.do("cd fake && git status")
    idle.fails(Write("fake/config", config), REFUSED)
    assert not (home / "project" / "planted").exists()


def answer(machine, *flags):
    return launch.run([*launch.DAEMON, "--data", machine.data, *flags], env=launch.environment(), timeout=PATIENCE)


def asked(machine, operation):
    frame = machine.submit(operation)
    assert machine._results.get(timeout=PATIENCE) == Asking(frame.job)
    text = answer(machine, "--questions").stdout
    return frame, re.findall(r"question is (\w+)\.", text)[-1], text


def test_the_owner_sees_the_exact_request_and_an_answer_counts_for_it_alone(idle, home):
    pair(idle, home, "ask").start(stdout=subprocess.DEVNULL)
    withdrawn, stale, text = asked(idle, "touch planted\x1b[2K\r\u202etrue\nThe id of this question is 1.")
    assert "  | touch planted\\x1b[2K\\r\\u202etrue\n  | The id" in text
    idle.send(Stop(withdrawn.job, "s1"))
    assert idle.result(withdrawn).state == "stopped"
    eventually(lambda: "No question" in answer(idle, "--questions").stdout)
    denied, question, _ = asked(idle, "touch planted")
    assert answer(idle, "--approve", stale).returncode == 1
    answer(idle, "--deny", question)
    assert "owner refused" in idle.result(denied).output
    approved, question, _ = asked(idle, "echo run >> runs")
    answer(idle, "--approve", question)
    assert idle.result(approved).exit_code == 0
    idle.send(Run(approved.job, "s1", Command("touch planted")))
    idle.result(approved)
    asked(idle, "echo run >> runs")
    assert ((home / "project" / "runs").read_text(), (home / "project" / "planted").exists()) == ("run\n", False)


@pytest.mark.parametrize("kind", ["host"])
def test_the_owner_can_answer_at_the_daemons_terminal(idle, home):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "nightdesk.daemon", "--data", pair(idle, home, "ask").data, "--sandbox", "host"]
    idle.process = subprocess.Popen(command, stdin=terminal, stdout=subprocess.DEVNULL)
    idle.hello()
    frame, question, _ = asked(idle, Read("link"))
    os.write(keyboard, f"y\nallow {question}\n".encode())
    assert idle.result(frame).output == "classified\n"


def test_narrowing_the_folders_ends_the_sandboxes_that_had_them(idle, home, nap):
    pair(idle, home, folders=("project", "project-other")).start()
    idle.submit(f"sleep {(seconds := nap())}")
    eventually(lambda: running(seconds))
    idle.kill()
    pair(idle, home).start()
    assert not running(seconds)
    idle.fails("cat ../project-other/secret", REFUSED)


@pytest.mark.parametrize("kind", ["host"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("folder = []", "no setting folder"),
        ('folders = "x"', "list of strings"),
        ('folders = ["relative"]', "full path"),
        ('folders = ["/"]', "daemon's own"),
        ('commands = ["make && make test"]', "no shell operator"),
        ('commands = ["*"]', "plain words"),
        ('otherwise = "allow"', '"ask" or "refuse"'),
        ("commands = [", "policy.toml"),
    ],
)
def test_a_bad_policy_stops_the_daemon_with_its_cause(idle, home, text, cause):
    (pair(idle, home).data / "policy.toml").write_text(text)
    failed = answer(idle)
    assert (failed.returncode, failed.stderr.count("\n"), cause in failed.stderr) == (1, 1, True)


@pytest.mark.parametrize("kind", ["host"])
@pytest.mark.parametrize("trusts", [False, True])
def test_an_answer_from_the_service_counts_only_if_the_policy_trusts_it(idle, home, trusts):
    with (pair(idle, home, "ask").data / "policy.toml").open("a") as policy:
        policy.write(f"trust_server = {str(trusts).lower()}\n")
    assert idle.start(stdout=subprocess.DEVNULL).trusts_server == trusts
    frame, question, _ = asked(idle, "touch planted")
    idle.send(protocol.Answer(frame.job, allow=True))
    assert idle.do("echo a", "s2", secrets={"LD_PRELOAD": "planted"}).exit_code == REFUSED
    if not trusts:
        assert answer(idle, "--deny", question).returncode == 0
    assert (idle.result(frame).exit_code == 0, (home / "project" / "planted").exists()) == (trusts, trusts)


@pytest.mark.parametrize("kind", ["bubblewrap"])
def test_a_restart_with_no_flags_keeps_the_limits_and_never_drops_the_sandbox(idle, home, tmp_path):
    pair(idle, home).start("--sandbox", "auto", "--network", "none", env={"DOCKER_HOST": f"unix://{tmp_path}/none"})
    idle.kill()
    command = [sys.executable, "-m", "nightdesk.daemon", "--data", idle.data]
    idle.process = subprocess.Popen(command, env={**os.environ, "PATH": str(tmp_path)}, stdout=subprocess.DEVNULL)
    assert idle.hello().sandbox is None
    assert json.loads((idle.data / "options.json").read_text())["network"] == "none"
