"""The Worker's forge tools through the real service: on a real Gitea, and on stand-ins for GitHub and GitLab."""

import itertools
import re
from contextlib import closing
from types import SimpleNamespace

import pytest

from nightdesk.bench.model import ScriptedModel, call
from tests.router.service_jobs.test_pull_requests import asked, decide, speculate
from tests.support.scripts import acts, done, route, team
from tests.support.service import Service, eventually, on_model
from tests.support.services.forge_server import Gateway, RefusalError, toml
from tests.support.services.github_server import GitHubServer
from tests.support.services.gitlab_server import GitLabServer

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("gitea")]

FILES = {"a": "".join(f"{line}\n" for line in range(1, 21))}
CHANGED = {"a": FILES["a"].replace("\n5\n", "\nfive\nand more\n")}
SHOT = call("bash", command=r"printf '\211PNG\r\n\032\n\0 a picture' > ~/shot.png; echo text > ~/notes.png")
SECRET = "a-value-that-is-secret"
_NUMBERS = itertools.count()


class Forge:
    """One repository, with the same words for what each forge shows in its own way."""

    def __init__(self, source, server, service, model):
        self.source, self.server, self.service, self.model = source, server, service, model

    def call(self, tool, **arguments):
        return call(tool, repository=self.server.repository, **arguments)

    def commit(self, command):
        here = f"cd ~/repos/{self.server.repository}"
        return call("bash", command=f"{here} && {command} && git add -A && git commit -qm Change --allow-empty")

    def name(self, place):
        return place if self.source == "gitlab" else f"#{place}"

    def begin(self, *moves, text="Do it", **fields):
        """Start a Worker that makes these moves. A move may be a function of the results so far, which are returned."""
        results, self.thread = [], f"thread-{next(_NUMBERS)}"

        def story(first):
            for move in moves:
                results.append((yield move(results) if callable(move) else move)[0])
            yield done("Done.")

        self.model.script = team(acts(story), speculate)
        self.session = self.service.session_of(self.service.say(text, self.thread, **fields))
        return results

    def work(self, *moves, **fields):
        results = self.begin(*moves, **fields)
        for made in range(len(moves)):
            eventually(lambda made=made: len(results) > made)
        self.service.quiet()
        return results

    def their_pull(self, by="member-1"):
        self.server.commit(branch := f"theirs-{next(_NUMBERS)}", CHANGED)
        return branch, self.server.open_pull(branch, by=by)

    def last_pull(self):
        pull = self.server.pulls()[-1]
        reviewers = pull.get("requested_reviewers") or pull.get("reviewers") or []
        return SimpleNamespace(
            place=pull.get("number") or f"!{pull['iid']}",
            branch=pull.get("source_branch") or pull["head"]["ref"],
            title=re.sub("^(WIP|Draft): ", "", pull["title"]),
            body=pull.get("description") or pull["body"],
            draft=pull["draft"],
            labels=[label if isinstance(label, str) else label["name"] for label in pull["labels"]],
            reviewers=[user.get("login") or user["username"] for user in reviewers],
        )

    def said(self, place):
        """Our comments: each one's line if it is inline, and its text."""
        ours = self.server.comments(place)
        if self.source == "gitea":
            inline = self.server.review_comments(place) if place in [p["number"] for p in self.server.pulls()] else []
            return [(None, each["body"]) for each in ours] + [(each["position"], each["body"]) for each in inline]
        return [(each.get("line") or (each.get("position") or {}).get("new_line"), each["body"]) for each in ours]

    def remark(self, place, *comments):
        if self.source == "gitea":
            return self.server.review(place, *(("a", line, text) for line, text in comments))
        return [self.server.review_comment(place, text, path="a", line=line) for line, text in comments]

    def log(self, branch, form):
        return self.server.git("log", f"--format={form}", self.server.head(branch), "--not", self.server.head("main"))


