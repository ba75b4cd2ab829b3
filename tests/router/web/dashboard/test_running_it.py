"""The pages Spend, Mind and Service, as an operator and as members use them in real Chromium."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from nightdesk.bench.exchange import Failure
from nightdesk.bench.model import call
from tests.router.machines.test_machines import Laptop
from tests.router.web.dashboard.browsing import is_usable, link
from tests.router.web.dashboard.test_sign_on import RULES, sign_on
from tests.support.programs import free_port
from tests.support.scripts import done, route, team
from tests.support.service import client, eventually
from tests.support.services.glewlwyd_server import Glewlwyd

pytestmark = pytest.mark.xdist_group("browser")


def fill(page, form, button, **fields):
    """Opens the form with this heading, fills the fields with these names, sends it and returns it."""
    details = page.locator("details", has=page.get_by_text(form, exact=True)).first
    if details.get_attribute("open") is None:
        details.locator("summary").click()
    for name, value in fields.items():
        field = details.locator(f"[name={name}]")
        field.select_option(value) if field.evaluate("field => field.tagName") == "SELECT" else field.fill(value)
    details.get_by_role("button", name=button).click()
    return details


def test_each_cap_is_shown_with_the_action_that_lifts_it(new_service, own_model, visit, screen):
    own_model.script = team(lambda request: call("bash", command="true"))
    with new_service(budget__session_tokens=25_000, budget__person_daily_tokens=12_000) as desk:
        asker, colleague = desk.person("member-1"), desk.person("member-2")
        session = asker.session_of(asker.say("A long private task"))
        assert "daily budget" in asker.hears()[0]
        assert "Today's budget for member-1" in asker.http.post(f"/v1/sessions/{session}/resume").json()["detail"]

        mine, theirs, operator = (visit(link(each), viewport=screen) for each in (asker, colleague, desk))
        for page in (mine, theirs, operator):
            page.get_by_role("link", name="Spend", exact=True).click()
        expect(mine.locator("#caps")).to_contain_text("when an operator renews member-1's daily budget")
        expect(mine.locator("#today")).to_contain_text(" of 12,000 tokens")
        expect(mine.locator("#caps button")).to_have_count(0)
        expect(mine.locator("#spent")).to_contain_text("A long private task")
        assert not any(word in theirs.locator("main").inner_text() for word in ("member-1", "private task"))
        assert asker.http.post("/v1/budget/renew", json={"person": "member-1"}).status_code == 403
        for by, row in (("person", "member-1"), ("role", "worker")):
            operator.get_by_role("link", name=f"By {by}").click()
            expect(operator.get_by_role("rowheader", name=row)).to_be_visible()
        is_usable(operator)

        operator.get_by_role("button", name="Renew member-1's daily budget").click()
        assert "daily budget" in asker.hears(count=2)[1]
        expect(mine.locator("#today")).to_contain_text(" of 24,000 tokens")
        operator.goto(f"{desk.url}/sessions/{session}")
        operator.get_by_role("button", name="Renew member-1's daily budget").click()
        assert "/resume" in asker.hears(count=3)[2]
        refused = desk.http.post("/v1/budget/renew", json={"person": "member-1"})
        assert (refused.status_code, refused.json()["detail"]) == (409, "member-1 is not at the daily cap")
        own_model.script = team(lambda request: done("At last."))
        mine.get_by_role("button", name="Renew its budget").click()
        assert asker.hears(count=4)[3] == "At last."


def test_the_services_cap_holds_requests_until_an_operator_renews_it(new_service, own_model):
    own_model.script = lambda request: call("reply", thread=request.triggers[0]["thread"], text="Hello.")
    with new_service(budget__daily_tokens=2500) as desk:
        assert desk.http.post("/v1/budget/renew").status_code == 409
        desk.say("hi", "first")
        assert desk.hears("first") == ["Hello."]
        desk.say("hi", "second")
        assert "daily budget" in desk.hears("second")[0]
        with ThreadPoolExecutor() as pool:
            presses = pool.map(lambda _: desk.http.post("/v1/budget/renew").status_code, range(2))
        assert sorted(presses) == [204, 409]
        assert desk.hears("second", 2)[1] == "Hello."
        (entry,) = desk.get("/v1/audit", action="budget-renewed")["items"]
        assert (entry["actor"], entry["subject"]) == ("operator", None)


def test_a_public_request_that_waits_at_its_share_of_the_cap_is_shown_and_let_go(new_service, own_model):
    own_model.script = lambda request: call("reply", thread=request.triggers[0]["thread"], text="Hello.")
    with new_service(budget__daily_tokens=30_000) as desk:
        while sum(day["tokens"] for day in desk.items("/v1/usage")) < 24_000:
            desk.settled(desk.say("hi"))
        assert "At a cap" not in desk.page("/spend")
        desk.space = "public:forum"
        desk.say("hi", "outside")
        page = eventually(lambda: "Renew the service" in (page := desk.page("/spend")) and page)
        assert ("only 80% of the budget" in page, "New requests will wait" in page) == (True, False)
        desk.http.post("/v1/budget/renew").raise_for_status()
        eventually(lambda: "Hello." in desk.texts("outside"))


def test_a_cap_of_nothing_is_not_said_to_be_renewed(new_service):
    with new_service(budget__daily_usd=0) as desk:
        desk.say("hi")
        desk.hears()
        assert "budget.daily_usd is 0" in desk.http.post("/v1/budget/renew").json()["detail"]


def test_a_memory_is_added_found_corrected_and_forgotten(desk, people, visit, screen):
    me, other = people
    mine, theirs = (visit(link(each), viewport=screen) for each in people)
    mine.get_by_role("link", name="Mind", exact=True).click()
    for text in (f"Das BÜRO von {me.name} ist in Köln", "Lunch is at noon"):
        form = fill(mine, "Add a memory", "Remember", text=text, space=me.space)
        expect(mine.locator("#memories")).to_contain_text(text)
    expect(form.get_by_role("status")).to_contain_text("Remembered as mem")
    for page, count in ((mine, 1), (theirs, 0)):
        page.goto(f"{desk.url}/mind")
        page.get_by_label("Words in a memory").fill(f"KÖL büro {me.name}")
        page.keyboard.press("Enter")
        page.wait_for_url("**/mind?q=*")
        expect(page.locator("#memories li[id]")).to_have_count(count)

    form = fill(mine, "Correct", "Save", text=" ")
    expect(form.get_by_role("alert")).to_be_visible()
    is_usable(mine)
    fill(mine, "Correct", "Save", text=(corrected := f"Das Büro von {me.name} ist in Köln-Deutz"), kind="goal")
    expect(mine.locator("#memories .badge")).to_have_text("goal")
    assert [memory["text"] for memory in me.items("/v1/memories")] == [corrected, "Lunch is at noon"]
    mine.get_by_role("button", name="Forget").click()
    expect(mine.locator("#memories")).to_have_text("No memory has those words.")
    assert not other.items("/v1/memories")


def test_the_service_is_run_from_its_page(new_service, own_model, visit, screen, empty_home):
    def script(request):
        if request.model == "broken":
            return Failure(401, "Incorrect API key provided")
        return (
            call("schedule", text="Water the plants", cron="0 9 1 1 *") if request.role == "router" else route(request)
        )

    own_model.script = script
    router = json.dumps({"name": "openai/broken", "fallbacks": ["openai/light"]})
    with new_service(models__router=router, watchdog__lease_seconds=6) as desk:
        operator = visit(link(desk), viewport=screen)
        operator.get_by_role("link", name="Service", exact=True).click()
        token = fill(operator, "Add a person", "Make a token", name="member-1").locator(".told code").inner_text()
        form = fill(operator, "Add a person", "Make a token", name="member-1")
        expect(form.get_by_role("alert")).to_contain_text("member-1 has a token already")
        assert client(desk.url, token).get("/v1/status").status_code == 200
        form.get_by_label("Replace the token").check()
        expect(fill(operator, "Add a person", "Make a token").locator(".told code")).to_contain_text("nd_")
        assert client(desk.url, token).get("/v1/status").status_code == 401
        member = desk.person("member-1")

        form = fill(operator, "Add a secret", "Store", name="DEPLOY", value="short", spaces="team")
        expect(form.get_by_role("alert")).to_contain_text("at least")
        expect(form.locator("[name=name]")).to_have_value("DEPLOY")
        form.get_by_label("Investigations get it too").check()
        fill(operator, "Add a secret", "Store", value="a-made-up-value", hosts="a.example.com, b.example.com")
        expect(operator.locator("#secrets")).to_contain_text("sent only to a.example.com, b.example.com")
        granted = desk.items("/v1/secrets")
        fill(operator, "Add a secret", "Store", name="DEPLOY", value="a-newer-value", spaces="team")
        expect(form.get_by_role("alert")).to_contain_text("DEPLOY is stored already")
        expect(fill(operator, "Replace", "Store", value="a-newer-value").get_by_role("status")).to_be_visible()
        assert (desk.items("/v1/secrets"), granted[0]["investigate"]) == (granted, True)
        fill(operator, "Allow a host", "Allow", host="*.example.org", space=member.space)
        expect(operator.locator("#hosts")).to_contain_text("*.example.org")
        assert [host["host"] for host in member.items("/v1/network/hosts")] == ["*.example.org"]
        assert "a-made-up-value" not in operator.content()

        member.settled(member.say("Each new year, remind me"))
        page = visit(link(member), viewport=screen)
        page.goto(f"{desk.url}/service")
        expect(page.locator("#people, #secrets")).to_have_count(0)
        for name, words in (("broken", "refuses the key"), ("light", "answers"), ("strong", "not called yet")):
            expect(page.locator("#models li", has_text=f"openai/{name}")).to_contain_text(words)
        (schedule,) = member.items("/v1/schedules")
        assert desk.person("member-2").http.delete(f"/v1/schedules/{schedule['id']}").status_code == 404
        is_usable(operator)
        page.locator("#schedules").get_by_role("button", name="Cancel").click()
        eventually(lambda: not member.items("/v1/schedules"))

        laptop = Laptop(empty_home, member)
        try:
            laptop.paste(fill(page, "Pair a machine", "Pair", name=laptop.name).locator(".told code").inner_text())
            row = page.locator("#machines li", has_text=laptop.name)
            expect(row).to_contain_text("online")
            laptop.process.kill()
            expect(row).to_contain_text("last seen just now")
            is_usable(page)
            row.get_by_role("button", name="Revoke").click()
            expect(row).to_have_count(0)
        finally:
            laptop.close()

        for name in ("hosts", "secrets"):
            operator.locator(f"#{name}").get_by_role("button", name="Remove").click()
            expect(operator.locator(f"#{name}")).not_to_contain_text("example")
        operator.locator("#people li", has_text="member-1").get_by_role("button", name="Revoke").click()
        expect(page.get_by_label("Your token")).to_be_visible()
        operator.get_by_role("button", name="Admit again").click()
        expect(operator.locator("#people")).to_contain_text("has no token")


def test_a_name_that_waits_to_be_paired_is_not_given_to_someone_else(people):
    def invite(person):
        return person.http.post("/v1/machines", json={"name": name, "owner": person.name})

    me, other = people
    name = f"laptop-of-{me.name}"
    assert [invite(person).is_success for person in (me, other, me)] == [True, False, True]
    me.http.post(f"/v1/machines/{name}/revoke").raise_for_status()
    assert invite(other).is_success


def test_someone_who_signs_on_is_revoked_and_admitted_again(new_service, visit, tmp_path_factory):
    url = f"http://127.0.0.1:{(port := free_port())}"
    with Glewlwyd(tmp_path_factory.mktemp("glewlwyd")) as provider:
        provider.add("member-2", ["staff"])
        with new_service("--port", str(port), **provider.register(url), **RULES) as desk:
            member, operator = sign_on(visit(url), "member-2"), visit(f"{link(desk)}&next=/service")
            row = operator.locator("#people li", has_text="member-2")
            expect(row).to_contain_text("signs on as a member")
            row.get_by_role("button", name="Revoke").click()
            expect(sign_on(member).get_by_role("alert")).to_contain_text("revoked")
            row.get_by_role("button", name="Admit again").click()
            expect(row).to_contain_text("may sign on")
            expect(sign_on(member).locator(".who")).to_contain_text("member-2")
            expect(row).to_contain_text("signs on as a member")
            provider.change("member-2", ["guests"])
            member.goto(f"{url}/signin")
            expect(sign_on(member).get_by_role("alert")).to_contain_text("has no access")
            expect(row).to_contain_text("refused by the provider")
            expect(row.get_by_role("button")).to_have_text(["Admit again", "Revoke"])
            is_usable(operator)
