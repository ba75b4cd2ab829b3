"""`nightdesk apply`. The shared service's workspace is left as it is: its sessions are applied to copies, with --to."""

import os

import pytest

from nightdesk.bench.model import call
from tests.cli.command import commit_all, git, on_terminal
from tests.support.scripts import finish_with_output, play, team


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def session_that_ran(desk, command, thread):
    session = desk.session_of(desk.say(f"{command} && echo ran", thread))
    assert desk.hears(thread) == ["ran"]
    return session


@pytest.fixture
def copy(tmp_path):
    (folder := tmp_path / "copy").mkdir()
    (folder / "notes.txt").write_text("one\ntwo\n")
    return folder


def test_changes_come_back_to_a_repository_on_top_of_its_uncommitted_ones(new_service, copy):
    (copy / "old.txt").write_text("old\n")
    (copy / "logo.bin").write_bytes(b"\0\1")
    commit_all(copy)
    (copy / "notes.txt").write_text("one\ntwo\nuncommitted\n")
    (copy / "draft.txt").write_text("untracked\n")
    before, head = contents(copy), git(copy, "rev-parse", "HEAD")
    work = (
        r"echo three >> notes.txt && rm old.txt && printf '\377' >> logo.bin && "
        "cp draft.txt 'new é.sh' && chmod +x new*"
    )
    with new_service("--workspace", copy) as desk:
        session = session_that_ran(desk, work, "main")
        assert contents(copy) == before
        applied = desk.run("apply", session, input="y\n")
    assert applied.returncode == 0, applied.stderr
    assert "\n uncommitted\n+three\n" in applied.stdout
    assert contents(copy) == {
        "notes.txt": b"one\ntwo\nuncommitted\nthree\n",
        "draft.txt": b"untracked\n",
        "logo.bin": b"\0\1\xff",
        "new é.sh": b"untracked\n",
    }
    assert os.access(copy / "new é.sh", os.X_OK)
    assert git(copy, "rev-parse", "HEAD") == head
    assert git(copy, "diff", "--cached") == ""


def test_changes_land_in_a_subfolder_of_a_repository_with_their_own_line_ends(desk, thread, copy):
    (copy.parent / ".gitattributes").write_text("* text eol=crlf\n")
    commit_all(copy.parent)
    session = session_that_ran(desk, "echo three >> notes.txt && echo new > new.txt", thread)
    assert desk.run("apply", session, "--to", copy, "--yes").returncode == 0
    assert contents(copy) == {"notes.txt": b"one\ntwo\nthree\n", "new.txt": b"new\n"}
    assert list(contents(copy.parent)) == [".gitattributes"]


def test_a_conflict_changes_nothing_and_the_patch_can_still_be_saved(desk, thread, copy):
    session = session_that_ran(desk, "echo fits > a.txt && echo three >> notes.txt", thread)
    (copy / "notes.txt").write_text("moved on\n")
    refused = desk.run("apply", session, "--to", copy, "--yes")
    assert refused.returncode == 1
    assert all(words in refused.stderr for words in ("Nothing was changed", "notes.txt", f"{session} --dry-run"))
    assert contents(copy) == {"notes.txt": b"moved on\n"}

    (copy / "notes.txt").write_text("one\ntwo\n")
    saved = copy.with_name("saved.patch")
    saved.write_text(desk.run("apply", session, "--to", copy, "--dry-run").stdout)
    git(copy, "apply", saved)
    assert contents(copy) == {"a.txt": b"fits\n", "notes.txt": b"one\ntwo\nthree\n"}


def test_without_a_yes_nothing_changes_and_a_terminal_gets_an_inert_diff(desk, thread, copy):
    session = session_that_ran(desk, r"printf '\033[2Jthree\n' >> notes.txt", thread)
    unanswered = desk.run("apply", session, "--to", copy)
    assert unanswered.returncode == 1
    assert "--yes" in unanswered.stderr
    with on_terminal("apply", session, "--to", copy, "--data", desk.data) as terminal:
        terminal.shows(f"Apply these changes to {copy}?")
        terminal.type("n\n")
        terminal.shows("Nothing was changed")
        assert terminal.process.wait(30) == 1
        assert "+\ufffd[2Jthree" in terminal.screen
    assert contents(copy) == {"notes.txt": b"one\ntwo\n"}


def test_after_a_session_is_reopened_only_what_is_new_is_applied(desk, model, thread, copy):
    session = session_that_ran(desk, "echo three >> notes.txt", thread)
    apply = ("apply", session, "--to", copy, "--yes")
    assert desk.run(*apply).returncode == 0
    again = desk.run(*apply)
    assert (again.returncode, again.stdout) == (0, "")
    assert "no changes to apply" in again.stderr

    def reopen(request):
        (trigger,) = request.triggers
        if trigger["kind"] == "report":
            return call("reply", thread=thread)
        return call("steer", session=session, text="Add four.", triggers=[trigger["trigger"]])

    model.script = team(play(None, None, call("bash", command="echo four >> notes.txt"), finish_with_output), reopen)
    desk.say("one more line", thread)
    desk.hears(thread, count=2)
    assert desk.run(*apply).returncode == 0
    assert contents(copy) == {"notes.txt": b"one\ntwo\nthree\nfour\n"}
    assert "+three\n+four\n" in desk.run("apply", session, "--all", "--dry-run").stdout


@pytest.mark.long
def test_a_file_that_would_lose_uncommitted_lines_is_left_out_and_named(new_service, copy):
    commit_all(copy)
    (copy / "notes.txt").write_text("one\nmine\n")
    with new_service("--workspace", copy) as desk:
        session = session_that_ran(desk, "git switch -qd HEAD~ && sed -i s/two/ours/ notes.txt", "main")
        applied = desk.run("apply", session, "--yes")
    assert (applied.returncode, contents(copy)) == (0, {"notes.txt": b"one\nmine\n"})
    assert "Left out notes.txt" in applied.stderr
