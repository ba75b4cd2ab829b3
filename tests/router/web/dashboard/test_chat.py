"""The home page's chat, in real Chromium, on a scripted model."""

import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from nightdesk.bench.model import call
from nightdesk.router.web.dashboard.chat.history import LINES
from tests.router.web.dashboard.browsing import HOSTILE, SCREENS, is_usable, link, write
from tests.support.scripts import acts, done, play, route, team, until_file

pytestmark = pytest.mark.xdist_group("browser")

ANSWER = (
    "# Done\n\n```python\ndef kept(): return '" + "wide " * 50 + "'\n```\n\n| a | b |\n|-|-:|\n| 1 | 2 |\n\n"
    f"![chart](http://127.0.0.1:1/chart.png) {HOSTILE}\n\n{'word ' * 2000}the middle {'word ' * 2000}"
)
PASTE = """(box, name) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File(["pasted words"], name));
    box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true }));
}"""


def box(page):
    return page.get_by_label("Message", exact=True)


def send(page, text):
    write(page, "Message", text)
    expect(box(page)).to_have_value("")


def answer(page, text):
    return page.locator(".theirs").filter(has=page.locator(".markdown", has_text=text))


def texts(page):
    return page.locator(".said > :is(.markdown, .text)")


def test_two_people_run_several_tasks_in_one_conversation(model, people, visit, screen):
    mine, theirs = (visit(link(person), viewport=screen) for person in people)
    tidy, build, clock = (f"{words} for {people[0].name}" for words in ("tidy up", "build it", "what time is it"))
    tasks = {
        tidy: play(call("report", text=f"Drop the table, to {tidy}?", wait=True), done(ANSWER + tidy)),
        build: play(call("start", command=until_file("never", "make all")), "Waiting."),
        clock: play(done(f"Noon, {people[0].name}.")),
    }
    model.script = team(lambda request: tasks[request.brief](request))
    for text in (tidy, build):
        send(mine, text)
    expect(question := answer(theirs, f"Drop the table, to {tidy}?")).to_be_visible()
    for place in ("#working", "#running"):
        expect(theirs.locator(f"{place} li", has_text=build).locator(".step")).to_contain_text("make all")
    for part in (box(theirs), theirs.locator("#needs .question")):
        expect(part).to_be_in_viewport()
    is_usable(theirs)

    send(mine, clock)
    expect(answer(mine, f"Noon, {people[0].name}").locator(".quote")).to_contain_text(clock)
    expect(mine.locator("#needs")).to_contain_text("Drop the table")

    question.get_by_role("button", name="Reply").click()
    send(theirs, "keep it")
    expect(theirs.locator("#replying")).to_be_hidden()
    expect(mine.locator(".others").last).to_contain_text(re.compile("Drop the table.*keep it", re.DOTALL))
    final = answer(mine, f"word {tidy}")
    expect(final.locator(".quote")).to_contain_text([tidy, "keep it"])
    expect(final).to_contain_text(f"{HOSTILE} {'word ' * 2000}the middle word")
    expect(final.locator(".hl-k").first).to_have_text("def")
    assert final.locator("img, script").count() == 0
    is_usable(mine)
    final.get_by_role("link", name=re.compile("^Session s")).click()
    expect(mine.get_by_role("heading", level=1)).to_have_text(tidy)


