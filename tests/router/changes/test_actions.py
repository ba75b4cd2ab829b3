"""A session's changes through the API, with real git. GitHub is a stand-in, and the models are scripted."""

import re
import secrets
from pathlib import Path
from types import SimpleNamespace

import pytest

from nightdesk.bench.model import ScriptedModel, call
from tests.support.scripts import acts, done, play, requests_of, team, until_file
from tests.support.service import Service, eventually, on_model
from tests.support.services.github_server import GitHubServer

pytestmark = pytest.mark.xdist_group("changes")

SHOP, FILES = "acme/shop", {"total.sh": "echo $(($1 - $2))\n", "old.txt": "old\n"}
FIX = "sed -i 's/ - / + /' total.sh && rm old.txt && echo new > 'new é.txt' && mkdir __pycache__ && touch __pycache__/x"


def ran(desk, command):
    session = desk.session_of(desk.say(command, secrets.token_hex(4)))
    desk.reaches(session, "done")
    return session


def post(who, session, action, **body):
    return who.http.post(f"/v1/sessions/{session}/{action}", json=body or None)


def changes(who, session):
    return post(who, session, "changes").raise_for_status().json()


@pytest.mark.both_ways
def test_one_diff_is_kept_and_shared_by_those_who_may_see_it(desk, people):
    mine, theirs = people
    session = ran(mine, "echo three >> notes.txt")
    first = changes(mine, session)
    assert "+three" in mine.http.get(first["patch"]["url"]).text
    assert "three" in mine.page(f"/sessions/{session}/changes")
    desk.workspace_file(session, "notes.txt").write_text("one\ntwo\nfour\n")
    assert changes(desk, session) == first
    second = post(mine, session, "changes?again=true").json()
    assert "+four" in mine.http.get(second["patch"]["url"]).text
    assert mine.http.get(first["patch"]["url"]).status_code == 404
    assert post(mine, session, "changes?again=true").json() == second

    state = {"state": second["state"]}
    asked = {"changes": {}, "apply": state, "pull": state | {"repository": SHOP, "title": "Fix"}}
    assert {post(theirs, session, action, **body).status_code for action, body in asked.items()} == {404}
    assert theirs.http.get(second["patch"]["url"]).status_code == 404
    assert post(mine, session, "apply", **state).is_client_error
    assert "No repository is connected" in post(mine, session, "pull", **asked["pull"]).json()["detail"]


@pytest.mark.long
def test_the_diff_follows_a_running_command_and_stays_when_a_newer_one_is_refused(desk, model):
    desk.http.put("/v1/secrets/IN_DIFF", json={"value": secrets.token_hex(16), "spaces": [desk.space]})
    command = until_file("one", "echo later >> notes.txt; ") + until_file("two", "echo $IN_DIFF > leak; ")
    model.script = team(play(call("start", command=command + until_file("never", ":")), "Waiting."))
    desk.reaches(session := desk.session_of(desk.say("Work")), "waiting")
    assert changes(desk, session)["patch"] is None
    desk.workspace_file(session, "one").touch()
    eventually(lambda: changes(desk, session)["patch"] and "later" in desk.page(f"/sessions/{session}/changes"))
    desk.workspace_file(session, "two").touch()
    eventually(lambda: post(desk, session, "changes?again=true").status_code == 502)
    page = desk.page(f"/sessions/{session}/changes")
    assert ("holds the secret IN_DIFF" in page, "later" in page, "Apply to the workspace" in page) == (
        True,
        True,
        False,
    )
    desk.http.delete("/v1/secrets/IN_DIFF").raise_for_status()


