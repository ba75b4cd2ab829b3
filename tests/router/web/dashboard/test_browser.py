"""The dashboard in real Chromium, on a scripted model."""

import re

import pytest
from playwright.sync_api import expect

from nightdesk.bench.model import call
from tests.router.web.dashboard.browsing import HOSTILE, is_usable, link, write
from tests.support.programs import free_port
from tests.support.scripts import done, play, route, run_and_report, team, until_file
from tests.support.service import client

pytestmark = pytest.mark.xdist_group("browser")


def test_the_link_that_up_prints_leads_to_a_chat_that_goes_on_across_a_restart(new_service, visit):
    with new_service("--port", str(free_port())) as desk:
        printed = re.search(r"signs you in once: (\S+)", desk.log)[1]
        page = visit(printed)
        write(page, "Message", "echo $((6 * 7))")
        expect(page.locator(".theirs .markdown")).to_have_text("42")
        expect(visit(printed).get_by_role("alert")).to_contain_text("has been used")

        page.get_by_label("Message", exact=True).fill("half typed")
        desk.kill()
        expect(page.locator("#offline")).to_be_visible()
        desk.start()
        desk.say("echo back again")
        expect(page.locator("#finished")).to_contain_text("back again")
        expect(page.locator("#offline")).to_be_hidden()
        expect(page.get_by_label("Message", exact=True)).to_have_value("half typed")


def test_a_token_signs_in_until_it_is_revoked_and_shows_only_its_own_spaces(desk, people, visit):
    mine, theirs = people
    secret = theirs.session_of(trigger := theirs.say("echo a-private-marker"))
    page = visit(desk.url)
    for token in ("wrong", mine.token):
        page.get_by_label("Your token").fill(token)
        page.keyboard.press("Enter")
        expect(
            page.get_by_text("wrong, or has been revoked" if token == "wrong" else "Needs you").first
        ).to_be_visible()
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], mine.token in cookie["value"]) == (True, "Lax", False)
    theirs.hears()
    paths = ["/", "/sessions", "/triggers?q=marker", "/timeline", "/spend", "/mind", "/service"]
    for path in [*paths, f"/sessions/{secret}", f"/triggers/{trigger}"]:
        answer = page.request.get(desk.url + path)
        assert answer.status == (200 if path in paths else 404)
        assert "private-marker" not in answer.text()
        assert theirs.name not in answer.text()

    forged = client(desk.url)  # what another site can make a browser send
    forged.cookies.set(cookie["name"], cookie["value"])
    assert forged.get("/v1/status").json()["caller"] == mine.name
    assert forged.post("/v1/halt").status_code == 401
    desk.http.post(f"/v1/people/{mine.name}/revoke").raise_for_status()
    expect(page.get_by_label("Your token")).to_be_visible()


@pytest.mark.smoke
def test_a_question_is_answered_and_an_approval_given_from_home(desk, model, people, visit):
    me = people[0]
    model.script = team(
        play(
            call("report", text="Which thread?", wait=True),
            lambda request: call("share", thread=request.triggers[0]["text"], text="the news"),
            done("Shared."),
        )
    )
    page = visit(link(me))
    session = me.session_of(me.say("Tell the team"))
    expect(page).to_have_title("(1) Home · Nightdesk")
    write(page, f"Answer {session}", thread := f"news-{me.name}")
    expect(page.locator("#needs pre")).to_have_text("the news")
    page.get_by_role("button", name="Approve").press("Enter")
    expect(page.locator("#finished")).to_contain_text("Shared.")
    assert [message["text"] for message in me.get("/v1/messages", thread=thread)["items"]] == ["the news"]
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Your token")).to_be_visible()


def test_a_session_shows_live_output_and_is_steered_and_stopped(desk, model, people, visit):
    me = people[0]
    command = f"echo three >> notes.txt; echo $((6 * 7)) so far; {until_file('never', 'true')}"
    model.script = team(play(call("start", command=command), "Waiting.", "It is at 42."))
    session = me.session_of(trigger := me.say("Build it"))
    me.reaches(session, "waiting")
    page = visit(link(me))
    page.locator("#running").get_by_role("link", name="Build it").click()
    expect(page.locator("[data-output]")).to_contain_text("42 so far")
    write(page, "Steer, answer or follow up", "How far along?")
    expect(page.locator("#steps")).to_contain_text("It is at 42.")
    assert me.hears() == ["It is at 42."]
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#head .badge")).to_have_text("stopped")
    page.goto(f"{desk.url}/triggers/{trigger}")
    expect(page.locator(".path")).to_contain_text(
        re.compile(f"Let through.*Dispatched {session}.*It is at 42", re.DOTALL)
    )


def test_hostile_text_stays_text_on_every_page(desk, model, people, visit):
    def router(request):
        later = [call("schedule", text=HOSTILE, cron="0 9 1 1 *")]
        return later if request.triggers[0]["text"] == "later" else route(request)

    def worker(request):
        if request.events[0]["text"] != HOSTILE:
            return run_and_report(request)
        moves = [
            call("write", path=HOSTILE.replace("/", ""), content=HOSTILE),
            call("fork", brief=f"echo '{HOSTILE[:60]}'"),
        ]
        moves += [call("share", thread=HOSTILE, text=HOSTILE), call("report", text=HOSTILE, wait=True)]
        return HOSTILE if request.step else moves

    model.script, me = team(worker, router), people[0]
    desk.space = me.space
    page = visit(link(me))
    page.goto(f"{desk.url}/?chat=private")
    me.settled(me.say("later"))
    me.http.post("/v1/memories", json={"text": HOSTILE, "space": me.space}).raise_for_status()
    held = desk.say(HOSTILE, thread=HOSTILE, sender=HOSTILE, role="outsider")
    write(page, "Message", HOSTILE)
    expect(page.locator("#needs .question")).to_have_text(HOSTILE)
    asked = next(each for each in me.items("/v1/triggers") if each["thread"].startswith("chat/"))
    paths = ["/?chat=private", "/sessions", f"/triggers?q={HOSTILE}", f"/triggers/{held}", f"/triggers/{asked['id']}"]
    for path in [*paths, "/timeline", "/mind", "/service", f"/sessions/{asked['session']}"]:
        page.goto(desk.url + path)
        expect(page.locator("main")).to_contain_text(HOSTILE[:40])
        assert page.locator("main img, main script").count() == 0, path
    page.get_by_role("link", name="Files changed").click()
    expect(page.locator("#diff")).to_contain_text(HOSTILE)
    assert page.locator("main img, main script").count() == 0
    is_usable(page)