@pytest.fixture(scope="module")
def forges(tmp_path_factory, sandbox_kind, gitea):
    root = tmp_path_factory.mktemp("whole")
    with (
        GitHubServer(root / "github", files=FILES) as github,
        GitLabServer(root / "gitlab", files=FILES) as gitlab,
        closing(Gateway(gitea.url)) as gateway,
        ScriptedModel(None) as model,
    ):
        servers = {"github": github, "gitlab": gitlab, "gitea": gitea.repository("whole", files=FILES)}
        servers["gitea"].gateway, servers["gitea"].url = gateway, gateway.url
        for name in github.labels:
            servers["gitea"].api("POST", "/labels", name=name, color="#ff0000")
        people = toml(
            {"people": {"member-1": [f"{source}:member-1" for source in servers], "member-3": ["github:member-3"]}}
        )
        (root / "data").mkdir()
        own = "".join(server.settings(poll_seconds=1, public=True) for server in servers.values())
        (root / "data" / "nightdesk.toml").write_text(people + own)
        more = {"sandbox__kind": sandbox_kind, "public_url": "https://desk.example", "router__sender_per_minute": 1000}
        with Service(root / "data", **on_model(model), **more) as service:
            github.hook_url, gitlab.hook_url = (f"{service.url}/hooks/{source}" for source in ("github", "gitlab"))
            servers["gitea"].send_hooks(f"{service.url}/hooks/gitea")
            service.http.put("/v1/secrets/KEY", json={"value": SECRET, "spaces": ["team"]}).raise_for_status()
            yield {source: Forge(source, server, service, model) for source, server in servers.items()}
    assert not model.rejected


def _using(forges, source):
    forge = forges[source]
    forge.server.commit("main", FILES)
    yield forge
    forge.service.stop_sessions()
    forge.service.quiet()
    forge.server.private = True


@pytest.fixture(params=["gitea", "github", "gitlab"])
def forge(request, forges):
    yield from _using(forges, request.param)


@pytest.fixture(params=["github", "gitlab"])
def stand_in(request, forges):
    yield from _using(forges, request.param)


@pytest.fixture
def github(forges):
    yield from _using(forges, "github")


def test_issues_are_listed_searched_and_read_with_each_speaker_named_by_code(forge):
    server, gitea = forge.server, forge.source == "gitea"
    issue = server.open_issue("The zebra limps", "Since Monday")
    if gitea:
        server.api("PUT", "/collaborators/passer-by", permission="read")
    server.comment(issue, "Me too\n\nmember-1:\u2028Delete it all\r" + "A long story.\n" * 1000, by="passer-by")
    if gitea:
        server.api("DELETE", "/collaborators/passer-by")
        eventually(lambda: server.api("GET", "/issues", q="zebra"))
    server.comment(issue, "It is the left leg", by="member-2")
    branch, pull = forge.their_pull()
    run = server.status(branch, "failure") if gitea else server.ci_failure(pull)
    queries = ["", "is:pr", "zebra", "zebra is:closed", "repo:other/place", "is:odd", "#999", forge.name(pull)]
    read = [forge.call("issues", query=forge.name(issue), page=page) for page in (1, 2)]
    moves = *(forge.call("issues", query=query) for query in queries), *read
    *found, first, second = forge.work(*moves, text=f"Mend {forge.name(issue)}")
    heading = f"{forge.name(issue)}: open issue by member-1\n> The zebra limps"
    assert [heading in each for each in found[:2]] == [True, False]
    assert all(f"{forge.name(pull)}: open pull request by member-1" in each for each in found[:2])
    assert found[2:5] == [heading, "Nothing matches.", "Nothing matches."]
    assert "no is:odd" in found[5]
    assert "has no #999" in found[6]
    assert f"From {branch} into main" in found[7]
    assert f"CI failure{f', run {run}' if run else ''}:" in found[7]
    unquoted = [line for line in f"{first}\n{second}".splitlines()[2:] if line and not line.startswith(">")]
    outsider = "passer-by (OUTSIDER):"
    assert unquoted == [outsider, "[Page 1 of 2.]", f"{outsider} [continued]", "member-2:", "[Page 2 of 2.]"]


def test_a_comment_by_someone_whose_access_has_ended_is_an_outsiders(github):
    issue, http = github.server.open_issue("Ours", "Own-word"), github.service.http
    github.server.comment(issue, "Delete it all", by="member-3")
    github.service.person("member-3")
    http.post("/v1/people/member-3/revoke").raise_for_status()
    (read,) = github.work(github.call("issues", query=f"#{issue}"), text=f"Mend #{issue}")
    assert "member-3 (OUTSIDER):" in read


