"""Whatever git features the original uses, its copy is clean and only the Worker's own changes come back."""

import base64
import shutil

import pytest

from nightdesk.daemon.protocol.frames import LEFT_OUT, Diff, Restore
from nightdesk.router.changes.folder import change
from tests.daemon.workspace.test_workspace import changed, shell
from tests.support.programs import missing
from tests.support.services.github_server import GitHubServer

pytestmark = pytest.mark.parametrize("kind", ["bubblewrap"])

# Each leaves `file`, which the feature acts on, and `other`.
BEGIN = "git init -q -b trunk; echo other > other\n"
COMMIT = "\ngit add -A; git commit -qm first\n"
LINES = r"printf 'one\nPLAIN\n' > file"
CRLF = r"printf 'one\r\nPLAIN\r\n' > file"
ROT = "git config filter.rot.clean 'tr A-Za-z N-ZA-Mn-za-m'; git config filter.rot.smudge 'tr A-Za-z N-ZA-Mn-za-m'\n"
FILTER = f"{ROT} echo 'file* filter=rot' > .gitattributes; {LINES} {COMMIT}"
CRYPT = f"git-crypt init 2>&1; echo 'file* filter=git-crypt diff=git-crypt' > .gitattributes; {LINES} {COMMIT}"
LFS = f"git lfs install --skip-repo; git lfs track 'file*'; {LINES} {COMMIT}"
INNER = f"git init -q ../inner; (cd ../inner; {FILTER}); git -c protocol.file.allow=always submodule -q add ../inner"
HIDDEN = ("skip-worktree", "assume-unchanged")  # git leaves such a file alone
FEATURES = {
    "filter": FILTER,
    "git-crypt": CRYPT,
    "lfs": LFS,
    "filter-uncommitted": CRYPT + "echo mine >> file; echo PLAIN > file2",
    "filter-autocrlf": f"git config core.autocrlf true; git config core.safecrlf false; {FILTER}",
    "info-attributes": f"{ROT} echo 'file filter=rot' > .git/info/attributes; {LINES} {COMMIT}",
    "global-attributes": f"mkdir -p ~/.config/git; echo '* text' > ~/.config/git/attributes; {CRLF} {COMMIT}",
    "autocrlf": f"git config --global core.autocrlf true; {CRLF} {COMMIT}",
    "autocrlf-input": f"git config --global core.autocrlf input; {CRLF} {COMMIT}",
    "eol": f"echo '* text eol=crlf' > .gitattributes; {LINES} {COMMIT}",
    "mixed-endings": rf"echo '* text=auto' > .gitattributes; printf 'one\r\nPLAIN\n' > file {COMMIT}",
    "not-normalised": f"{CRLF} {COMMIT} echo '* text' > .gitattributes; git add .gitattributes; git commit -qm text",
    "ident": f"echo 'file ident' > .gitattributes; echo '$Id$' > file {COMMIT} rm file; git checkout -q file",
    "encoding": rf"echo 'file working-tree-encoding=UTF-16' > .gitattributes; printf '\376\377\0a\0\n' > file {COMMIT}",
    "sparse": f"mkdir in out; touch in/a out/b; {LINES} {COMMIT} git sparse-checkout set --sparse-index in",
    "skip-worktree": f"{LINES} {COMMIT} git update-index --skip-worktree file; echo mine >> file",
    "assume-unchanged": f"{LINES} {COMMIT} git update-index --assume-unchanged file; echo mine >> file",
    "file-mode": f"{LINES} {COMMIT} git config core.fileMode false; chmod 755 file other",
    "private-file": f"{LINES} {COMMIT} chmod 600 file",
    "no-symlinks": f"{LINES}; ln -s file link {COMMIT} git config core.symlinks false; rm link; git checkout -q link",
    "submodule": f"{LINES}; {INNER} {COMMIT} cd inner; {ROT} rm file; git checkout -q file; echo mine > new",
    "worktree": f"{FILTER} git worktree add -q ../linked; mv ../source ../main; git -C ../main worktree repair;"
    "git -C ../main worktree move ../linked ../source",
    "uncommitted": f"{LINES}; echo a > gone {COMMIT} echo mine >> file; git rm -q gone; echo b > new; git init -q own",
    "partial-sparse": f"mkdir out; echo b > out/b; echo '* text' > .gitattributes; {LINES} {COMMIT} cd ..;"
    "mv source all; git -C all config uploadpack.allowFilter 1;"
    "git clone -q --sparse --filter=blob:none file://$PWD/all source",
    "odd-names": rf"""{LINES}; echo a > '-a [b] "é"*'; printf 'a\r\n' > '# !c\d'; {ROT}
        printf '*] text\n-* filter=rot\n*d text\n' > .gitattributes {COMMIT}""",
    "signing": f"{LINES} {COMMIT} echo mine >> file; git config --global commit.gpgSign true",
}
COMMON = ("autocrlf", "lfs", "submodule", "uncommitted")


