import os
import subprocess

import pytest

from nightdesk.daemon.protocol.frames import REFUSED, Diff, Release
from nightdesk.daemon.system import discard
from nightdesk.daemon.workspace import working_copy
from tests.daemon.machine import every_kind, every_sandbox

IDENTITY = {f"GIT_{role}_{part}": "member-1" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
REPOSITORY = """
git init -q -b trunk; mkdir lib
for name in kept edited deleted lib/code tracked.log; do echo "$name" > $name; done
echo '*.log' > .gitignore; git add -f .; git commit -qm first; git checkout -qb topic
"""
PARTIAL_CLONE = """
echo again >> kept; git commit -qam second; git config uploadpack.allowFilter true
git clone -q --filter=blob:none file://$PWD ../partial
"""
only_sandboxed = pytest.mark.parametrize("kind", ["bubblewrap"])


def shell(folder, script, stdin=b""):
    environment = os.environ | IDENTITY | {"GIT_CONFIG_GLOBAL": os.devnull}
    command = ["sh", "-ec", script]
    return subprocess.check_output(command, cwd=folder, env=environment, input=stdin).decode()


def apply(folder, patch):
    # In a repository's subfolder, git would take the paths as relative to its top.
    shell(folder, 'GIT_CEILING_DIRECTORIES="${PWD%/*}" git apply', patch)


def changed(patch):
    return sorted(line.split(b" b/")[-1].decode() for line in patch.splitlines() if line.startswith(b"diff "))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@every_kind
def test_a_repository_is_cloned_with_its_uncommitted_changes(idle, source):
    shell(source, REPOSITORY)
    shell(source, "git remote add origin https://member-1:hunter2@forge.invalid/r; echo hunter2 > debug.log")
    shell(source, "echo more >> edited; rm deleted; echo new > untracked")
    assert idle.start("--workspace", source).workspace == str(source)
    assert idle.ok("git status --short --branch") == "## topic\n"
    assert idle.ok("git show --format= --name-status") == "D\tdeleted\nM\tedited\nA\tuntracked\n"
    assert idle.ok("git remote; git log --format=%s trunk") == "first\n"
    assert idle.ok("grep -r hunter2 .; find . -type f -links +1") == ""
    assert idle.patch() == b""
    idle.ok("echo mine > kept")
    assert idle.ok("cat kept", "s2") == (source / "kept").read_text() == "kept\n"


@pytest.mark.parametrize("ending", ["git checkout -qb other; git add -A; git commit -qm work", "rm -rf .git"])
def test_the_diff_brings_back_the_sessions_changes_only(idle, source, ending):
    shell(source, REPOSITORY + "echo theirs >> edited; echo theirs > untracked; echo '* text' > .gitattributes")
    idle.start("--workspace", source)
    idle.ok(rf"""set -e; echo ours >> edited; echo ours >> tracked.log; rm deleted; chmod +x kept
        printf '\0\377' > binary; printf 'a\r\n' > crlf; ln -s kept link
        echo noise > run.log; mkdir __pycache__; touch __pycache__/x.pyc; {ending}""")
    idle.ok(Release())
    patch = idle.patch()
    assert changed(patch) == ["binary", "crlf", "deleted", "edited", "kept", "link", "tracked.log"]
    apply(source, patch)
    assert (source / "edited").read_text() == "edited\ntheirs\nours\n"
    assert (source / "binary").read_bytes() + (source / "crlf").read_bytes() == b"\0\xffa\r\n"
    assert os.access(source / "kept", os.X_OK)
    assert (source / "link").is_symlink()
    assert not (source / "deleted").exists()


@every_kind
def test_an_empty_workspace_gives_the_files_made_and_diffs_chain(machine):
    machine.ok("git init -q app; git init -q app/inner; echo 1 > app/one; echo 2 > app/inner/two")
    assert changed(machine.patch()) == ["app/inner/two", "app/one"]
    state = machine.ok(Diff())
    assert machine.patch(state) == b""
    machine.ok(Release())
    machine.ok("echo 3 > three")
    assert changed(machine.patch(state)) == ["three"]
    for unknown in ("0" * 40, "--help"):
        assert "not a known state" in machine.fails(Diff(unknown))


@pytest.mark.long
@only_sandboxed
@pytest.mark.parametrize(
    ("setup", "folder", "file", "branch"),
    [
        ("git init -q -b trunk; echo a > new", ".", "new", "trunk"),
        (REPOSITORY + "git checkout -q --detach", ".", "kept", ""),
        (REPOSITORY + "git worktree add -q -b linked ../linked", "../linked", "kept", "linked"),
        (REPOSITORY + "git clone -q --depth 1 file://$PWD ../shallow", "../shallow", "kept", "topic"),
        (REPOSITORY + "git -c protocol.file.allow=always submodule -q add $PWD sub", ".", "sub/kept", "topic"),
        (REPOSITORY + PARTIAL_CLONE, "../partial", "kept", "topic"),
        (REPOSITORY + "mv lib real; ln -s real lib", ".", "real/code", "topic"),
        (REPOSITORY, "lib", "code", None),
        (REPOSITORY + "mkdir out.log; echo a > out.log/file", "out.log", "file", None),
    ],
    ids=["no-commits", "detached", "worktree", "shallow", "submodule", "partial", "relinked", "subfolder", "ignored"],
)
def test_every_shape_of_repository_makes_the_round_trip(idle, source, setup, folder, file, branch):
    shell(source, setup)
    idle.start("--workspace", source / folder)
    if branch is not None:
        assert idle.ok("git status >/dev/null && git branch --show-current").strip() == branch
    before = (source / folder / file).read_text()
    idle.ok(f"echo ours >> {file}")
    patch = idle.patch()
    assert changed(patch) == [file]
    apply(source / folder, patch)
    assert (source / folder / file).read_text() == before + "ours\n"


@only_sandboxed
def test_a_subfolder_gets_the_repositorys_ignore_rules_and_nothing_else_of_it(idle, source):
    shell(source, REPOSITORY + "echo secret > lib/debug.log")
    idle.start("--workspace", source / "lib")
    assert idle.ok("ls -A; echo noise > run.log") == "code\n"
    assert idle.patch() == b""


@only_sandboxed
@pytest.mark.parametrize("setup", ["true", "git init -q"])
def test_a_copy_keeps_symlinks_and_leaves_out_data_folders(idle, source, setup):
    shell(source, f"{setup}; mkdir service; echo key > service/token; echo a > a; ln -s /usr link; mkfifo pipe")
    idle.data = source / "service" / "machine"
    idle.start("--workspace", source, "--hide", source / "service")
    assert idle.ok("ls; readlink link") == "a\nlink\n/usr\n"
    assert idle.patch() == b""


@every_sandbox
def test_a_public_session_gets_nothing_and_a_planted_hook_never_runs(idle, source, tmp_path):
    shell(source, REPOSITORY)
    idle.start("--workspace", source)
    assert idle.ok("ls -A", "outside", public=True) == ""
    idle.ok("git config core.fsmonitor 'touch planted'; git config --global core.fsmonitor 'touch planted'")
    assert idle.patch() == b""
    assert not list(tmp_path.rglob("planted"))


@only_sandboxed
def test_a_failed_copy_says_why_and_is_tried_again(idle, source):
    (source / ".git").write_text("gitdir: absent\n")
    idle.start("--workspace", source)
    assert "not a git repository" in idle.fails("true", REFUSED)
    (source / ".git").rename(source / "file")
    assert idle.ok("ls") == "file\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root daemon changes owners")
def test_a_file_that_goes_while_a_session_changes_owner_stops_nothing(tmp_path, monkeypatch):
    """The daemon deletes an ended job's FIFO while it starts the session's next sandbox."""
    (control := tmp_path / "control").mkdir()
    for name in ("j1.alive", "j1.sh"):
        (control / name).touch()
    chown = os.chown
    monkeypatch.setattr(os, "chown", lambda *given, **more: discard(control / "j1.alive") or chown(*given, **more))
    working_copy.give(tmp_path, 12345, 12345)
    assert {path.stat().st_uid for path in (control, control / "j1.sh")} == {12345}
