"""Single sign-on at a real Glewlwyd, and the audit log's page, in real Chromium."""

import csv
import re

import pytest
from playwright.sync_api import expect

from tests.cli.setup.test_doctor import doctor, findings
from tests.router.web.dashboard.browsing import HOSTILE, SCREENS, is_usable, link
from tests.support.programs import free_port
from tests.support.services.glewlwyd_server import PASSWORD, Glewlwyd

pytestmark = pytest.mark.xdist_group("browser")

RULES = {
    "sso__member_groups": '["staff"]',
    "sso__operator_groups": '["admins"]',
    "sso__members": '["member-3@example.com"]',
    "people": '{"member-1": ["email:member-1@example.com"], "member-2": ["email:member-2@example.com"]}',
}


@pytest.fixture
def glewlwyd(tmp_path_factory):
    with Glewlwyd(tmp_path_factory.mktemp("glewlwyd")) as server:
        yield server


def sign_on(page, name=None):
    """Go through the provider's own pages. With no name, the browser is still signed in there."""
    page.get_by_role("link", name="Sign in with single sign-on").click()
    if name:
        page.locator("#username").fill(name)
        page.locator("#password").fill(PASSWORD)
        page.keyboard.press("Enter")
    page.get_by_role("button", name="Continue").click()
    return page


def test_people_sign_on_by_group_or_address_and_leave_with_their_group(glewlwyd, new_service, visit):
    glewlwyd.add("member-1", ["staff", "admins"])
    glewlwyd.add("member-2", ["staff"])
    glewlwyd.add("member-3", ["guests"], verified=False)
    url = f"http://127.0.0.1:{(port := free_port())}"
    with new_service("--port", str(port), sso__trust_seconds=15, **glewlwyd.register(url), **RULES) as desk:
        trigger = desk.say("echo for-me-alone", sender="member-2", space="private:member-2")
        member = visit(f"{url}/triggers/{trigger}", viewport=SCREENS["phone"])
        is_usable(member)
        expect(sign_on(member, "member-2")).to_have_url(f"{url}/triggers/{trigger}")
        expect(member.locator("main")).to_contain_text("for-me-alone")
        expect(member.get_by_role("link", name="Audit")).to_have_count(0)
        assert member.request.get(f"{url}/audit").status == 403

        operator = sign_on(visit(f"{url}/triggers?q=for-me"), "member-1")
        expect(operator.locator("main")).to_contain_text("for-me-alone")
        operator.get_by_role("link", name="Audit").click()
        log = operator.locator("#entries")
        expect(log).to_contain_text(re.compile("member-1 opened private:member-2.*member-2 signed in", re.DOTALL))

        guest = sign_on(visit(url), "member-3")
        expect(guest.get_by_role("alert")).to_contain_text("no verified address, the groups guests")
        glewlwyd.change("member-3", ["guests"], verified=True)
        expect(sign_on(guest).locator(".who")).to_contain_text("member-3@example.com")
        roles = {each["name"]: each["sign_on"] for each in desk.items("/v1/people")}
        assert roles == {"member-1": "operator", "member-2": "member", "member-3@example.com": "member"}

        glewlwyd.change("member-2", ["guests"])
        glewlwyd.remove("member-3")
        for page in (member, guest):  # which nobody touches
            expect(page.get_by_label("Your token")).to_be_visible()
        expect(log.locator("li", has_text="ended the access of member-2")).to_contain_text("no group or address")
        expect(log).to_contain_text("ended the access of member-3@example.com")

        glewlwyd.stop()
        expect(operator.get_by_label("Your token")).to_be_visible()
        operator.get_by_role("link", name="Sign in with").click()
        expect(operator.get_by_role("alert")).to_contain_text(f"The provider can't be reached at {glewlwyd.issuer}")
        for token in ("wrong", desk.token):
            operator.get_by_label("Your token").fill(token)
            with operator.expect_navigation():
                operator.keyboard.press("Enter")
        expect(operator).to_have_url(f"{url}/audit")


def test_doctor_tries_the_provider_and_the_clients_secret(glewlwyd, tmp_path):
    def found(**changed):
        return findings(doctor(tmp_path, "--json", **settings | changed))["sso"]

    settings = glewlwyd.register("https://nightdesk.test") | RULES
    assert re.match("ok: .* https://nightdesk.test/signin/callback", found())
    assert found(sso__client_secret="another-secret").startswith("fault: The provider refuses Nightdesk's client")
    assert found(sso__issuer=f"{glewlwyd.issuer}/").startswith(f"fault: The provider calls itself {glewlwyd.issuer},")
    glewlwyd.stop()
    assert found().startswith("fault: The provider can't be reached")


def test_the_audit_page_filters_pages_and_exports(desk, people, visit):
    me = people[0]
    for number in range(51):
        me.http.post("/v1/machines", json={"name": f"{me.name}-{number}", "owner": me.name}).raise_for_status()
    expect(visit(f"{link(me)}&next=/audit").get_by_role("heading")).to_have_text("Not allowed")
    page = visit(desk.url + desk.http.post("/v1/links", params={"sender": HOSTILE}).json()["path"] + "&next=/audit")
    expect(page.locator("#entries li").first).to_contain_text(f"operator, as {HOSTILE}, signed in")
    is_usable(page)

    page.get_by_label("Who").fill(me.name)
    page.get_by_label("What").select_option("machine-invited")
    page.get_by_role("button", name="Filter").click()
    page.get_by_role("link", name="Older").click()
    expect(page.locator("#entries li")).to_have_text([re.compile(f"{me.name} made a pairing code for {me.name}-0")])
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    with download.value.path().open() as file:
        assert [row["subject"] for row in csv.DictReader(file)] == [f"{me.name}-{number}" for number in range(51)]
    page.get_by_label("To", exact=True).fill("2001-01-01")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#entries")).to_have_text("No entry matches.")