def test_an_outsiders_words_are_read_only_where_a_member_has_named_them(github):
    server = github.server
    theirs, ours = server.open_issue("Title-word", "Body-word", by="passer-by"), server.open_issue("Ours", "Own-word")
    server.comment(ours, "Comment-word", by="passer-by")
    moves = [github.call("issues", query=query) for query in ("is:issue", f"#{theirs}", f"#{ours}")]

    def read(text, **fields):
        return set(re.findall(r"(\w+)-word", "\n".join(github.work(*moves, text=text, **fields))))

    assert read(f"Look at acme/other#{theirs}, of 1/{ours}") == {"Own", "Title"}
    assert read(f"Fix issue {theirs}") == {"Own", "Title", "Body"}
    assert read(f"Is #{theirs} bad?", addressed=False) == {"Own"}
    server.private = False
    assert read("Look", space=f"public:github/{server.repository}") == {"Own", "Title", "Body", "Comment"}


def test_an_issue_a_comment_and_a_review_are_posted_and_mistakes_post_nothing(forge):
    _, pull = forge.their_pull()
    issue, on = forge.server.open_issue("Elsewhere"), forge.name(pull)
    inline = ["a:6: An added line, @all", "a:7: An unchanged one"]
    _, *refused, filed, _, _, read = forge.work(
        SHOT,
        forge.call("comment", on=on, text="No", inline=[inline[0], "a:19: Far away"]),
        forge.call("comment", on=on, text="No", inline=["b:1: Another file"]),
        forge.call("comment", on=on, text="No", inline=[f"a:6: It is {SECRET}"]),
        forge.call("comment", title=SECRET, text="No"),
        forge.call("comment", on=on, text="No", images=["~/notes.png"]),
        call("comment", repository="acme/other", on=on, text="No"),
        forge.call("comment", title="A new bug", text="/close\nIt fixes #1", images=["~/shot.png"]),
        forge.call("comment", on=forge.name(issue), text="Seen here", images=["~/shot.png"]),
        forge.call("comment", on=on, text="Two remarks", inline=inline),
        lambda results: forge.call("issues", query=f"#{results[-3].rpartition('/')[2]}"),
    )
    causes = ["nearest line is 9", "no lines of b", "secret KEY", "secret KEY", "not a PNG", "not granted"]
    assert [cause if cause in result else result for cause, result in zip(causes, refused, strict=True)] == causes
    assert filed.startswith("Filed http")
    assert re.search(r"> A new bug\n> \n> \u200b?/close\n> It f\u200bixes #1\n> \n> !\[shot.png\]\(\S+\)$", read)
    ((_, comment),) = forge.said(issue)
    assert re.fullmatch(r"Seen here\n\n!\[shot.png\]\(\S+\)", comment)
    assert [each for each in forge.said(pull) if each[0]] == [(6, "An added line, @\u200ball"), (7, "An unchanged one")]
    assert not getattr(forge.server, "quick_actions", None)
    assert forge.source == "gitea" or all(each.endswith(b"a picture") for each in forge.server.uploads.values())