def test_the_operator_applies_what_was_seen_and_only_where_it_fits(new_service, tmp_path):
    (project := tmp_path / "project").mkdir()
    (notes := project / "notes.txt").write_text("one\n")
    with new_service("--workspace", project) as desk:
        session = ran(desk, "echo two >> notes.txt; echo new > new.txt")
        state = changes(desk, session)["state"]
        assert post(desk.person("member-2"), session, "apply", state=state).status_code == 403

        notes.write_text("mine\n")
        assert "does not fit" in post(desk, session, "apply", state=state).json()["detail"]
        assert [path.name for path in project.iterdir()] == ["notes.txt"]
        notes.write_text("one\n")
        assert [post(desk, session, "apply", state=state).json()["changed"] for _ in range(2)] == [True, False]
        assert (notes.read_text(), (project / "new.txt").read_text()) == ("one\ntwo\n", "new\n")

        desk.workspace_file(session, "notes.txt").write_text("one\ntwo\nthree\n")
        seen = post(desk, session, "changes?again=true").json()["state"]
        desk.workspace_file(session, "notes.txt").write_text("one\ntwo\nunseen\n")
        assert "Look at it again" in post(desk, session, "apply", state=seen).json()["detail"]
        assert notes.read_text() == "one\ntwo\n"
        seen = post(desk, session, "changes?again=true").json()["state"]
        post(desk, session, "apply", state=seen).raise_for_status()
        assert notes.read_text() == "one\ntwo\nunseen\n"
        assert "no changes" in desk.run("apply", session, "--yes").stderr


@pytest.mark.long
def test_the_diff_and_the_outputs_ends_outlast_the_workspace(new_service, tmp_path):
    (project := tmp_path / "project").mkdir()
    with new_service("--workspace", project, daemon__keep_seconds=0.1, watchdog__lease_seconds=1.5) as desk:
        session = ran(desk, "echo made-here > new.txt; seq 20000 >&2; exit 0")
        eventually(lambda: "has been cleaned up" in desk.page(f"/sessions/{session}/changes"))
        assert "made-here" in desk.page(f"/sessions/{session}/changes?page=99")
        assert "of this is no longer kept" in desk.page(f"/sessions/{session}")
        post(desk, session, "apply", state=changes(desk, session)["state"]).raise_for_status()
        assert (project / "new.txt").read_text() == "made-here\n"


@pytest.fixture(scope="module")
def with_forge(tmp_path_factory, sandbox_kind):
    root = tmp_path_factory.mktemp("changes")
    with GitHubServer(root / "github", files=FILES) as github, ScriptedModel(None) as model:
        (root / "data").mkdir()
        (root / "data" / "nightdesk.toml").write_text(github.settings())
        people = '{"member-1": ["github:member-1"]}'
        with Service(root / "data", **on_model(model), sandbox__kind=sandbox_kind, people=people) as service:
            github.hook_url = f"{service.url}/hooks/github"
            yield SimpleNamespace(service=service, github=github, model=model)
    assert not model.rejected


@pytest.fixture
def started(with_forge):
    with_forge.github.commit("main", FILES)  # an earlier test may have merged its fix
    return with_forge


def fixes(heard, last=None, **where):
    def story(first):
        yield call("checkout", repository=SHOP, **where)
        yield call("bash", command=f"cd ~/repos/{SHOP} && {FIX}")
        _, request = yield last or done("Fixed, and not committed.")
        heard.append(request)
        yield done("It adds now.")

    return team(acts(story))


def open_pull(who, session, **fields):
    body = {"state": changes(who, session)["state"], "repository": SHOP, "title": "Add, don't subtract"}
    return post(who, session, "pull", **body | fields)


def test_a_member_opens_a_pull_request_which_the_session_then_follows(started):
    desk, github, heard = started.service, started.github, []
    started.model.script, member, before = fixes(heard), desk.person("member-2"), len(github.pulls())
    session = ran(desk, "Fix the totals")
    calls = len(requests_of(started.model, "worker"))
    assert "Look at it again" in open_pull(member, session, state="0" * 40).json()["detail"]
    assert f"only of {SHOP}" in open_pull(member, session, repository="acme/other").json()["detail"]

    opened = open_pull(member, session, body="The sign was wrong.", draft=True).raise_for_status().json()
    assert open_pull(member, session).json() == opened
    (pull,) = github.pulls()[before:]
    assert (pull["html_url"], pull["title"], pull["draft"]) == (opened["url"], "Add, don't subtract", True)
    listed = github.git("ls-tree", "-r", "-z", "--name-only", pull["head"]["sha"]).split("\0")
    assert set(listed) - {""} == {"total.sh", "new é.txt"}
    assert github.git("show", f"{pull['head']['sha']}:total.sh") == "echo $(($1 + $2))"
    assert eventually(lambda: [text for text in desk.texts() if text.startswith(f"member-2 opened {opened['url']}")])
    assert desk.reaches(session, "waiting")["waiting_for"] == "review"
    assert len(requests_of(started.model, "worker")) == calls

    github.review_comment(pull["number"], "What does it do?", path="total.sh")
    assert [each["body"] for each in eventually(lambda: github.comments(pull["number"]))] == ["It adds now."]
    assert "A member has committed your changes" in heard[0].text
    github.merge(pull["number"])
    desk.reaches(session, "done")


