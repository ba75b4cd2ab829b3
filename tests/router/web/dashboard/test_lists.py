"""The Sessions, Triggers and Timeline pages."""

import html
import re
from types import SimpleNamespace
from urllib.parse import parse_qsl
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from nightdesk.bench.model import call
from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Incoming
from nightdesk.router.web.dashboard import listing
from nightdesk.router.web.dashboard.pages import session_list, timeline, triggers
from nightdesk.router.web.dashboard.visit import Visit
from nightdesk.shared.db.schema import Session
from nightdesk.shared.domain.standing.times import Part
from tests.promises.test_state_machine import SETTINGS
from tests.router.web.dashboard.browsing import HOSTILE, is_usable, link
from tests.support.scripts import done, play, run_and_report, team, until_file
from tests.support.service import client


def pages_of(world, load, address):
    """The ids on each page, following the links to older ones."""
    service, pages = SimpleNamespace(channels={}), []
    while address:
        page = world.write(load, Visit(service, None, dict(parse_qsl(address[1:]))))
        address = page["further"] or page["older"]
        pages.append([row.id for row in page["rows"]])
    return pages


def signed_in(person):
    (browser := client(person.url)).get(link(person))
    return browser


def test_each_page_searches_one_stretch_and_together_they_miss_nothing(world, monkeypatch):
    monkeypatch.setattr(listing, "SEARCHED", 3)
    for number in range(1, 10):
        world.someone_speaks("a", addressed=False, text="a needle" if number in (1, 3, 7) else "hay")
    assert pages_of(world, triggers.load_all, "?q=needle") == [[7], [], [3, 1]]
    assert pages_of(world, triggers.load_all, "?q=T2")[0] == [2]


def test_the_sessions_that_are_held_up_are_found_among_any_number_that_work(world, monkeypatch):
    monkeypatch.setattr(listing, "SIFTED", 3)
    monkeypatch.setattr(listing, "ROWS", 1)
    for number in range(7):
        world.write(pipeline.accept, Incoming("api", "team", str(number), "member-1", "member", "task", True), SETTINGS)
    world.turns_start_or_go_on()
    world.the_router_answers("dispatch")
    for lease in world.asked("s"):
        if Session.number_of(lease.owner) in (1, 6, 7):
            world.work(lease, ["report"], "")
    assert pages_of(world, session_list.load, "?show=held+up") == [[7], [6], [1]]


@pytest.mark.both_ways
def test_any_part_of_a_text_name_thread_or_id_is_found_in_any_case(desk, model, people):
    """The tests' PostgreSQL has the locale C, in which it folds only ASCII, as SQLite does."""
    model.script, (me, other) = team(play(done("Fixed in Köln."))), people
    text = "Änderung der Straße für ΟΔΥΣΣΕΥΣ: ОШИБКА in İstanbul, 数据库迁移, cafe\u0301 [50%_off] a*b c\\d"
    session = me.session_of(trigger := me.say(text, "Überprüfung-7"))
    decoy = me.say("50 xx off, aXXb", "plain")
    other.settled(other.say(text, "Überprüfung-7"))
    me.hears("Überprüfung-7")
    browser = signed_in(me)

    def found(page, **asked):
        answer = browser.get(f"/{page}", params={"space": "private", "who": "me"} | asked).raise_for_status()
        return re.findall(r'id="row-(\w+)"', answer.text)

    parts = ["äNDERUNG", "STRASSE", "straße", "οδυσσευς", "υσσευσ", "ошибк", "istanbul", "库迁", "CAFÉ", "[50%_OFF]"]
    for part in [*parts, "a*b", "c\\d", "ÜBERPRÜ", "ошибка änder"]:
        assert (found("sessions", q=part), found("triggers", q=part)) == ([session], [trigger]), part
    assert found("sessions", q=session.upper())[0] == session
    assert (found("triggers", q=trigger.upper())[0], found("triggers", q=session)[0]) == (trigger, trigger)
    assert trigger in found("triggers", q=trigger[1:])
    assert found("triggers", q=me.name[3:].upper()) == [decoy, trigger]
    assert session in found("sessions", q="KÖLN")
    for part in ("a?b", "a.b", "5_%", "[a-z]", "(", "\\", "ошибка missing", "\0", "x" * 5000):
        assert found("sessions", q=part) == ([session] if part == "\\" else []), part
    assert found("triggers", q="ошибка", space="team") == found("triggers", q="ошибка", source="slack") == []
    assert found("triggers", q="ошибка", who="") == [trigger]  # and not the one in a colleague's space


