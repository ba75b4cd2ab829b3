"""The mind's repository, on real git: what it holds, and what a merge may touch."""

import io
import tarfile

import pytest

from nightdesk.router.agent_files.proposals import copies, repository
from nightdesk.router.agent_files.proposals.repository import Content
from nightdesk.shared.base.errors import ServiceJobError

NEW = Content(b"new\r\n", False)


@pytest.fixture
def history(tmp_path):
    for path in ("rules/a.toml", "rules/b.toml", "skills/old/SKILL.md", "api_token", "nightdesk.toml", "other/key"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("old\n")
    with repository.opened(tmp_path) as opened:
        yield opened


def branch(history, changes):
    return history.branch("proposals/one", history.record()[0], changes, "A change")[0]


def test_it_holds_the_four_folders_and_follows_no_link(history, tmp_path):
    (tmp_path / "rules/token").symlink_to(tmp_path / "api_token")
    (tmp_path / "skills/linked").symlink_to(tmp_path / "other")
    (tmp_path / "prompts").symlink_to(tmp_path / "other")
    head, files = history.record()
    assert sorted(files) == ["rules/a.toml", "rules/b.toml", "skills/old/SKILL.md"]
    assert history.record()[0] == head
    assert copies.unpack(copies.pack(head, files)) == (head, files)
    for path in ("rules/token", "skills/linked/key", "prompts/new.md", "rules/a.toml/x", "skills/old"):
        with pytest.raises(ServiceJobError, match=f"Conflict in {path}"):
            branch(history, {path: NEW})


def test_a_merge_keeps_the_operators_edits_and_is_safe_to_repeat(history, tmp_path):
    changes = {"rules/a.toml": NEW, "skills/old/SKILL.md": None, "thinkers/näw/step": Content(b"", True)}
    commit = branch(history, changes)
    assert (tmp_path / "rules/a.toml").read_text() == "old\n"
    (tmp_path / "rules/b.toml").write_text("mine")
    (tmp_path / "rules/a.toml").write_bytes(NEW.data)  # as if a crash had cut the merge short
    history.merge(commit, "Merge")
    assert history.contains(commit)
    assert history.record()[1] == {
        "rules/a.toml": NEW,
        "rules/b.toml": Content(b"mine", False),
        "thinkers/näw/step": Content(b"", True),
    }
    assert not list((tmp_path / "skills").iterdir())
    (tmp_path / "rules/a.toml").write_text("undone")
    history.merge(commit, "Merge")
    assert (tmp_path / "rules/a.toml").read_text() == "undone"


def test_a_merge_takes_the_approved_commit_wherever_its_branch_has_gone(history, tmp_path):
    approved = branch(history, {"rules/a.toml": NEW})
    branch(history, {"rules/a.toml": Content(b"later", False)})
    history.merge(approved, "Merge")
    assert (tmp_path / "rules/a.toml").read_bytes() == NEW.data


@pytest.mark.parametrize("change", [NEW, None])
def test_a_conflict_in_one_file_changes_none(history, tmp_path, change):
    commit = branch(history, {"rules/a.toml": NEW, "rules/b.toml": change})
    (tmp_path / "rules/b.toml").write_text("mine")
    with pytest.raises(ServiceJobError, match=r"Conflict in rules/b\.toml:"):
        history.merge(commit, "Merge")
    assert [file.read_text() for file in sorted((tmp_path / "rules").iterdir())] == ["old\n", "mine"]


def test_a_stale_copy_cannot_undo_an_edit(history, tmp_path):
    base, _ = history.record()
    (tmp_path / "rules/a.toml").write_text("mine")
    with pytest.raises(ServiceJobError, match="Conflict"):
        history.branch("proposals/one", base, {"rules/a.toml": NEW}, "A change")


@pytest.mark.parametrize(
    "path",
    ["api_token", "rules", "rules/../api_token", "/rules/a", "mind.git/hooks/x", "skills/a/.git/config", "rules/a\nb"],
)
def test_no_other_path_can_be_proposed(path):
    with pytest.raises(ServiceJobError, match="can't be proposed"):
        copies.texts({path: NEW})


@pytest.mark.parametrize("data", [b"\xff", b"a\0", b"a\x1b[2K", b"a\rb", "a\u202e".encode()])
def test_what_a_diff_would_hide_cannot_be_proposed(data):
    with pytest.raises(ServiceJobError, match=r"not UTF-8|control characters"):
        copies.texts({"skills/a/SKILL.md": Content(data, False)})


def test_text_as_people_save_it_can_be_proposed():
    text = "\ufeff# 배포\r\n\tcafé\r\n"
    assert copies.texts({"skills/배포/SKILL.md": Content(text.encode(), False)}) == {"skills/배포/SKILL.md": text}


def test_a_link_in_a_copy_is_refused():
    link, packed = tarfile.TarInfo("./rules/a.toml"), io.BytesIO()
    link.type, link.linkname = tarfile.SYMTYPE, "../api_token"
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(link)
    with pytest.raises(ServiceJobError, match="is a link"):
        copies.unpack(packed.getvalue())