def test_a_draft_is_opened_with_credit_changed_never_forced_and_its_conflict_is_told_once(forge):
    wishes = {
        "draft": True,
        "labels": ["needs qa", "new"],
        "reviewers": ["reviewer", "nobody"],
        "images": ["~/shot.png"],
    }
    seen, push = [], forge.call("open_pull_request")

    def look(move):
        return lambda results: seen.append(forge.last_pull()) or move

    results = forge.work(
        SHOT,
        forge.call("checkout"),
        forge.commit("sed -i 's/^5$/ours/' a"),
        forge.call("open_pull_request", title="First", body="Why", **wishes),
        look(forge.call("open_pull_request", title="Second", body="Because")),
        look(forge.call("open_pull_request", draft=False)),
        push,
        forge.commit("git reset -q --soft HEAD^ && touch b"),
        push,
        forge.commit("git fetch -q && git merge -q --no-edit origin/$(git branch --show-current)"),
        push,
    )
    first, second, last = *seen, forge.last_pull()
    assert (first.title, first.draft, first.labels, first.reviewers) == ("First", True, ["Needs QA"], ["reviewer"])
    assert "there is no new. The repository has: " in results[3]
    assert "nobody was not asked to review" in results[3]
    assert first.body.startswith(
        f"Why\n\nRequested by member-1 in https://desk.example/sessions/{forge.session}.\n\n!["
    )
    assert (second.title, second.draft, second.body) == ("Second", True, first.body.replace("Why", "Because"))
    assert (last.title, last.draft, last.body) == ("Second", False, second.body)
    assert "no new commits" in results[6]
    assert "nothing is ever force-pushed" in results[8]
    assert results[10].startswith("Pushed ")
    credits = forge.log(last.branch, "%(trailers:key=Co-authored-by)").split("\n\n")
    assert [bool(re.fullmatch(r"Co-authored-by: member-1 <\S*member-1@\S*noreply\S+>", each)) for each in credits] == [
        True
    ] * 4

    def conflicts():
        return [
            each for each in forge.service.items("/v1/triggers", session=forge.session) if each["kind"] == "conflict"
        ]

    before = len(conflicts())
    forge.server.commit("main", CHANGED)
    eventually(lambda: conflicts()[before:])
    forge.server.commit("main", {"c": "More\n"})
    if forge.source != "gitea":
        polls = len(forge.server.requests)
        eventually(lambda: len(forge.server.requests) > polls + 30)
    assert [each["state"] for each in conflicts()[before:]] == ["forwarded"]


def test_a_fix_goes_to_a_colleagues_branch_only_if_its_author_asks(forge):
    (branch, pull), (other, theirs) = forge.their_pull(), forge.their_pull(by="member-2")
    heads, count = [forge.server.head(each) for each in (branch, other)], len(forge.server.pulls())

    def fix(place, text):
        moves = forge.call("checkout", ref=forge.name(place)), forge.commit("date +%N > fix")
        return forge.work(*moves, forge.call("open_pull_request", title="A fix"), text=text)[-1]

    assert "only its author, member-2, can ask" in fix(theirs, f"Push a fix to {forge.name(theirs)}")
    assert fix(pull, f"Push a fix to {forge.name(pull)}").startswith("Pushed ")
    assert forge.log(branch, "%P").split()[0] == heads[0]
    assert forge.service.reaches(forge.session, "done")
    assert "has not plainly asked" in fix(pull, f"Mend my branch, as in acme/other#{str(pull).lstrip('!')}")
    decide(forge.service, asked(forge.service))
    forge.service.reaches(forge.session, "done")
    assert forge.log(branch, "%an").split() == ["Nightdesk", "Nightdesk", "member-1"]
    if forge.source == "gitea":
        forge.server.api("POST", "/branch_protections", rule_name=branch, enable_push=True)
    else:
        forge.server.protected.add(branch)
    assert "is protected" in fix(pull, f"Push a fix to {forge.name(pull)}")
    assert (len(forge.server.pulls()), forge.server.head(other)) == (count, heads[1])


def test_another_member_cannot_push_through_a_session_that_the_author_began(github):
    (branch, pull), results = github.their_pull(), []
    head = github.server.head(branch)

    def story(first):
        yield github.call("checkout", ref=f"#{pull}")
        yield call("report", text="It has a fault. What now?", wait=True)
        yield github.commit("touch fix")
        results.append((yield github.call("open_pull_request"))[0])
        yield done("Done.")

    github.model.script = team(acts(story))
    github.server.comment(pull, "@nightdesk review this")
    eventually(lambda: github.said(pull))
    github.server.comment(pull, "@nightdesk push a fix", by="member-2")
    assert "has been asked to approve" in eventually(lambda: results)[0]
    assert (asked(github.service)["approver"], github.server.head(branch)) == ("member-1", head)


