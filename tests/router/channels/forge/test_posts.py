"""Posting on an issue or pull request by name, and mentioning people there, on the stand-ins for both forges."""

import pytest

from nightdesk.bench.model import call
from tests.support.scripts import done, route, team
from tests.support.service import eventually
from tests.support.services import forge_desk
from tests.support.services.forge_desk import forge_service

pytestmark = [pytest.mark.xdist_group("forge_posts"), pytest.mark.long]

PEOPLE = '[people]\nmember-1 = ["github:member-1", "gitlab:member-1"]\n'


@pytest.fixture(scope="module")
def desks(tmp_path_factory, sandbox_kind):
    with (
        forge_service(tmp_path_factory.mktemp("forges"), sandbox_kind, hooks=True, settings=PEOPLE) as desks,
        desks["github"].service as service,
    ):
        for source, desk in desks.items():
            desk.server.hook_url = f"{service.url}/hooks/{source}"
        yield desks


@pytest.fixture(params=["github", "gitlab"])
def forge(request, desks):
    yield (desk := desks[request.param])
    desk.server.private, desk.model.script = True, team(forge_desk.worker, forge_desk.router)


def posts(forge, **arguments):
    """Have the Router make this post, and pass on an error."""

    def router(request):
        asking = [each for each in request.triggers if each["addressed"]]
        if asking and "unhandled" in str(request.fresh):
            return call("reply", thread=asking[0]["thread"], text=request.results[-1])
        return call("post", **arguments) if asking else "Nothing to do."

    forge.model.script = team(forge_desk.worker, router)


def ask(forge, words, to, text="Fixed.", **more):
    """Ask through the API, and return the answer."""
    posts(forge, to=f"{to} on {forge.source}", text=text, **more)
    count = len(forge.service.texts("asking")) + 1
    forge.service.say(f"{words}, in {to}", "asking")
    return forge.service.hears("asking", count)[-1]


def bodies(forge, place):
    forge.service.quiet()
    return [each["body"] for each in forge.server.comments(place)]


def test_the_author_and_a_member_are_mentioned_and_the_text_does_nothing(forge):
    issue = forge.server.open_issue("A typo", by="member-2")
    said = ask(
        forge, "tell the author and reviewer", forge.thread(issue), "/close @all", mention=["author", "reviewer"]
    )
    assert said == f"Posted in {forge.thread(issue)} on {forge.source}."
    (body,) = bodies(forge, issue)
    assert (body.replace("\u200b", ""), "@all" in body) == ("@member-2 @reviewer\n\n/close @all", False)
    assert not getattr(forge.server, "quick_actions", None)


def test_the_author_of_a_pull_request_is_told_from_its_thread(forge):
    forge.server.commit("typo", {"README.md": "Fixed"})
    pull = forge.server.open_pull("typo", by="member-2")
    posts(forge, to="author", text="Fixed.")
    forge.server.comment(pull, "@nightdesk tell the author")
    assert forge.answers(pull)[0]["body"] == "@member-2\n\nFixed."
    assert ask(forge, "say so", forge.thread(pull)).startswith("Posted in")


def test_a_stranger_a_group_and_a_missing_issue_are_unknown(forge):
    issue = forge.server.open_issue("A typo")
    for name in ("stranger", "nobody-at-all", "acme/writers", "nightdesk"):
        assert f"no member called '{name}'" in ask(forge, f"ping {name}", forge.thread(issue), mention=[name])
    assert "I know of no" in ask(forge, "say so", f"{forge.server.repository}#9999")
    assert bodies(forge, issue) == []


def test_a_public_issue_needs_approval(forge):
    issue = forge.server.open_issue("A typo")
    forge.service.quiet()
    forge.server.private = False
    assert "which outsiders can read" in ask(forge, "say so", forge.thread(issue), "For everyone.")
    assert bodies(forge, issue) == []
    forge.decide(forge.approval("For everyone."), by="member-1").raise_for_status()
    assert forge.answers(issue)[0]["body"] == "For everyone."


def test_a_promise_about_more_work_on_a_pull_request_outlasts_a_progress_report(forge):
    session, pull, _ = forge.follow()
    issue = forge.server.open_issue("A typo")
    forge.service.quiet()
    moves = [call("post", to=f"{forge.thread(issue)} on {forge.source}"), call("report", text="On it."), done("Done.")]
    forge.model.script = team(lambda request: moves.pop(0), route)
    forge.server.comment(pull, f"Rename it, and post the outcome in {forge.thread(issue)}")
    assert forge.answers(issue)[0]["body"] == "Done."
    forge.service.reaches(session, "waiting")


def test_a_repository_of_a_private_space_is_not_that_persons_direct_messages(tmp_path, sandbox_kind):
    with forge_service(tmp_path, sandbox_kind, hooks=True, settings=PEOPLE) as desks:
        forge, file = desks["github"], tmp_path / "data" / "nightdesk.toml"
        file.write_text(file.read_text().replace('mode = "proactive"', 'space = "private:member-1"'))
        with forge.service as service:
            forge.server.hook_url = f"{service.url}/hooks/github"
            issue, own = forge.server.open_issue("A typo"), service.person("member-1")
            posts(forge, to=f"{forge.thread(issue)} on github", text="From a DM.")
            own.say(f"say so in {forge.thread(issue)}")
            assert "May I post this" in own.hears()[0]
            posts(forge, to="me", text="For me alone.")
            forge.server.comment(issue, "@nightdesk DM me")
            assert forge.answers(issue)[0]["body"].startswith("Posted in a direct message")
            assert eventually(lambda: own.texts("direct")) == ["For me alone."]