def test_the_page_the_api_the_terminal_and_the_chat_say_the_same_of_a_halted_session(desk, model, people):
    me = people[0]
    model.script = team(play(call("start", command=until_file("never", "true")), "Waiting.", "Waiting."))
    session = me.reaches(me.session_of(me.say("Build it")), "waiting")["id"]

    def all_say(label, count):
        assert me.get(f"/v1/sessions/{session}")["standing"]["label"] == label
        assert re.search(rf"^{session} +{label} ", me.run("status").stdout, re.MULTILINE)
        assert me.run("status", session).stdout.startswith(f"{session} is {label}, ")
        assert me.run("traj", "tree", session).stdout == f"{session} {label}: Build it\n"
        me.say("/status", "asking")
        assert f"{session} is {label}: Build it" in me.hears("asking", count)[-1]
        for page in (f"/sessions?q={session}", f"/sessions/{session}", "/timeline", "/triggers?q=Build+it"):
            assert f">{label}</span>" in browser.get(page).text, page

    browser = signed_in(me)
    all_say("running a command", 1)
    me.http.post("/v1/halt").raise_for_status()
    all_say("halted", 2)


def test_a_bar_of_any_number_of_steps_is_drawn_with_few_shapes_in_true_proportion():
    parts = [
        Part(at + a, at + b, kind) for at in range(10_000) for a, b, kind in ((0, 0.25, "model"), (0.25, 1, "command"))
    ]
    shapes = list(timeline._shapes(parts, timeline.Period(0, 10_000, ZoneInfo("UTC"))))
    assert len(shapes) < 250
    assert sum(shape.width for shape in shapes if shape.kind == "command") == pytest.approx(75, abs=0.5)


def test_lengths_of_time():
    lengths = 0.01, 2.34, 9.97, 59.7, 61, 3599.8, 5400, 90_000
    assert [*map(timeline.length, lengths)] == [
        *("under 0.1 s", "2.3 s", "10 s", "1 min", "1 min 1 s", "1 h", "1 h 30 min", "1 d 1 h")
    ]


def test_a_period_that_cannot_be_shown_is_refused_in_words_and_kept(desk, people):
    browser = signed_in(people[0])
    refused = {
        ("soon", ""): "“From” must be a date and time",
        ("", "0001-01-01"): "“To” must be in a year from 1970",
        ("2031-05-06T09:00", "2031-05-06T08:00"): "must begin before it ends",
    }
    for (since, until), cause in refused.items():
        page = html.unescape(browser.get("/timeline", params={"from": since, "to": until}).raise_for_status().text)
        assert cause in page
        assert f'name="from" value="{since}"' in page
    for since, until in (("1970-01-01", "2999-12-31T23:59"), ("", "1970-01-01T00:00:01"), ("2001-01-01T00:00Z", "")):
        assert (
            'role="alert"' not in browser.get("/timeline", params={"from": since, "to": until}).raise_for_status().text
        )