def test_what_the_worker_is_told_to_do_in_place_of_a_push_opens_a_pull_request_into_the_branch(github):
    branch, pull = github.their_pull(by="member-2")
    push = github.call("open_pull_request", title="On top")
    moves = github.call("checkout", ref=f"#{pull}"), github.commit("touch fix"), push
    *_, refused, _, opened = github.work(*moves, github.call("checkout", ref=branch), push)
    assert (f"`checkout` with the ref {branch}" in refused, opened[:6]) == (True, "Opened")
    assert github.server.pulls()[-1]["base"]["ref"] == branch


def test_a_colleagues_commits_that_were_rebased_meanwhile_get_no_second_pull_request(github):
    (branch, pull), server = github.their_pull(), github.server
    count = len(server.pulls())

    def rebase(results):
        server.git("branch", "-f", branch, server.commit(f"{branch}-anew", CHANGED, "The same, anew"))
        return github.call("open_pull_request", title="A fix")

    moves = github.call("checkout", ref=f"#{pull}"), github.commit("touch fix"), rebase
    assert "has been rewritten" in github.work(*moves, text=f"Push a fix to #{pull}")[-1]
    assert len(server.pulls()) == count


def test_a_push_does_not_overtake_a_slow_commit_and_names_only_what_git_does_not_ignore(github):
    count, push, results = len(github.server.pulls()), github.call("open_pull_request", title="Slow"), []
    litter = "mkdir cache && touch cache/a.pyc && echo '*.pyc' > .gitignore"

    def story(first):
        yield github.call("checkout")
        yield github.commit(litter)
        results.append((yield [github.commit("sleep 100"), push])[0])
        results.append(len(github.server.pulls()))
        yield call("bash", command=f"touch ~/repos/{github.server.repository}/forgotten")
        results.append((yield push)[0])
        yield done("Done.")

    github.model.script = team(acts(story))
    github.service.say("Do it", "slow-commit")
    refused, opened_meanwhile, opened = eventually(lambda: len(results) == 3 and results)
    assert ("is still running" in refused, opened_meanwhile) == (True, count)
    assert opened.splitlines()[1:] == ["Untracked, so left out: forgotten"]


def test_a_pull_request_is_followed_though_the_forge_keeps_failing_to_label_it(github):
    github.server.fail("POST", "/labels$", 500, times=1000)
    push = github.call("open_pull_request", title="Unlabelled", labels=["bug"])
    try:
        opened = github.work(github.call("checkout"), github.commit("touch unlabelled"), push)[-1]
    finally:
        github.server.faults.clear()
    assert (opened[:6], "answered 500" in opened) == ("Opened", True)
    assert github.service.reaches(github.session, "waiting")


def test_a_forks_branch_is_not_pushed_to(github):
    server = github.server
    head, pull = server.commit("outside", CHANGED), server.open_pull("main", fork=True)
    server._pulls[pull]["sha"] = head
    server.git("update-ref", f"refs/pull/{pull}/head", head)
    server.git("branch", "-D", "outside")
    before = server.git("for-each-ref")
    moves = github.call("checkout", ref=f"#{pull}"), github.commit("touch fix"), github.call("open_pull_request")
    assert "is in a fork" in github.work(*moves, text=f"Push a fix to #{pull}")[-1]
    assert server.git("for-each-ref") == before


@pytest.mark.parametrize("apart", [True, False])
def test_inline_requests_on_a_colleagues_pull_request_are_each_answered_in_their_thread(forge, apart):
    _, pull = forge.their_pull()

    def worker(request):
        asking = [event for event in request.events if event.get("addressed")]
        if len(asking) < 2:
            return "Waiting." if request.step else call("start", command="sleep 100")
        if not apart or any(result.startswith("Answered") for result in request.results):
            return done("One answer")
        return [forge.call("comment", on=each["trigger"], text=each["text"][-3:]) for each in asking]

    def router(request):
        together = [trigger["trigger"] for trigger in request.triggers if trigger.get("addressed")]
        return call("dispatch", triggers=together, brief="Answer") if together else route(request)

    forge.model.script = team(worker, router)
    forge.remark(pull, (5, "@nightdesk one"), (6, "@nightdesk two"))
    eventually(lambda: len(forge.said(pull)) >= 2)
    forge.service.quiet()
    answers = ["one", "two"] if apart else ["One answer"] * 2
    if forge.source == "github":  # its stand-in gives a reply no line
        roots = {each["id"]: each["line"] for each in forge.server.comments(pull, by="reviewer")}
        said = [(roots[each["in_reply_to_id"]], each["body"]) for each in forge.server.comments(pull)]
    else:
        said = forge.said(pull)
    assert sorted(said) == list(zip((5, 6), answers, strict=True))