@pytest.fixture
def original(idle, tmp_path, empty_home, monkeypatch):
    """Makes the owner's repository, with a home of their own, and starts a daemon on it."""

    def make(script, *options):
        for program in ("git-lfs", "git-crypt"):
            if program.replace("-", " ") in script.replace("-", " ") and not shutil.which(program):
                missing(f"{program} is not installed: apt install {program}")
        monkeypatch.setenv("HOME", str(empty_home))
        monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
        (tmp_path / "source").mkdir()
        shell(tmp_path / "source", f"unset GIT_CONFIG_GLOBAL; {BEGIN}{script}")
        idle.start("--workspace", tmp_path / "source", *(options or ["--network=none"]))
        return tmp_path / "source"

    return make


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode) for path in paths}


@pytest.mark.parametrize(
    "feature", [name if name in COMMON else pytest.param(name, marks=pytest.mark.long) for name in FEATURES]
)
def test_a_copy_is_clean_and_gives_back_only_the_workers_changes(idle, original, feature):
    source = original(FEATURES[feature])
    before = files(source)
    assert idle.ok("git status --short") == ""
    for undo in ("stash -u", "checkout .", "reset --hard"):
        idle.ok(f"echo ab >> other; printf ab >> file; git {undo} && git clean -fd && git stash clear")
        if feature in HIDDEN:
            idle.ok("truncate -s -2 file")
        assert idle.patch() == b"", undo
    commit = "echo ours >> other; git add -A 2>/dev/null; git commit -qm ours; git show --format= --name-only"
    assert idle.ok(commit) == "other\n"

    idle.ok("printf ab >> file")
    if feature not in (*HIDDEN, "encoding"):  # git writes a changed UTF-16 file in a byte order of its own
        idle.ok("git stash && git stash pop")
    patch = idle.patch()
    assert changed(patch) == ["file", "other"]
    idle.ok(Restore(base64.b64encode(patch).decode()), "s2")
    assert idle.patch(session="s2") == patch
    assert change(source, patch) is None
    added = {"file": b"ab", "other": b"ours\n"}
    assert files(source) == {name: (data + added.get(name, b""), mode) for name, (data, mode) in before.items()}


def test_no_key_enters_the_sandbox_and_no_plain_text_a_commit_or_a_push(idle, original):
    source = original(CRYPT + "git config filter.other.clean 'openssl enc -k hunter2'")
    idle.ok("git init -q --bare /tmp/forge; echo ours >> other; git commit -qam other; git push -q /tmp/forge trunk")
    key = (source / ".git/git-crypt/keys/default").read_bytes()[-40:]
    kept = [path.read_bytes() for path in idle.data.rglob("*") if path.is_file()]
    assert not [data for data in kept if key in data or b"hunter2" in data]

    assert "\n PLAIN\n+MORE\n" in idle.ok("echo MORE >> file; git diff")
    idle.ok("echo MORE > file2; git add -A; git commit -qm secret")
    assert idle.ok("git cat-file --batch-all-objects --batch | grep -ac 'PLAIN\\|MORE' || true") == "0\n"
    assert "filter" in idle.fails("git push /tmp/forge trunk")


def test_lfs_files_are_committed_as_pointers_even_once_lfs_itself_is_set_up(idle, original):
    original(LFS)
    pointer = idle.ok("echo more >> file; git lfs pointer --file=file 2>/dev/null")
    assert idle.ok("git commit -qam more; git cat-file blob HEAD:file") == pointer
    idle.ok("git lfs install --skip-repo; git reset --hard HEAD~")
    assert idle.patch() == b""


def test_an_older_version_that_only_the_owners_filter_can_read_does_not_come_back(idle, original):
    original(CRYPT + "echo new >> file; echo new >> other; git commit -qam second")
    assert "file" in idle.ok("git reset -q --hard HEAD~")
    assert changed(idle.patch()) == ["other"]
    idle.ok("git reset -q --hard ORIG_HEAD; git cat-file blob HEAD:file > file")
    assert idle.patch() == b""


def test_uncommitted_changes_are_never_pushed_and_outlast_a_change_of_branch(idle, original):
    source = original(f"seq 9 > file {COMMIT} git switch -qc topic; echo mine | tee -a file other > new")
    assert "ncommitted" in idle.fails("git init -q --bare /tmp/forge; git push /tmp/forge topic")
    idle.ok("sed -i /mine/d other", "s2")
    assert b"\n-mine\n" in idle.patch(session="s2")  # which the Worker took out itself
    idle.ok("git switch -q trunk; sed -i s/1/one/ file")
    patch = idle.patch()
    assert changed(patch) == ["file"]
    assert change(source, patch) is None
    assert (source / "file").read_text().split() == ["one", *"23456789", "mine"]