def test_private_stays_private_and_a_draft_survives_with_its_files(desk, model, people, visit, screen):
    def story(request):
        output, _ = yield call("bash", command="cat ~/attachments/*/*.txt; cp ~/attachments/*/*.png copy.png")
        yield done(f"It says: {output}", files=["copy.png"])

    (me, other), model.script = people, team(acts(story))
    page = visit(link(me), viewport=screen)
    expect(box(page)).to_have_accessible_description("The whole team and the operator can read this.")
    box(page).fill("for the team")
    team_tab = page.context.new_page()
    team_tab.goto(desk.url)
    expect(box(team_tab)).to_have_value("for the team")
    page.get_by_role("link", name="Private").click()
    expect(box(page)).to_have_value("")
    box(page).fill(secret := f"a secret of {me.name}")
    Image.new("RGB", (40, 30), "teal").save(picture := io.BytesIO(), "PNG")
    with page.expect_file_chooser() as choosing:
        page.get_by_role("button", name="Attach files").click()
    choosing.value.set_files({"name": "shot.png", "mimeType": "image/png", "buffer": picture.getvalue()})
    box(page).evaluate(PASTE, "<img src=x onerror=alert(1)>.txt")
    page.locator("#chooser").set_input_files({"name": "big", "mimeType": "", "buffer": bytes(20 * 2**20)})
    expect(page.get_by_role("alert")).to_contain_text("20 MiB")

    page.get_by_role("link", name="Sessions").click()
    page.get_by_role("link", name="Home").click()
    expect(box(page)).to_have_accessible_description("Only you and the operator can read this.")
    expect(box(page)).to_have_value(secret)
    expect(page.locator("#attached li")).to_have_count(2)
    page.route("**/v1/chat*", lambda request: request.abort(), times=1)
    box(page).press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    is_usable(page)
    box(page).press("Enter")
    expect(image := answer(page, "It says: pasted words").locator("img")).to_be_visible()
    expect(image).to_have_js_property("naturalWidth", 40)
    expect(page.locator(".mine .files li")).to_contain_text(["shot.png", "onerror=alert(1)>.txt"])

    expect(team_tab.locator("#finished")).to_contain_text(secret)
    expect(team_tab.locator("#log")).not_to_contain_text(secret)
    team_tab.close()
    other.say("/status", space="team")
    expect(page.locator("#chats .unread")).to_have_text("Team")
    others = visit(link(other))
    expect(others.locator("main")).not_to_contain_text(secret)
    assert others.request.get(f"{desk.url}/?chat={me.space}").status == 404
    desk.person(other.name, spaces=[me.space])
    page.reload()
    expect(box(page)).to_have_accessible_description(f"Only you, {other.name} and the operator can read this.")
    expect(box(page)).to_have_value("")
    expect(page.locator("#attached")).to_be_hidden()

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Your token")).to_be_visible()
    assert page.evaluate("JSON.stringify(localStorage)") == "{}"


def test_all_that_no_channel_carries_is_in_the_chat_and_scrolls_back(desk, model, people, visit):
    def router(request):
        if (first := request.triggers[0])["text"] == "and again":
            return call("steer", session=first["session"], text="Once more.", triggers=[first["trigger"]])
        return route(request)

    me = people[0]
    moves = [
        call("report", text="Where to?", wait=True, files=["notes.txt"]),
        lambda request: call("share", thread=request.triggers[0]["text"], text=f"News from {me.name}"),
        done("Shared."),
        done("Again, then."),
    ]
    model.script = team(play(*moves), router)
    page = visit(link(me))
    page.goto(f"{desk.url}/?chat=private")
    send(page, "tell the team")
    task = me.session_of(me.items("/v1/triggers")[0]["id"])
    expect(answer(page, "Where to?")).to_be_visible()
    write(page, f"Answer {task}", general := f"general-{me.name}")
    page.get_by_role("button", name="Approve").click()
    expect(answer(page, "Shared.")).to_be_visible()
    me.http.post(f"/v1/sessions/{task}/steer", json={"text": "and again"}).raise_for_status()
    expect(answer(page, "Again, then.").locator(".quote")).to_contain_text(["tell the team", "and again"])
    me.quiet()
    story = ["tell the team", "Where to?", general, "May I post", "Shared.", "and again", "Again, then."]
    expect(texts(page)).to_have_count(len(story))

    desk.space, desk.name = me.space, me.name  # the operator's token has no limit on its rate
    try:
        for number in range(LINES + 5):
            desk.say(f"/deny a{9000 + number}")
            story += [f"/deny a{9000 + number}", f"no request a{9000 + number}"]
            if number % 5 == 4:
                expect(texts(page).last).to_contain_text(story[-1])
    finally:
        desk.name = "member-1"
    expect(texts(page)).to_contain_text(story)
    expect(texts(page)).to_have_count(len(story))
    page.reload()
    expect(texts(page)).to_have_count(LINES)
    for count in (2 * LINES, len(story)):
        top = page.locator("#" + page.locator(".said").first.get_attribute("id"))
        page.locator("#log").evaluate("log => log.scrollTop = -log.scrollHeight")
        expect(texts(page)).to_have_count(count)
        expect(top).to_be_in_viewport()
    expect(texts(page)).to_contain_text(story)
    with page.expect_download() as download:
        page.get_by_role("link", name="notes.txt").click()
    assert download.value.path().read_text() == "one\ntwo\n"

    expect(answer(visit(link(people[1])), f"News from {me.name}")).to_contain_text(f"in {general}")