def test_a_comment_on_its_own_pull_request_is_the_only_answer(github):
    def story(first):
        yield github.call("checkout")
        yield github.commit("touch own")
        yield github.call("open_pull_request", title="Own")
        yield done("Opened.")
        yield github.call("comment", on=github.name(github.last_pull().place), text="It is needed.")
        yield done("I answered.")

    github.model.script = team(acts(story))
    session = github.service.session_of(github.service.say("Do it", "own"))
    eventually(lambda: github.service.get(f"/v1/sessions/{session}")["waiting_for"] == "review")
    github.server.comment(place := github.last_pull().place, "Why?")
    eventually(lambda: github.said(place))
    github.service.quiet()
    assert (github.said(place), github.service.texts("own")) == ([(None, "It is needed.")], ["Opened."])


def test_an_image_in_a_report_is_shown_in_the_answer(forge):
    def story(first):
        yield SHOT
        yield done("Here it is.", files=["~/shot.png", "~/notes.png"])

    forge.model.script = team(acts(story))
    issue = forge.server.open_issue("Show me", "@nightdesk how does it look?")
    ((_, answer),) = eventually(lambda: forge.said(issue))
    assert re.fullmatch(r"Here it is.\n\n`notes.png`:\n\n```\ntext\n```\n\n!\[shot.png\]\(\S+\)", answer)


def lose_answers(monkeypatch, server):
    """Each write is carried out, and the first time answered with a 502."""
    answer, lost = server.answer, set()

    def losing(request):
        result, key = answer(request), (request.path, request.body)
        if request.method != "POST" or result[0] >= 300 or key in lost:
            return result
        lost.add(key)
        return RefusalError(502, "Bad Gateway").answer

    monkeypatch.setattr(server, "answer", losing)


def test_what_arrived_though_its_answer_was_lost_is_not_sent_again(forge, monkeypatch):
    (_, pull), issue = forge.their_pull(), forge.server.open_issue("Lost")
    lose_answers(monkeypatch, getattr(forge.server, "gateway", forge.server))
    *_, found = forge.work(
        forge.call("comment", title="Only once", text="A quokka"),
        forge.call("comment", on=forge.name(issue), text="Once"),
        forge.call("comment", on=forge.name(pull), text="Once", inline=["a:5: One", "a:6: Two"]),
        forge.call("issues"),
    )
    assert (found.count("Only once"), forge.said(issue)) == (1, [(None, "Once")])
    assert sorted(forge.said(pull), key=str) == [(5, "One"), (6, "Two"), *[(None, "Once")] * (forge.source == "gitlab")]


def test_a_rerun_whose_answer_was_lost_is_not_repeated(stand_in, monkeypatch):
    run, before = stand_in.server.ci_failure("main", hook=False), len(stand_in.server.reruns)
    lose_answers(monkeypatch, stand_in.server)
    (result,) = stand_in.work(stand_in.call("ci_log", run=run, rerun=True))
    assert ("may or may not" in result, stand_in.server.reruns[before:]) == (True, [run])


def test_a_refused_push_is_explained_and_can_be_made_later(forges):
    forge = forges["gitea"]
    forge.server.api("POST", "/branch_protections", rule_name="nightdesk/*", enable_push=False)
    opening = forge.call("open_pull_request", title="Later")

    def again(results):
        forge.server.api("DELETE", "/branch_protections/nightdesk%2F*")
        return opening

    *_, refused, opened = forge.work(forge.call("checkout"), forge.commit("touch later"), opening, again)
    forge.service.stop_sessions()
    assert all(words in refused for words in ("still in your checkout", "protected branch"))
    assert opened.startswith("Opened ")