@pytest.mark.xdist_group("browser")
def test_two_people_find_release_and_dismiss_what_needs_them(desk, model, people, visit, screen):
    one, two = people
    failing = call("finish", outcome="failed", text="The disk is full.")
    model.script = team(lambda request: failing if "Größe" in request.brief else done("Answered them."))
    session = one.session_of(one.say(f"Größe prüfen {one.name}", one.name, space="team"))
    held = desk.say(f"Refund {one.name} {HOSTILE}", f"mail-{one.name}", space="team", sender="guest", role="outsider")
    mail = {"space": "team", "sender": "guest", "role": "outsider", "files": [{"name": "bill.txt", "content": "eA=="}]}
    long = desk.say("Please read on. " * 20, f"mail-{one.name}", **mail)
    noise = desk.say("Good morning", f"standup-{one.name}", space="team")
    one.reaches(session, "failed")
    mine, theirs = visit(link(one), viewport=screen), visit(link(two), viewport=screen)

    mine.goto(f"{desk.url}/sessions?show=failed")
    mine.get_by_role("searchbox").fill(f"GRÖSSE {one.name}")
    mine.keyboard.press("Enter")
    expect(mine).to_have_url(re.compile("q=GR"))
    expect(mine.locator("#sessions > li")).to_have_text([re.compile("failed.*The disk is full.*tokens", re.DOTALL)])
    is_usable(mine)
    mine.get_by_role("button", name=f"Dismiss {session}").click()
    expect(mine.locator("#sessions")).to_contain_text("No sessions fit this search")
    theirs.goto(f"{desk.url}/sessions?q={one.name}")
    theirs.get_by_role("link", name="Dismissed").click()
    expect(theirs.locator(f"#row-{session}")).to_contain_text("dismissed")

    theirs.goto(f"{desk.url}/triggers?q={one.name}&show=dismissed")
    expect(theirs.locator("#triggers > li")).to_have_text(
        [re.compile(f"{session}, which failed.*dismissed", re.DOTALL)]
    )

    mine.goto(f"{desk.url}/triggers?q={one.name}")
    expect(mine.locator(f"#row-{long}").get_by_role("button")).to_have_text(["Dismiss"])  # it must be read first
    expect(mine.locator(f"#row-{noise}")).to_contain_text(re.compile("rule “standup” dropped it.*change that rule"))
    is_usable(mine)
    theirs.goto(f"{desk.url}/triggers/{long}")
    expect(theirs.get_by_role("link", name="bill.txt")).to_be_visible()
    theirs.goto(f"{desk.url}/triggers/{held}")
    expect(theirs.locator("#head .badge")).to_have_text("held")
    is_usable(theirs)
    assert held in desk.run("held").stdout.split()
    mine.locator(f"#row-{held}").get_by_role("button", name="Release").click()
    for place in (mine.locator(f"#row-{held}"), theirs.locator("#head")):
        expect(place).to_contain_text(f"{one.name} passed it on to the agent")
        expect(place.get_by_role("button")).to_have_count(0)
    assert held not in desk.run("held").stdout.split()
    theirs.get_by_role("link", name="See what became of").click()
    expect(theirs.locator("#said")).to_contain_text("Answered them.")


@pytest.mark.xdist_group("browser")
def test_the_timeline_splits_each_bar_and_puts_a_fork_under_its_parent(desk, model, people, visit, screen):
    def worker(request):
        if request.brief != "Migrate":
            return run_and_report(request)
        if not request.step:
            return call("fork", brief="sleep 1; echo forked")
        if any(event["kind"] == "child" for event in request.fresh):
            return call("report", text="Drop the table?", wait=True)
        return done("Migrated.") if any(each["text"] == "Yes" for each in request.triggers) else "Waiting."

    model.script, (me, other) = team(worker), people
    session = me.session_of(me.say("Migrate"))
    later = me.session_of(me.say("echo later", "another"))
    hidden = other.session_of(other.say("echo hidden"))
    me.hears()
    (fork,) = (each["id"] for each in me.items("/v1/sessions") if each["parent"])
    page = visit(link(me), viewport=screen)
    page.goto(f"{desk.url}/timeline?show=hour")
    bar = page.locator(f"#bar-{session}")
    expect(bar.locator(".badge")).to_have_text("waiting for an answer")
    expect(page.locator(f"#bar-{session} + #bar-{fork} ~ #bar-{later}")).to_be_visible()
    expect(page.locator(f"#bar-{hidden}")).to_have_count(0)
    me.say("Yes")
    expect(bar.locator(".badge")).to_have_text("done")
    is_usable(page)

    bar.get_by_role("link", name=f"Zoom to {session}").click()
    expect(page).to_have_url(re.compile("from="))
    expect(bar.locator(".spent")).to_have_text(re.compile(r"model .* s.*waiting for an answer .* s.*its forks \d"))
    expect(page.locator(f"#bar-{fork} rect.is-command title").last).to_have_text(re.compile(r"command: \d.* s, from"))
    page.get_by_label("From", exact=True).fill("2001-01-01T00:00")
    page.get_by_label("To", exact=True).fill("2001-01-02T00:00")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#timeline")).to_have_text("No session ran in this time.")
