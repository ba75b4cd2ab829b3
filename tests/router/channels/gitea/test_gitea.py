"""The Gitea channel against a real Gitea, with its webhooks and by polling. The models are scripted."""

import itertools
import json

import pytest

from nightdesk.bench.model import ScriptedModel, call
from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge.events import Account
from tests.cli.setup.test_init import init, written
from tests.router.channels.forge.test_calls import using
from tests.support.scripts import every_role, team
from tests.support.service import Service, client, eventually, on_model
from tests.support.services import forge_desk

pytestmark = pytest.mark.xdist_group("gitea")
_NAMES = (f"channel-{number}" for number in itertools.count())


@pytest.fixture(scope="module", params=["hooks", "polling"])
def desk(request, gitea, tmp_path_factory, sandbox_kind):
    shop, data = gitea.repository(next(_NAMES), files={"a": "1\n2\n3\n"}), tmp_path_factory.mktemp("gitea") / "data"
    data.mkdir()
    (data / "nightdesk.toml").write_text(shop.settings(hooks=request.param == "hooks", mode="proactive"))
    with ScriptedModel(team(forge_desk.worker, forge_desk.router)) as model:
        own = {"sandbox__kind": sandbox_kind, "router__sender_per_minute": 1000}
        with Service(data, **on_model(model), **own) as service:
            if request.param == "hooks":
                shop.send_hooks(f"{service.url}/hooks/gitea")
            yield forge_desk.Desk("gitea", shop, service, model)


def test_a_member_is_answered_once_and_an_outsider_is_not_heard(desk):
    shop = desk.server
    shop.api("PUT", "/collaborators/passer-by", permission="read")
    number = shop.open_issue("A question", "@nightdesk say: no", by="passer-by")
    assert eventually(lambda: desk.on(number))[0]["reason"] == "outsider"
    shop.api("DELETE", "/collaborators/passer-by")
    other = shop.open_issue("Another")
    shop.comment(number, f"@nightdesk say: Hello @member-2, this closes #{other}", by="member-2")
    (answer,) = desk.answers(number)
    assert answer["body"].replace("\u200b", "") == f"Hello @member-2, this closes #{other}"
    assert answer["body"].count("\u200b") == 2
    eventually(lambda: desk.on(number, reason="echo"))
    assert [each["sender"] for each in desk.heard(number)] == ["gitea:member-2"]


def test_the_author_is_told_by_a_mention_that_notifies_nobody_else(desk, monkeypatch):
    shop, thread = desk.server, "telling"

    def notified(name):
        found = shop.gitea.api("GET", f"/repos/{shop.repository}/notifications", name)
        return [each for each in found if each["subject"]["title"] == "A typo"]

    def asks(text, /, **arguments):
        monkeypatch.setattr(desk.model, "script", team(None, lambda request: call("post", **arguments)))
        count = len(desk.service.texts(thread)) + 1
        desk.service.say(text, thread)
        return desk.service.hears(thread, count)[-1]

    for name in ("member-1", "member-2", "reviewer"):  # so that only a mention or their own issue notifies them
        shop.api("DELETE", "/subscription", name)
    name = f"{shop.repository}#{(number := shop.open_issue('A typo', by='member-2'))}"
    said = asks(
        f"tell the author of {name}, and reviewer", to=name, text="By @member-1", mention=["author", "reviewer"]
    )
    assert said == f"Posted in {name} on gitea."
    assert [each["body"] for each in shop.comments(number)] == ["@member-2 @reviewer\n\nBy @\u200bmember-1"]
    eventually(lambda: notified("reviewer"))
    assert not notified("member-1")
    assert "no member called 'acme/writers'" in asks(f"ping them, {name}", to=name, text="x", mention=["acme/writers"])
    assert "I know of no" in asks("tell #9999", to=f"{shop.repository}#9999", text="x")
    assert "I need an issue" in asks("tell the repository", to=shop.repository, text="x")
    monkeypatch.setattr(desk.model, "script", team(None, lambda request: call("post", to="author", text="Fixed.")))
    shop.comment(number, "@nightdesk tell the author")
    assert desk.answers(number, 2)[1]["body"] == "@member-2\n\nFixed."


def test_an_assignment_is_a_request_only_if_it_is_ours(desk):
    number = desk.server.open_issue("A chore")
    desk.server.api("PATCH", f"/issues/{number}", assignees=["reviewer"])
    desk.server.api("PATCH", f"/issues/{number}", assignees=["reviewer", "nightdesk"])
    desk.answers(number)
    (request,) = desk.heard(number, addressed=True)
    assert (request["sender"], request["text"][:32]) == ("gitea:member-1", "Assigned this issue to nightdesk")