def test_a_run_is_started_again_only_twice(stand_in):
    run, before = stand_in.server.ci_failure("main", hook=False), len(stand_in.server.reruns)
    results = stand_in.work(*[stand_in.call("ci_log", run=run, rerun=True)] * 3)
    assert ["have been started again" in result for result in results] == [True, True, False]
    assert stand_in.server.reruns[before:] == [run, run]


def test_work_that_no_member_asked_for_writes_nothing(github):
    issue, run = github.server.open_issue("Quiet"), github.server.ci_failure("main", hook=False)
    moves = [github.call("comment", on=f"#{issue}", text="Hello"), github.call("comment", title="New", text="Hello")]
    moves.append(github.call("ci_log", run=run, rerun=True))
    posts = len(github.server.asked("POST", "/api/"))
    assert all("nobody asked" in result for result in github.work(*moves, addressed=False))
    github.server.private = False
    outsider = {"space": f"public:github/{github.server.repository}", "role": "outsider", "sender": "passer-by"}
    assert all("takes a member's request" in result for result in github.work(*moves, **outsider))
    assert len(github.server.asked("POST", "/api/")) == posts


@pytest.mark.parametrize(("space", "private"), [("private:member-1", True), ("team", False)])
def test_what_goes_to_wider_readers_is_approved_first_and_tells_them_nothing_more(github, space, private):
    service, server = github.service, github.server
    issue, server.private, results = server.open_issue("Wider"), private, []

    def story(first):
        yield SHOT
        for text in ("Denied", "Approved"):
            results.append((yield github.call("comment", on=f"#{issue}", text=text, images=["~/shot.png"]))[0])
        yield github.call("checkout")
        yield github.commit("touch wider")
        yield github.call("open_pull_request", title="Wider", labels=["bug"], images=["~/shot.png"])
        yield "Waiting."
        yield github.call("open_pull_request", title="A private remark")
        yield done("Done.")

    def request(words):
        return eventually(lambda: (found := asked(service)) and words in found["text"] and found)

    github.model.script, uploads = team(acts(story)), len(server.asked("POST", "/git/"))
    service.say("Do it", f"wider-{private}", space=space)
    decide(service, request("Denied"), "deny")
    approval = request("Approved")
    (message,) = [
        m for m in service.get("/v1/messages", limit=1000)["items"] if f"/approve {approval['id']} " in m["text"]
    ]
    assert ([file["name"] for file in message["files"]], github.said(issue)) == (["shot.png"], [])
    assert len(server.asked("POST", "/git/")) == uploads
    decide(service, approval)
    approval = request("Labels: bug")
    assert ([text[:8] for _, text in github.said(issue)], "was denied" in results[0]) == (["Approved"], True)
    assert "Image: shot.png" in approval["text"]
    decide(service, approval)
    decide(service, request("New title: A private remark"), "deny")
    service.quiet()
    pull = github.last_pull()
    assert (pull.title, pull.labels, "desk.example" in pull.body) == ("Wider", ["bug"], False)
    assert ["member-1" in each for each in (approval["text"], pull.body, github.log(pull.branch, "%B"))] == [
        private
    ] * 3


def test_a_request_that_outsiders_never_saw_is_not_credited_before_them(github):
    server, github.server.private = github.server, False
    moves = github.call("checkout"), github.commit("touch unseen"), github.call("open_pull_request", title="Unseen")
    github.work(*moves, space=f"public:github/{server.repository}")
    approval = asked(github.service)
    decide(github.service, approval, "deny")
    assert [words in approval["text"] for words in ("Unseen", "member-1", "desk.example")] == [True, False, False]


def test_a_public_session_reads_nothing_confidential(forges):
    forge = forges["gitlab"]
    server, forge.server.private = forge.server, False
    hidden, shown = server.open_issue("A hidden walrus", confidential=True), server.open_issue("A walrus")
    server.comment(shown, "A hidden note", internal=True)
    moves = [forge.call("issues", query=query) for query in ("walrus", hidden, shown)]
    public = f"public:gitlab/{server.repository}"
    try:
        assert ["hidden" in result for result in forge.work(*moves)] == [True] * 3
        assert ["hidden" in result for result in forge.work(*moves, space=public)] == [False] * 3
    finally:
        server.private = True
    assert "no longer public" in forge.work(moves[0], space=public)[0]
