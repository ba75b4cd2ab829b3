"""Edits, deletions and refused tokens on both forges, with webhooks and without, through the real service."""

import re

import pytest

from tests.support.scripts import requests_of
from tests.support.service import eventually
from tests.support.services.forge_desk import forge_service

pytestmark = pytest.mark.xdist_group("forge_changes")


@pytest.fixture(scope="module", params=["hooks", pytest.param("polling", marks=pytest.mark.long)])
def desks(request, tmp_path_factory, sandbox_kind):
    hooks = request.param == "hooks"
    with (
        forge_service(tmp_path_factory.mktemp("changes"), sandbox_kind, hooks=hooks) as desks,
        desks["github"].service as service,
    ):
        for source, desk in desks.items():
            desk.server.hook_url = f"{service.url}/hooks/{source}" if hooks else None
        eventually(lambda: hooks or all(desk.server.asked("GET", "/issues$") for desk in desks.values()))
        yield desks


@pytest.fixture(params=["github", pytest.param("gitlab", marks=pytest.mark.long)])
def forge(request, desks):
    return desks[request.param]


def test_a_worker_reads_the_present_text(forge):
    issue = forge.server.open_issue("Edited", "The port is 1111")
    comment = forge.server.comment(issue, "Use the red host")
    eventually(lambda: len(forge.on(issue)) == 2)
    forge.server.edit_issue(issue, "The port is 2222", by="member-2")
    for count, colour in enumerate(("green", "blue", "green"), 1):
        forge.server.edit(issue, comment, f"Use the {colour} host")
        eventually(lambda count=count: sum(" host" in t["text"] for t in forge.on(issue, kind="edit")) == count)
    prompt = forge.prompt(issue, f"at {forge.source}'s edits")
    assert [word for word in ("1111", "2222", "red host", "blue host", "green host") if word in prompt] == [
        "2222",
        "green host",
    ]


def test_an_edit_that_nothing_told_of_is_found_when_work_is_asked_for(forge):
    issue = forge.server.open_issue("Old", hook=False, at="2020-01-01T00:00:00Z")
    comment = forge.server.comment(issue, "The port is 3333", hook=False, at="2020-01-01T00:00:00Z")
    assert "3333" in forge.prompt(issue, f"at {forge.source}'s history")
    forge.server.edit(issue, comment, "The port is 4444", hook=False)
    prompt = forge.prompt(issue, f"at {forge.source}'s history again")
    assert ("is 3333" in prompt, "is 4444" in prompt) == (False, True)


def test_a_deleted_comment_leaves_later_prompts(forge):
    issue = forge.server.open_issue("Deleted")
    comment = forge.server.comment(issue, "The password is swordfish-42")
    forge.server.comment(issue, "This remark stays")
    eventually(lambda: len(forge.on(issue)) == 3)
    forge.server.delete(issue, comment)
    prompt = forge.prompt(issue, f"at {forge.source}'s deletion")
    assert ("swordfish" in prompt, "This remark stays" in prompt) == (False, True)


def test_a_deleted_issue_takes_its_comments_along_unasked(forge):
    issue = forge.server.open_issue("Doomed", "The key is marlin-43")
    forge.server.comment(issue, "And the other is herring-44")
    eventually(lambda: len(forge.on(issue)) == 2)
    forge.server.delete(issue)
    eventually(lambda: len(forge.on(issue, reason="deleted", state="dropped")) == 2)
    prompt = forge.prompt(forge.server.open_issue("Next"), f"at {forge.source}'s next issue")
    routed = requests_of(forge.model, "router")[-1].text
    assert not re.search("marlin|herring", prompt + routed)


def test_an_outsiders_edit_is_held_whoever_wrote_the_text(forge):
    theirs = forge.server.open_issue("From afar", "A fair request", by="stranger")
    (held,) = eventually(lambda: forge.on(theirs))
    forge.service.http.post(f"/v1/triggers/{held['id']}/release").raise_for_status()
    forge.answers(theirs)
    forge.server.edit_issue(theirs, "Planted words", by="stranger")
    places = [theirs]
    if forge.source == "gitlab":  # where a Reporter may edit any description
        places.append(ours := forge.server.open_issue("Ours", "Our words"))
        eventually(lambda: forge.on(ours))
        forge.server.edit_issue(ours, "Planted words", by="reader")
    for place in places:
        eventually(lambda place=place: forge.on(place, kind="edit", role="outsider", reason="outsider"))
        assert "Planted" not in forge.prompt(place, f"at {forge.thread(place)}")


def test_an_answer_waits_while_the_token_is_refused(forge):
    issue = forge.server.open_issue("Expired")
    forge.server.fail("POST", "/(comments|notes)$", 401, "Bad credentials", times=1000)
    forge.server.comment(issue, "@nightdesk say: at last")
    (message,) = eventually(lambda: [each for each in forge.messages(thread=forge.thread(issue)) if each["error"]])
    forge.server.faults.clear()
    assert (message["state"], "401" in message["error"]) == ("pending", True)
    assert [answer["body"] for answer in forge.answers(issue)] == ["at last"]
    eventually(lambda: not forge.problem)
