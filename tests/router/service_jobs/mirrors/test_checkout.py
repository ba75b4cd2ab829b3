"""`checkout` and plain git in a sandbox, against a real Gitea. The models are scripted."""

import hashlib
import os
import random
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from nightdesk.bench.model import ScriptedModel, call
from nightdesk.daemon.protocol.frames import MIRROR_PATH
from tests.router.service_jobs.mirrors.stories import checkout, need, work
from tests.support.programs import missing
from tests.support.scripts import acts, done, run_and_report, team
from tests.support.service import NIGHTDESK, Service, client, eventually, on_model

pytestmark = pytest.mark.xdist_group("mirrors")

PICTURE = random.Random(1).randbytes(3 * 2**20)
POOL_TOKEN = "pool-token-for-tests"
HOOK = "mkdir ~/h; echo 'touch hooked' >~/h/post-checkout; chmod +x ~/h/*; git config core.hooksPath ~/h"
LINES = "".join(f"{number}\n" for number in range(20))


def add_lfs_file(repository, name, content):
    repository.git("lfs", "install", "--local")
    (repository.clone / name).write_bytes(content)
    repository.commit("main", {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n*.bat eol=crlf\n"})


def add_submodules(repository, branch, **urls):
    """Each is a repository and the address that .gitmodules gives for it."""
    for path, (module, url) in urls.items():
        repository.git("config", "-f", ".gitmodules", f"submodule.{path}.path", path)
        repository.git("config", "-f", ".gitmodules", f"submodule.{path}.url", url)
        repository.git("update-index", "--add", "--cacheinfo", f"160000,{module.head('main')},{path}")
        (repository.clone / path).mkdir()
    repository.git("add", ".gitmodules")
    repository.git("commit", "-m", "Add submodules")
    repository.git("push", "origin", f"HEAD:{branch}")


@pytest.fixture(scope="session")  # like the server, since other modules' tests may run between these
def forge(gitea):
    """`app` has two submodules: `app-lib`, which is granted, and `app-vault`, which the token can read but is not."""
    need("git-lfs", "git-lfs")
    app = gitea.repository("app", files={"notes.txt": LINES, "run.bat": "one\n", "old.txt": "old\n"})
    lib, vault = (gitea.repository(f"app-{name}", files={f"{name}.txt": f"{name}\n"}) for name in ("lib", "vault"))
    first = app.head("main")
    app.git("tag", "-a", "v1", "-m", "The first", first)
    for number in range(60):
        app.git("commit", "--allow-empty", "-m", f"Step {number}")
    app.git("push", "--tags", "origin", "HEAD:main")
    add_lfs_file(app, "picture.bin", PICTURE)
    add_lfs_file(lib, "icon.bin", b"an icon")
    add_submodules(app, "main", hidden=(vault, "../app-vault.git"), lib=(lib, "git@127.0.0.1:acme/app-lib.git"))
    site = gitea.repository("app-site", files={"index.html": "Hello\n"}, private=False)
    tool = gitea.repository("app-tool", files={".nightdesk.toml": "setup = 'date +%N >made'"})
    built = gitea.repository("app-built", files={".nightdesk.toml": "setup = 'cd lib && cat lib.txt >../made'"})
    return SimpleNamespace(app=app, lib=lib, site=site, tool=tool, built=built, opened=gitea.repository("app-opened"))


def start(root, forge, model, *arguments, **settings):
    (root / "data").mkdir()
    granted = forge.app.settings(
        forge.lib, forge.site, forge.tool, forge.built, forge.opened, hooks=False, poll_seconds=60
    )
    (root / "data" / "nightdesk.toml").write_text(granted)
    return Service(root / "data", *arguments, **on_model(model), daemon__pool_token=POOL_TOKEN, **settings)


@pytest.fixture(scope="module")
def at(tmp_path_factory, forge, sandbox_kind):
    """A service whose jobs have no network, and whose ended sessions are cleaned up at once."""
    settings = {"sandbox__kind": sandbox_kind, "sandbox__network": "none", "daemon__keep_seconds": 0.1}
    with (
        ScriptedModel(None) as model,
        start(tmp_path_factory.mktemp("mirrors"), forge, model, watchdog__lease_seconds=6, **settings) as service,
    ):
        yield service, model


def test_a_checkout_is_whole_and_git_fetches_but_does_not_push(at, forge):
    app = forge.app
    said, state, picture, fetched, pushed, cloned, refused, other = work(
        *at,
        checkout(app),
        "git status -s; git describe --abbrev=0; git rev-list --count HEAD; cat lib/lib.txt lib/icon.bin; ls hidden",
        "sha256sum <picture.bin",
        lambda: app.commit("news", {"news.txt": "new\n"}),
        "git fetch -q && git show origin/news:news.txt",
        "git push",
        f"git clone -q {app.url}/acme/app-lib ~/again && cat ~/again/lib.txt",
        f"git clone -q {app.url}/acme/app-vault ~/vault; ls ~/vault",
        checkout(forge.lib),
    )
    assert said.startswith("Checked out into /")
    assert "The submodule hidden is missing. Unless it is a granted repository" in said
    assert state.split("\n") == ["v1", app.git("rev-list", "--count", "origin/main"), "lib", "an icon"]
    assert picture.split()[0] == hashlib.sha256(PICTURE).hexdigest()
    assert (fetched, cloned) == ("new", "lib")
    assert "call the open_pull_request tool" in pushed
    assert "No such file" in refused
    assert other.startswith("Checked out into ~/repos/acme/app-lib")
    assert "nightdesk" not in app.git("ls-remote", "origin")


def test_any_branch_tag_commit_or_pull_request_can_be_checked_out(at, forge):
    lib = forge.lib
    tip = lib.commit("feature", {"feature.txt": "yes\n"})
    number = lib.open_pull("feature")
    lost = lib.commit("abandoned", {"lost.txt": "yes\n"})
    lib.git("tag", "v2", lost)
    lib.git("push", "origin", "v2", ":abandoned")
    refs = {f"#{number}": tip, "v2": lost, "feature": tip, lost[:9]: lost, "main": lib.head("main")}
    moves = [move for ref in refs for move in (checkout(lib, ref), "git rev-parse HEAD")]
    wrong = [checkout(lib, ref) for ref in ("#999", "nowhere", "a" * 40, "main..feature")]
    moves[1] = f"{HOOK}; git rev-parse HEAD"
    told = work(
        *at,
        *wrong,
        *moves,
        "echo mine >>lib.txt",
        checkout(lib, "feature"),
        "ls feature.txt hooked 2>/dev/null; cat lib.txt",
    )
    assert told[5:14:2] == [*refs.values()]
    causes = [
        "no pull request #999",
        "no branch, tag or commit nowhere",
        "or commit aaa",
        "not the name",
    ]
    assert [cause if cause in said else said for cause, said in zip(causes, told, strict=False)] == causes
    assert "Your own work is untouched" in told[-2]
    assert told[-1].split() == ["lib", "mine"]


def test_a_session_reaches_only_its_own_spaces_mirrors(at, forge, sandbox_kind):
    if sandbox_kind == "host":
        pytest.skip("public work needs a sandbox")
    service, _ = at
    answers = {}

    def ask_directly():
        (folder,) = service.data.glob("machine/sessions/*/home/public")
        path = f"{service.url}{MIRROR_PATH}/{folder.parents[1].name}/gitea/acme/app-site.git/info/refs"
        for token in (POOL_TOKEN, service.token, None):
            answers[token] = client(token=token).get(path).status_code
        answers["another"] = client(token=POOL_TOKEN).get(path.replace(folder.parents[1].name, "s1-0")).status_code

    mirrors = "http://127.0.0.1:61777/mirrors"
    said, _, private, climbed = work(
        *at,
        checkout(forge.site),
        "touch ~/public",
        ask_directly,
        f"git ls-remote {mirrors}/gitea/acme/app.git",
        f"curl -s --path-as-is {mirrors}/../../../healthz",
        space="public:gitea/acme/app-site",
    )
    assert said.startswith("Checked out")
    assert ("fatal" in private, "refs/heads" in private) == (True, False)
    assert "not the address of a repository" in climbed
    assert answers == {POOL_TOKEN: 200, service.token: 403, None: 403, "another": 403}


def test_a_new_repository_at_an_old_ones_address_is_served_nothing_of_the_old(at, forge, gitea):
    old = forge.opened
    commit = old.commit("plans", {"plans.txt": "private\n"})
    pull = f"#{old.open_pull('plans')}"
    assert work(*at, checkout(old, pull), "cat plans.txt")[1] == "private"
    old.api("PATCH", name="app-archive")
    new = gitea.repository("app-opened", private=False)
    fetch = f"git ls-remote origin | grep pull; git fetch -q origin {commit} 2>/dev/null; git show {commit}"
    refused, _, fetched = work(*at, checkout(new, pull), checkout(new), fetch)
    assert ("has no pull request" in refused, fetched) == (True, f"fatal: bad object {commit}")


def test_a_later_checkout_keeps_to_its_base_and_drops_no_commit_that_the_worker_has_left(at, forge):
    forge.lib.commit("release", {"release.txt": "1\n"})
    aside = "git commit -q --allow-empty -m Mine && git checkout -q --detach origin/main"
    mine = "git log -1 --format=%s --branches='nightdesk/*'"
    told = work(*at, checkout(forge.lib, "release"), aside, checkout(forge.lib), checkout(forge.lib, "main"), mine)
    assert told[4] == "Mine"
    assert "origin/release" in told[2]
    assert "A pull request is for main." in told[3]


def test_a_cleaned_up_checkout_comes_back_after_its_branch_was_deleted(at, forge):
    service, lib = at[0], forge.lib
    lib.commit("brief", {"brief.txt": "theirs\n"})
    lib.open_pull("brief")  # for which the forge keeps the commit
    first = work(*at, checkout(lib, "brief"), "echo mine >>brief.txt")
    eventually(lambda: not list(service.data.glob(f"machine/sessions/{first.session}-*")))
    lib.git("push", "origin", ":brief")
    assert work(*at, "true", "cat brief.txt", again=first)[1] == "theirs\nmine"


CHANGE = """\
echo more >>notes.txt && git commit -qam More && git mv old.txt moved.txt && printf 'two\\r\\n' >>run.bat &&
echo changed >>lib/lib.txt && printf x >>picture.bin && echo new >'a new.txt' && touch litter.pyc
"""
STATE = "cat notes.txt moved.txt run.bat lib/lib.txt picture.bin 'a new.txt' | sha256sum; ls *.txt"


def changed_files(patch):
    return sorted(line.partition(" b/")[2] for line in patch.splitlines() if line.startswith("diff --git"))


def test_a_cleaned_up_checkout_comes_back_as_it_was_and_its_diff_is_only_the_workers(at, forge):
    service, _ = at
    upstream = "git fetch -q && git merge -q --no-edit origin/main"
    moves = checkout(forge.app), lambda: forge.app.commit("main", {"theirs.txt": "1\n"}), upstream, CHANGE
    first = work(*at, *moves, STATE)
    eventually(lambda: not list(service.data.glob(f"machine/sessions/{first.session}-*")))
    patch = service.run("apply", first.session, "--dry-run").stdout
    expected = ["a new.txt", "lib/lib.txt", "moved.txt", "notes.txt", "old.txt", "picture.bin", "run.bat"]
    assert changed_files(patch) == expected
    assert "+two" in patch
    forge.app.commit("main", {"notes.txt": "All else.\n" + LINES, "later.txt": "2\n"})
    assert work(*at, "true", STATE, again=first)[1] == first[-1]


@pytest.mark.parametrize(
    "change",
    ["echo mine >>lib.txt", "echo mine >mine.txt", "git commit -q --allow-empty -m Mine && git checkout -q main"],
    ids=["edited", "added", "committed"],
)
def test_work_in_a_second_checkout_outlasts_the_clean_up(at, forge, change):
    service, _ = at
    both = checkout(forge.site), checkout(forge.lib), "cd ~/repos/acme/app-lib && git branch -f main origin/main"
    state = "cd ~/repos/acme/app-lib && git status -s && git log --branches --format=%s"
    worked = work(*at, *both, f"cd ~/repos/acme/app-lib && {change}", state)
    only_read = work(*at, *both, "touch ~/repos/acme/app-lib/litter.pyc")
    eventually(lambda: not list(service.data.glob(f"machine/sessions/{only_read.session}-*")))
    assert "Left out ~/repos/acme/app-lib: it is outside" in service.run("apply", worked.session, "--dry-run").stderr
    assert work(*at, state, again=worked) == [worked[-1]]


def test_a_fork_gets_the_checkout_and_its_parents_changes(at, forge):
    service, model = at
    seen = {}

    def parent(_):
        yield checkout(forge.lib)
        yield call("bash", command="echo parent >>lib.txt")
        yield call("fork", brief="Look.")
        while "child" not in seen:
            yield "Waiting."
        yield done("Forked.")

    def child(_):
        yield call("bash", command="true")
        seen["child"], _ = yield call("bash", command="git status --short; cat lib.txt icon.bin")
        yield done("Looked.")

    first, second = acts(parent), acts(child)
    model.script = team(lambda request: (second if request.brief == "Look." else first)(request))
    service.say("Fork.", "fork")
    service.hears("fork", seconds=120)
    assert seen["child"].split() == ["M", "lib.txt", "lib", "parent", "an", "icon"]


def test_a_mirror_that_is_damaged_is_made_again(at, forge):
    service, _ = at
    page = forge.site.git("rev-parse", "HEAD:index.html")

    def lose_all():
        for path in service.data.glob("mirrors/*/git/objects/*/*"):
            path.unlink()

    def spoil_a_file():
        (path,) = service.data.glob(f"mirrors/*/git/objects/{page[:2]}/{page[2:]}")
        path.unlink()
        path.write_text("Not an object.")

    clone = f"rm -rf ~/b; git -c protocol.version=0 clone -q {forge.site.url}/acme/app-site ~/b && ls ~/b"
    told = work(*at, checkout(forge.site), lose_all, clone, spoil_a_file, f"({clone}) 2>/dev/null || ({clone})")
    assert told[1:] == ["index.html"] * 2


def test_a_prepared_copy_is_brought_up_to_date_and_comes_back_after_a_clean_up(at, forge, sandbox_kind):
    service, _ = at
    tool = forge.tool
    first = work(*at, checkout(tool), "cat made")
    head = tool.commit("main", {"later.txt": "1\n"})
    second = work(*at, checkout(tool), "git status -s; git rev-parse HEAD main; echo mine >later.txt", "cat made")
    assert second[1].split() == [head, head]
    assert second[2] == first[1] or sandbox_kind == "host"  # where each session runs the setup itself
    eventually(lambda: not list(service.data.glob(f"machine/sessions/{second.session}-*")))
    assert work(*at, "true", "git status -s; ls made", again=second)[1].split() == ["M", "later.txt", "made"]


def test_the_setup_runs_again_when_a_submodule_has_moved(at, forge):
    built, lib = forge.built, forge.lib
    add_submodules(built, "main", lib=(lib, "../app-lib.git"))
    before = work(*at, checkout(built), "cat made")[1]
    moved = lib.commit("newer", {"lib.txt": "newer\n"})
    built.git("update-index", "--cacheinfo", f"160000,{moved},lib")
    built.git("commit", "-m", "Take the newer lib")
    built.git("push", "origin", "HEAD:main")
    assert [before, work(*at, checkout(built), "cat made")[1]] == ["lib", "newer"]


def test_a_public_submodule_goes_by_the_networks_rules_and_a_full_disk_is_named(tmp_path, forge, gitea):
    """The service's mirrors are on a small tmpfs, in a mount namespace of its own."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        missing("This test needs a mount namespace: run it on Linux, as root or with user namespaces")
    theme = gitea.repository("app-site-theme", files={"theme.css": "plain\n"}, private=False)
    forge.site.commit("themed", {})
    add_submodules(forge.site, "themed", theme=(theme, "../app-site-theme"))
    forge.tool.commit("heavy", {"heavy": random.Random(2).randbytes(2**21).hex()})
    mount = 'mkdir "$0"; mount -t tmpfs -o size=1m tmpfs "$0"; exec "$@"'
    command = *unshare, "sh", "-ec", mount, tmp_path / "data" / "mirrors", NIGHTDESK
    with ScriptedModel(None) as model, start(tmp_path, forge, model, command=command, sandbox__kind="host") as service:
        full, _, style = work(service, model, checkout(forge.tool), checkout(forge.site, "themed"), "cat theme/*.css")
    assert ("disk has no room for a mirror" in full, style) == (True, "plain")


def test_the_owners_clone_is_the_checkout_and_their_own_work_is_neither_pushed_nor_undone(tmp_path, forge):
    """This one has the `host` sandbox, where the mirrors have no loopback of their own."""
    owners, lib = tmp_path / "owners", forge.lib
    lib.commit("main", {"notes.txt": LINES})
    lib.git("clone", "-q", "--branch=main", f"{lib.url}/acme/app-lib.git", str(owners), "-c", _login(lib))
    (owners / "unpushed.txt").write_text("mine\n")
    for command in (["add", "."], ["commit", "-m", "Not yet pushed"]):
        lib.git("-C", str(owners), *command)
    (owners / "notes.txt").write_text("uncommitted\n" + LINES)
    lib.commit("main", {"upstream.txt": "new\n"})
    propose = call("open_pull_request", repository=lib.repository, title="A fix")
    with (
        ScriptedModel(None) as model,
        start(tmp_path, forge, model, "--workspace", owners, sandbox__kind="host") as service,
    ):
        told = work(
            service,
            model,
            "echo one >one.txt && git add . && git commit -qm One && echo last >>notes.txt",
            checkout(lib),
            "[ . -ef ~/repos/acme/app-lib ] && git commit -qam Two && git merge -q --no-edit main",
            propose,
            "git reset -q --hard HEAD^",
            propose,
        )
        assert "which was a copy of it" in told[1]
        assert "changes that the workspace's owner has not committed" in told[3]
        branch = lib.pulls()[-1]["head"]["ref"]
        assert lib.git("diff", "--name-only", "origin/main", lib.head(branch)).split() == ["notes.txt", "one.txt"]
        assert lib.git("show", f"origin/{branch}:notes.txt") == f"{LINES}last"
        applied = service.run("apply", told.session, "--yes")
        assert changed_files(applied.stdout) == ["notes.txt", "one.txt"]
        assert (owners / "notes.txt").read_text() == f"uncommitted\n{LINES}last\n"
        assert "no changes" in service.run("apply", told.session, "--yes").stderr
        work(service, model, "echo two >>one.txt; rm lib.txt", again=told)
        assert changed_files(service.run("apply", told.session, "--yes").stdout) == ["lib.txt", "one.txt"]
        assert (owners / "one.txt").read_text() == "one\ntwo\n"


def test_a_separate_daemon_fetches_into_an_older_checkout_and_across_a_restart(new_cluster, own_model, forge, tmp_path):
    """The last release left a shallow clone in ~/repos, with no remote."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "nightdesk.toml").write_text(forge.app.settings(hooks=False, poll_seconds=60))
    older = f"""git clone -q --depth 1 {forge.app.url}/acme/app ~/repos/acme/app && cd ~/repos/acme/app &&
        git config --remove-section remote.origin && echo mine >>notes.txt"""
    with new_cluster(watchdogs=0) as service:
        told = work(service, own_model, older, checkout(forge.app), "cd ~/repos/acme/app; git describe; git status -s")
        assert told[1].startswith("Fetched into ~/repos/acme/app")
        assert re.fullmatch(r"v1-\d+-g\w+\n M notes.txt", told[2])

        own_model.script = team(run_and_report)
        late = f"until [ -e go ]; do sleep 0.2; done; touch gone; git ls-remote {forge.app.url}/acme/app v1"
        go = service.workspace_file(service.session_of(service.say(f"touch begun; {late}", "restart")), "go")
        eventually(go.with_name("begun").exists)
        (router := service.parts["router"][0]).kill()
        shutil.rmtree(service.data / "mirrors")
        go.touch()
        eventually(go.with_name("gone").exists)
        router.start()
        eventually(router.ready)
        assert "refs/tags/v1" in service.hears("restart", seconds=120)[-1]


def test_a_fetch_follows_its_daemon_away_from_a_frozen_router(new_cluster, own_model, forge, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "nightdesk.toml").write_text(forge.app.settings(hooks=False, poll_seconds=60))
    with new_cluster(routers=2, watchdog__lease_seconds=5) as service:
        (daemon,), (first, second) = service.parts["daemon"], service.parts["router"]
        daemon.kill()
        daemon.start()  # both routers are up by now, so it takes the first
        service.connect(second.url)
        late = f"touch begun; until [ -e go ]; do sleep 0.2; done; git ls-remote {forge.app.url}/acme/app v1"
        go = service.workspace_file(service.session_of(service.say(late)), "go")
        eventually(go.with_name("begun").exists)
        first.freeze()
        go.touch()
        assert "refs/tags/v1" in service.hears()[-1]


def _login(repository):
    return f"http.extraHeader={repository.git('config', 'http.extraHeader')}"