def test_an_edit_and_a_deletion_are_followed(desk):
    number = desk.server.open_issue("Talk")
    kept, gone = (desk.server.comment(number, text) for text in ("The first wording", "A regretted remark"))
    eventually(lambda: len(desk.heard(number)) == 3)
    desk.server.api("PATCH", f"/issues/comments/{kept['id']}", body="The second wording")
    desk.server.api("DELETE", f"/issues/comments/{gone['id']}")
    prompt = desk.prompt(number, "at the talk")
    assert [words in prompt for words in ("first wording", "second wording", "regretted")] == [False, True, False]


def test_a_review_and_a_status_reach_their_pull_request(desk):
    shop = desk.server
    shop.commit("feature", {"a": "1\nx\n3\n"})
    number = shop.open_pull("feature")
    shop.review(number, ("a", 2, "@nightdesk say: It is x."), state="REQUEST_CHANGES", body="Not yet")
    (answer,) = eventually(lambda: shop.review_comments(number))
    assert (answer["path"], answer["position"], answer["body"], shop.comments(number)) == ("a", 2, "It is x.", [])
    assert [each["text"] for each in desk.heard(number, kind="review")] == ["Not yet", "On a:2:\nsay: It is x."]
    (asked,) = shop.review_comments(number, by="reviewer")
    page = shop.reply(number, asked, "@nightdesk say: Still x.")
    (thread,) = page.split('class="conversation-holder"')[1:]
    assert all(f'id="issuecomment-{each["id"]}"' in thread for each in (asked, answer))
    again = eventually(lambda: shop.review_comments(number)[1:])
    assert ([(each["position"], each["body"]) for each in again], shop.comments(number)) == ([(2, "Still x.")], [])
    shop.status("feature", "failure", "2 tests failed")
    (failure,) = eventually(lambda: desk.heard(number, kind="ci"))
    assert "CI failed: ci/tests" in failure["text"]
    shop.status("main", "failure")
    eventually(lambda: desk.triggers(thread=f"{shop.repository}@main:ci/tests"))


def test_a_webhook_needs_its_signature(desk):
    headers = {"X-Gitea-Event": "issues", "X-Gitea-Signature": "0" * 64}
    response = client(desk.service.url).post("/hooks/gitea", content=json.dumps({}), headers=headers)
    assert response.status_code == (
        401 if "webhook_secret" in (desk.service.data / "nightdesk.toml").read_text() else 404
    )


def test_who_writes_and_who_only_reads_is_known_without_being_an_admin(gitea, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shop = gitea.repository(next(_NAMES))
    stranger = Account(login="passer-by", id=gitea.api("GET", "/users/passer-by")["id"])
    colleague = Account(login="reviewer", id=gitea.api("GET", "/users/reviewer")["id"])

    async def known(channel):
        writes = [await channel._can_write(shop.repository, each) for each in (colleague, stranger)]
        return *writes, await channel.guests(shop.repository)

    assert using(shop.settings(), lambda channel: channel.check()) == "nightdesk"
    assert using(shop.settings(), known) == (True, False, None)
    shop.api("PUT", "/collaborators/passer-by", permission="read")
    assert using(shop.settings(), known) == (True, False, f"outsiders can read {shop.repository} (passer-by)")
    shop.api("PUT", "/collaborators/passer-by", permission="write")
    assert using(shop.settings(), known) == (True, True, None)
    shop.api("DELETE", "/collaborators/passer-by")
    readers = gitea.api(
        "POST", "/orgs/acme/teams", name="readers", units_map={"repo.code": "read", "repo.pulls": "read"}
    )
    try:
        gitea.api("PUT", f"/teams/{readers['id']}/members/passer-by")
        shop.api("PUT", "/teams/readers")
        assert "passer-by" in [user["login"] for user in shop.api("GET", "/assignees")]
        assert using(shop.settings(), known) == (True, False, None)
    finally:
        gitea.api("DELETE", f"/teams/{readers['id']}")
    with pytest.raises(ChannelError, match="run the check yourself"):
        using(shop.settings(), lambda channel: channel.ci_log(shop.repository, "1"))


def test_init_tries_the_token_and_writes_the_settings(gitea, tmp_path, sandbox_kind):
    shop = gitea.repository(next(_NAMES))
    with ScriptedModel(every_role) as model:

        def set_up(token):
            (tmp_path / "token").write_text(token)
            pairs = [f"gitea.url={shop.url}", f"gitea.token=@{tmp_path}/token", f"gitea.repositories={shop.repository}"]
            flags = ["--yes", "--provider=openai", f"--api-base={model.url}", "--router=small", "--worker=large"]
            env = {"NIGHTDESK_MODELS__API_KEY": "key", "NIGHTDESK_SANDBOX__KIND": sandbox_kind}
            return init(tmp_path / "data", *flags, *(f"--set={pair}" for pair in pairs), env=env)

        refused = set_up("0" * 40)
        assert (bool(refused.returncode), "gitea.token" in refused.stdout + refused.stderr) == (True, True)
        assert set_up(shop.token).returncode == 0
    assert list(written(tmp_path / "data")["gitea"]["repositories"]) == [shop.repository]