def test_a_follow_up_in_another_space_gives_its_writer_that_chat(desk, people, visit):
    me = people[0]
    me.space = f"public:{me.name}"
    task = me.session_of(desk.say("echo first", space=me.space, sender="outsider-1", role="outsider"))
    me.reaches(task, "done")
    page = visit(link(me))
    page.goto(f"{desk.url}/sessions/{task}")
    page.get_by_label("Steer, answer or follow up").fill("echo second")
    page.reload()
    expect(page.get_by_label("Steer, answer or follow up")).to_have_value("echo second")
    page.get_by_label("Steer, answer or follow up").press("Enter")
    expect(page.get_by_label("Steer, answer or follow up")).to_have_value("")
    page.get_by_role("link", name="Home").click()
    page.get_by_role("link", name=me.space).click()
    expect(page.locator(".mine .quote")).to_contain_text("echo first")
    expect(answer(page, "second")).to_be_visible()
    expect(box(page)).to_have_accessible_description(re.compile("outside the team"))


def test_people_read_what_was_typed_and_a_file_name_as_it_is(desk, model, people, visit):
    me, model.script = people[0], team(play(done("Fixed.")))
    page = visit(link(me))
    page.goto(f"{desk.url}/?chat=private")
    page.locator("#chooser").set_input_files({"name": "a\u202egnp.exe", "mimeType": "", "buffer": b"x"})
    send(page, typed := "# rm *.py *.md in \\\\host\\_x\n  + &amp; - 2")
    expect(answer(page, "Fixed.").locator(".quote")).to_contain_text(typed)
    assert texts(page).first.inner_text() == typed
    expect(page.locator(".mine .files bdi")).to_have_text("a<U+202E>gnp.exe")

    held = desk.say("Please refund me", "support", space=me.space, sender="outsider-1", role="outsider")
    me.http.post(f"/v1/triggers/{held}/release").raise_for_status()
    expect(page.locator(".theirs .quote").nth(1)).to_have_text(re.compile(": Please refund me$"))
    expect(page.locator(".mine").last).to_contain_text(re.compile(r"released an outsider.*Please refund me", re.DOTALL))
    assert texts(page).nth(2).inner_text() == "Please refund me"
    assert "not my instruction" not in me.page("/triggers")


def test_a_tab_that_is_left_open_does_not_show_one_persons_draft_in_anothers_chat(desk, people, visit):
    page = visit(link(people[0]))
    page.goto(f"{desk.url}/?chat=private")
    box(page).fill("a secret")
    page.context.request.get(link(people[1]))
    people[1].say("/status")
    people[0].say("/status")
    expect(page.locator(".who")).to_contain_text(people[1].name)
    expect(box(page)).to_have_value("")


def test_a_line_that_is_scrolled_back_to_says_how_it_stands_now(desk, model, people, visit):
    me, model.script = people[0], team(play(done("Counted.")))
    desk.http.post("/v1/halt").raise_for_status()
    asked = me.say("count the rows")
    for number in range(LINES // 2 + 2):
        desk.say(f"/deny a{9000 + number}", "other", space=me.space)
    page = visit(link(me))
    page.goto(f"{desk.url}/?chat=private")
    page.locator("#log").evaluate("log => log.scrollTop = -log.scrollHeight")
    expect(line := page.locator(f"#past #line-{asked}")).to_contain_text("All work is halted")
    line.scroll_into_view_if_needed()
    unchanged = page.locator("#past .theirs").first.element_handle()
    desk.http.post("/v1/resume").raise_for_status()
    expect(line.get_by_role("link", name=f"Session {me.session_of(asked)}")).to_be_visible()
    expect(line).not_to_contain_text("halted")
    expect(answer(page, "Counted.")).to_be_attached()
    expect(line).to_be_in_viewport()
    assert unchanged.evaluate("line => line.isConnected")


def test_a_phone_has_room_to_answer_and_a_request_says_that_its_task_failed(desk, model, visit):
    asks = call("report", text="It needs four minutes of downtime. Tonight at 23:00, or at the weekend?", wait=True)
    me, model.script = desk.person("member-3"), team(play(asks, call("finish", outcome="failed", text="No `disk`.")))
    page = visit(link(me), viewport=SCREENS["phone"])
    page.goto(f"{desk.url}/?chat=private")
    send(page, "Upgrade the database")
    expect(reply := page.locator("#needs li", has_text="downtime").locator("textarea")).to_be_in_viewport(ratio=1)
    reply.fill("tonight")
    reply.press("Enter")
    expect(page.locator(".mine .fate .badge")).to_have_text(["failed"])
    desk.http.post("/v1/halt").raise_for_status()
    expect(page.locator("#problems code")).to_have_text("nightdesk resume")
    page.get_by_role("link", name="Triggers").click()
    expect(page.get_by_role("link", name="No disk.")).to_be_visible()