def test_one_from_a_private_space_waits_for_the_work_to_stop_and_for_an_approval(started):
    github, me = started.github, started.service.person("member-3")
    started.model.script, before = fixes([], call("report", text="More?", wait=True)), github.branches()
    session = me.session_of(me.say("Fix the totals"))
    me.hears()
    assert "still at work" in open_pull(me, session).json()["detail"]
    post(me, session, "stop").raise_for_status()
    asked = open_pull(me, session).raise_for_status().json()
    assert (asked["url"], github.branches()) == (None, before)
    assert "+echo $(($1 + $2))" in me.page(f"/sessions/{session}/changes")
    me.http.post(f"/v1/approvals/{asked['approval']}/approve").raise_for_status()
    (branch,) = eventually(lambda: set(github.branches()) - set(before))
    pull = eventually(lambda: next((each for each in github.pulls() if each["head"]["ref"] == branch), None))
    assert eventually(lambda: [text for text in me.texts() if pull["html_url"] in text])


def test_opening_one_never_pushes_to_the_pull_request_that_the_session_looked_at(started):
    desk, github = started.service, started.github
    github.commit("their-feature", {"feature.txt": "theirs\n"})
    number, head = github.open_pull("their-feature", hook=False), github.head("their-feature")
    started.model.script = fixes([], ref=f"#{number}")
    refused = open_pull(desk.person("member-2"), ran(desk, f"Try out {SHOP}#{number}"))
    assert github.head("their-feature") == head
    assert f"build on #{number}" in refused.json()["detail"]


def test_a_person_is_told_why_a_push_failed_without_the_advice_to_the_worker(started):
    desk, github = started.service, started.github
    started.model.script = fixes([])
    session = ran(desk, "Fix the totals")
    (hook := Path(github.git("rev-parse", "--absolute-git-dir"), "hooks", "pre-receive")).parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\necho Frozen. Come back on Monday; exit 1\n")
    hook.chmod(0o755)
    said = open_pull(desk, session).json()["detail"]
    hook.unlink()
    assert ("Frozen. Come back on Monday" in said, "Mend" in said) == (True, False)

    branch = re.search("<code>(nightdesk/.*?)</code>", desk.page(f"/sessions/{session}/changes"))[1]
    github.commit(branch, {"other.txt": "someone else's\n"})
    said = open_pull(desk, session).json()["detail"]
    assert ("nothing is ever force-pushed" in said, "git fetch" in said) == (True, False)


@pytest.mark.long
def test_the_last_diff_is_shown_while_its_machine_is_offline(new_cluster, own_model):
    with new_cluster(watchdog__lease_seconds=6) as desk:
        seen, unseen = ran(desk, "echo made-here > new.txt"), ran(desk, "echo also-made > new.txt")
        own_model.script = team(play(call("write", path="a", content="so-far"), call("report", text="?", wait=True)))
        desk.reaches(earlier := desk.session_of(desk.say("Begin")), "waiting")
        desk.hears()
        for session in (seen, earlier):
            changes(desk, session)
        (daemon,) = desk.parts["daemon"]
        daemon.kill()
        eventually(lambda: not desk.items("/v1/machines")[0]["online"])
        page = desk.page(f"/sessions/{unseen}/changes")
        assert ("Its changes show here when it is back" in page, "No file has changed" in page) == (True, False)
        assert "offline" in post(desk, unseen, "changes").json()["detail"]
        assert "made-here" in desk.page(f"/sessions/{seen}/changes")
        assert "+made-here" in desk.http.get(changes(desk, seen)["patch"]["url"]).text
        post(desk, earlier, "stop").raise_for_status()
        page = desk.page(f"/sessions/{earlier}/changes")
        assert ("These are its changes as last seen" in page, "so-far" in page) == (True, True)
        daemon.start()
        eventually(lambda: "data-behind" in desk.page(f"/sessions/{unseen}/changes"))
        assert "+also-made" in desk.http.get(changes(desk, unseen)["patch"]["url"]).text
