import shutil
import subprocess

from nightdesk.daemon.workspace import repository
from tests.daemon.workspace.test_workspace import shell


def test_a_clone_stands_alone_and_holds_nothing_that_no_branch_or_tag_reaches(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    source.mkdir()
    copy.mkdir()
    shell(source, "git init -q; echo amended-away > a; git add a; git commit -qm One; git repack -qad")
    shell(source, "echo committed > a; git commit -qa --amend -m One; git tag -am Tagged v1")
    shell(source, "echo stashed > a; git stash -q; echo staged > a; git add a")
    repository.clone(source, copy)
    shutil.rmtree(source)
    shell(copy, "git fsck; git cat-file -e v1")
    held = subprocess.check_output(["git", "cat-file", "--batch", "--batch-all-objects"], cwd=copy)
    assert [word for word in (b"committed", b"amended-away", b"stashed", b"staged") if word in held] == [b"committed"]