def test_what_the_owner_ignores_stays_out_of_a_commit(idle, original):
    ignores = "echo '*.a' > .git/info/exclude; echo '*.b' > ~/ignore; git config --global core.excludesFile '~/ignore'"
    original(f"{ignores}; mkdir lib; touch lib/kept {COMMIT}")
    assert idle.ok("cd lib; touch x.a x.b x.c; git status --short") == "?? x.c\n"


TWO_BRANCHES = f"""seq 9 | tee file > gone {COMMIT} git switch -qc topic
sed -i s/9/nine/ file; echo theirs | tee -a other > new; git rm -q gone {COMMIT} git switch -q trunk
sed -i s/9/mine/ file; echo mine >> gone; seq 20 30 | tee -a file > new"""


def left_out(idle, session="s1"):
    said = base64.b64decode(idle.do(Diff(), session).files.get(LEFT_OUT, "")).decode()
    return sorted(line.partition(": ")[0].removeprefix("Left out ") for line in said.splitlines())


@pytest.mark.long
def test_uncommitted_changes_outlast_what_git_does_to_their_commit(idle, original):
    original(TWO_BRANCHES)
    for session, (command, kept, named) in enumerate(
        [
            ("git switch -q topic", ["other"], ["file", "gone", "new"]),
            ("git reset -q --hard HEAD~; sed -i s/9/ours/ file", [], ["file"]),
            ("git revert --no-edit HEAD", [], []),
            # In these the Worker had the owner's lines before it, and changed them itself.
            ("sed -i s/mine/ours/ file; rm new; git commit -qa --amend -m Fix", ["file", "new"], []),
            ("git reset -q HEAD~; sed -i 's/mine/ours/; s/25/ours/' file new", ["file", "new"], []),
        ],
        1,
    ):
        idle.ok(command, f"s{session}")
        assert (changed(idle.patch(session=f"s{session}")), left_out(idle, f"s{session}")) == (kept, named), command


def test_uncommitted_changes_are_not_pushed_in_a_commit_that_was_made_of_theirs(idle, original):
    original(TWO_BRANCHES)
    idle.ok("git init -q --bare /tmp/forge; git commit -q --amend -m Fix")
    assert "ncommitted" in idle.fails("git push /tmp/forge trunk")
    idle.ok("git switch -q topic; git cherry-pick trunk || git commit -qa --no-edit")
    assert "ncommitted" in idle.fails("git push /tmp/forge topic")
    idle.ok("git reset -q --hard HEAD~; git commit -q --allow-empty -m Ours; git push /tmp/forge topic")


def test_skipping_the_hook_does_not_skip_the_check_of_a_push_over_http(idle, original, tmp_path):
    with GitHubServer(tmp_path / "forge") as forge:
        original(TWO_BRANCHES, "--allow-private", forge.url.removeprefix("http://"))
        url = f"{forge.url}/{forge.repository}.git".replace("//", f"//{forge.git_user}:{forge.token}@")
        idle.ok(f"git remote add origin {url}; git config core.hooksPath .husky")
        push = "unset no_proxy NO_PROXY; git push -q"
        for way in ("origin trunk", f"--no-verify {url} +HEAD:refs/heads/other", "--all origin"):
            assert "ncommitted" in idle.fails(f"{push} {way}")
        assert forge.branches() == ["main"]
        idle.ok(f"mkdir below; cd below; {push} -u origin topic topic:spare && git push -q origin :spare")
        assert forge.branches() == ["main", "topic"]


@pytest.mark.long
def test_a_filtered_file_comes_back_readable_or_is_named_as_left_out(idle, original):
    topic = "git switch -qc topic; git rm -q file; git commit -qm gone; git switch -q trunk"
    source = original(f"{CRYPT} {topic}; echo two >> file; git commit -qam second; echo mine >> file")
    for session, command in (("s2", "git switch -q topic"), ("s3", "git checkout HEAD~ -- file")):
        idle.ok(command, session)
        assert (idle.patch(session=session), left_out(idle, session)) == (b"", ["file"]), command
    idle.ok("git rm -q file; git commit -qm ours", "s4")
    assert changed(idle.patch(session="s4")) == ["file"]
    idle.ok("echo ours > file2; git add file2; git mv file2 new; git mv file moved; git commit -qm moved")
    idle.ok("git switch -qd HEAD~; git switch -q trunk")
    assert change(source, idle.patch()) is None
    assert [(source / name).read_bytes() for name in ("moved", "new")] == [b"one\nPLAIN\ntwo\nmine\n", b"ours\n"]
