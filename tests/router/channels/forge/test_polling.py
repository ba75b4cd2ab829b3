"""GitHub, as an App, and GitLab with no webhooks, through the real service."""

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.service import eventually
from tests.support.services.forge_desk import forge_service

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("forge_polling")]

LONG_AGO = "2020-01-01T00:00:00Z"
HOME = 'home = "github:Acme/Shop#1"\n'


@pytest.fixture(scope="module")
def desks(tmp_path_factory, sandbox_kind):
    root, key = tmp_path_factory.mktemp("polling"), rsa.generate_private_key(65537, 2048)
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (root / "app.pem").write_bytes(key.private_bytes(*pem))
    app_key = root / "app.pem", key.public_key()
    with forge_service(root, sandbox_kind, hooks=False, app_key=app_key, settings=HOME) as desks:
        for desk in desks.values():
            desk.server.open_issue("Home", at=LONG_AGO)
            desk.old = desk.server.open_issue("@nightdesk an old request", at=LONG_AGO)
            desk.server.comment(desk.old, "@nightdesk an old comment", at=LONG_AGO)
        with desks["github"].service:
            eventually(lambda: all(desk.server.asked("GET", "/issues$") for desk in desks.values()))
            yield desks


@pytest.fixture(params=["github", "gitlab"])
def forge(request, desks):
    return desks[request.param]


def test_the_past_is_not_replayed_and_no_webhook_is_taken(forge):
    forge.server.comment(forge.old, "Something new")
    assert [trigger["text"] for trigger in eventually(lambda: forge.on(forge.old))] == ["Something new"]
    assert forge.service.http.post(f"/hooks/{forge.source}", content="{}").status_code == 404


def test_mentions_edits_and_assignments_are_each_answered_once(forge):
    issue = forge.server.open_issue("A bug", "@nightdesk say: one")
    forge.answers(issue)
    comment = forge.server.comment(issue, "say: two", by="member-2")
    eventually(lambda: forge.on(issue, text="say: two"))
    forge.server.edit(issue, comment, "@nightdesk say: two", by="member-2")
    forge.answers(issue, 2)
    forge.server.assign(issue, forge.server.me)
    assert [answer["body"] for answer in forge.answers(issue, 3)] == ["one", "two", "Heard."]
    assert [trigger["kind"] for trigger in forge.heard(issue)] == ["message", "message", "edit", "message"]


def test_a_branchs_ci_is_found(forge):
    def results():
        return [trigger["text"][:9] for trigger in forge.triggers(kind="ci") if "@main:" in trigger["thread"]]

    forge.server.ci_failure("main")
    eventually(results)
    forge.server.ci_success("main")
    eventually(lambda: results() == ["CI failed", "CI passed"])


def test_every_page_of_comments_is_read(forge):
    with forge.server.lock:
        issue = forge.server.open_issue("Long")
        for number in range(99):
            forge.server.comment(issue, f"Remark {number}", at=LONG_AGO)
    for text in ("The last of a page", "The first of the next"):
        forge.server.comment(issue, text)
        eventually(lambda text=text: forge.on(issue, text=text))


def test_a_gitlab_project_may_have_no_issues(desks):
    forge = desks["gitlab"]
    forge.server.issues_enabled = False
    forge.server.commit("no-issues", {"a": "1"})
    try:
        assert forge.answers(forge.server.open_pull("no-issues", body="@nightdesk say: here"))[0]["body"] == "here"
    finally:
        forge.server.issues_enabled = True


def test_a_moved_repository_is_still_polled_and_an_apps_token_is_renewed(forge):
    forge.server.name = "moved/store"
    forge.server.tokens = {forge.server.token}
    try:
        assert forge.answers(forge.server.open_issue("Moved", "@nightdesk say: here"))[0]["body"] == "here"
    finally:
        forge.server.name = forge.server.repository


def test_a_service_desk_issue_is_polled_into_a_space_of_its_own(desks):
    forge = desks["gitlab"]
    ticket = forge.server.open_ticket("My order")
    forge.server.comment(ticket, "We are on it")
    eventually(lambda: len(forge.on(ticket)) == 2)
    assert {trigger["space"] for trigger in forge.on(ticket)} == {f"public:gitlab/{forge.thread(ticket)}"}


def test_an_outsiders_issue_is_shown_in_the_home_thread(desks):
    desks["gitlab"].server.open_issue("From outside", "/close @all", by="stranger")
    home = desks["github"].server
    (notice,) = eventually(lambda: [c["body"] for c in home.comments(1) if "From outside" in c["body"]])
    assert "/release t" in notice


def test_a_refused_token_is_shown_and_nothing_is_missed(forge):
    forge.server.fail("GET", "/issues$", 401, "Bad credentials", times=1000)
    assert "401" in eventually(lambda: forge.problem)
    issue = forge.server.open_issue("Meanwhile", "@nightdesk say: found")
    forge.server.faults.clear()
    assert forge.answers(issue)[0]["body"] == "found"
    eventually(lambda: not forge.problem)


def test_what_happened_during_downtime_arrives_once(desks):
    service = desks["github"].service
    followed = {desk: desk.follow()[:2] for desk in desks.values()}
    comments = {desk: desk.server.review_comment(pull, "Before") for desk, (_, pull) in followed.items()}
    for desk, (_, pull) in followed.items():
        desk.answers(pull)
    service.quiet()
    service.stop()
    for desk, (_, pull) in followed.items():
        comments[desk]["updated_at"] = "2099-01-01T00:00:00Z"  # as resolving it does
        desk.server.review(pull)
        desk.server.close(pull)
    service.start()
    for desk, (session, pull) in followed.items():
        service.reaches(session, "done", "stopped", "failed")
        eventually(lambda desk=desk, pull=pull: desk.heard(pull, kind="closed"))
        assert [trigger["kind"] for trigger in desk.heard(pull)] == ["review", "review", "closed"]
