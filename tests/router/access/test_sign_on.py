"""Single sign-on on the real service, with a stand-in provider. The dashboard's tests use a real one."""

import json
import re
import secrets
import time
from html import unescape
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from nightdesk.router.access.sso import claims
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import main as settings_file
from nightdesk.shared.settings.main import Settings
from tests.cli.setup.test_doctor import doctor, findings
from tests.support.programs import free_port
from tests.support.service import Service, client, eventually
from tests.support.services.oidc_server import SECRET, OidcServer, new_key

pytestmark = pytest.mark.xdist_group("sign-on")

PEOPLE = {"member-1": ["email:Member-1@example.com"], "member-2": ["sso:second"], "member-3": ["sso:third"]}
GROUPS = {"sso__member_groups": '["staff"]', "sso__operator_groups": '["admins"]'}


@pytest.fixture(scope="module")
def both(tmp_path_factory, sandbox_kind):
    port = free_port()
    own = {"public_url": f"http://127.0.0.1:{port}", "people": json.dumps(PEOPLE), "sso__trust_seconds": 9}
    with OidcServer() as idp:
        data, own = tmp_path_factory.mktemp("sign-on") / "data", own | idp.settings() | GROUPS
        with Service(data, "--port", str(port), sandbox__kind=sandbox_kind, **own).start(ready=False) as service:
            yield service, idp
        assert SECRET not in service.log


@pytest.fixture
def service(both):
    return both[0]


@pytest.fixture
def idp(both):
    yield both[1]
    both[1].reset()


def someone(idp, subject=None, **said):
    """Add an account to the provider, and return its subject and its address."""
    subject = subject or secrets.token_hex(4)
    idp.users[subject] = {"email": f"{subject}@example.com", "email_verified": True, "groups": ["staff"]} | said
    return subject, idp.users[subject]["email"]


def sign_on(service, idp, subject):
    """Return a new browser, and the last answer that it got."""
    idp.present, browser = subject, client(service.url)
    return browser, browser.get("/signin/sso", follow_redirects=True)


def alert(answer):
    return unescape(re.search(r'role="alert">(.*?)</p>', answer.text)[1])


def caller(browser):
    return browser.get("/v1/status").json().get("caller")


def listed(service, name):
    return next((each for each in service.items("/v1/people") if each["name"] == name), None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"in_id_token": {"nonce": "another"}}, "nonce"),
        ({"in_id_token": {"aud": "another", "azp": "nightdesk"}}, "aud"),
        ({"in_id_token": {"iss": "https://another.example"}}, "iss"),
        ({"in_id_token": {"exp": 1000}}, "expired"),
        ({"signer": (new_key(), "ES256")}, "signature"),
        ({"signer": (SECRET, "HS256")}, "ID token is not valid"),
        ({"signer": (None, "none")}, "ID token is not valid"),
        ({"in_userinfo": {"sub": "another"}}, "not all about the same person"),
        ({"metadata": {"issuer": "https://another.example"}}, "calls itself https://another.example"),
        ({"metadata": {"authorization_endpoint": "javascript:1"}}, "which is not https://"),
        ({"metadata": {"jwks_uri": None}}, "has no valid jwks_uri"),
        ({"broken": {"openid-configuration": (503, "Down")}}, "answered 503"),
        ({"broken": {"token": (200, "<html>")}}, "can't be read"),
        ({"broken": {"token": (200, {"access_token": "a"})}}, "sent no ID token"),
        ({"broken": {"token": (401, {"error": "invalid_client"})}}, "Check sso.client_id and sso.client_secret"),
        ({"broken": {"keys": (200, [])}}, "can't be read"),
        ({"broken": {"userinfo": (200, [1])}}, "can't be read"),
    ],
)
def test_an_answer_that_proves_nothing_lets_nobody_in_and_says_why(service, idp, change, cause):
    subject, name = someone(idp)
    vars(idp).update(change)
    browser, answer = sign_on(service, idp, subject)
    assert (answer.status_code, caller(browser), listed(service, name)) == (502, None, None)
    assert cause in alert(answer)


def test_the_way_back_works_once_and_only_in_the_browser_that_left(service, idp):
    idp.present, name = someone(idp)
    mine, other = client(service.url), client(service.url)
    out, second_tab = (mine.get("/signin/sso", params={"next": "/spend?a=1"}).headers["location"] for _ in range(2))
    asked, again = (parse_qs(urlsplit(each).query) for each in (out, second_tab))
    assert asked["code_challenge_method"] == ["S256"]
    assert all(asked[each] != again[each] for each in ("state", "nonce", "code_challenge"))
    back = mine.get(out).headers["location"]
    other.get("/signin/sso")
    assert "not begun in this browser" in alert(other.get(back))
    assert (mine.get(back).headers["location"], caller(mine), caller(other)) == ("/spend?a=1", name, None)
    assert mine.get(back).status_code == 400
    refused = mine.get("/signin/callback", params={"state": again["state"], "error": "<b>access_denied"})
    assert "did not sign you in: &lt;b&gt;access_denied" in refused.text


def test_a_name_belongs_to_its_first_account_and_revoking_holds_whatever_the_provider_says(service, idp):
    unverified, _ = someone(idp, email="member-1@example.com", email_verified=False, preferred_username="member-1")
    assert re.fullmatch("member-1-[0-9a-f]{10}", caller(sign_on(service, idp, unverified)[0]))
    first, _ = someone(idp, email="member-1@example.com")
    browser, _ = sign_on(service, idp, first)
    token = service.person("member-1").http
    assert caller(browser) == caller(token) == "member-1"
    expected = {"name": "member-1", "spaces": [], "revoked": False, "token": True, "sign_on": "member"}
    assert listed(service, "member-1") == expected
    second, _ = someone(idp, email="member-1@example.com")
    assert "Another account has signed on as member-1" in alert(sign_on(service, idp, second)[1])

    service.run("person", "revoke", "member-1")
    assert (caller(browser), caller(token)) == (None, None)
    assert listed(service, "member-1") == expected | {"revoked": True, "token": False, "sign_on": "ended"}
    idp.users[first]["email"] = "renamed@example.com"
    assert "has been revoked" in alert(sign_on(service, idp, first)[1])
    assert "person admit member-1" in service.run("person", "add", "member-1").stderr

    service.run("person", "admit", "member-1")
    assert (caller(sign_on(service, idp, second)[0]), caller(browser)) == ("member-1", None)
    assert "member-1 (signs on)" in service.run("person", "list").stdout

    service.http.post("/v1/people/member-3/revoke").raise_for_status()
    assert "has been revoked" in alert(sign_on(service, idp, someone(idp, "third")[0])[1])


@pytest.mark.long
def test_a_lost_group_ends_an_operators_powers_and_then_the_cookie_the_token_and_the_stream(service, idp):
    browser, _ = sign_on(service, idp, someone(idp, "second", groups=["staff", "admins"])[0])
    token = service.person("member-2").http
    assert (browser.get("/v1/audit").status_code, token.get("/v1/audit").status_code) == (200, 403)
    for name in ("member-2", "member-9"):
        trigger = service.say("Hello", space=f"private:{name}")
        assert browser.get(f"/triggers/{trigger}").status_code == 200
    opened = service.get("/v1/audit", actor="member-2", action="private-space-opened")["items"]
    assert [entry["subject"] for entry in opened] == ["private:member-9"]

    with browser.stream("GET", "/v1/events") as stream:
        idp.users["second"]["groups"] = ["staff"]
        stream.read()
    assert (caller(browser), browser.get("/v1/audit").status_code) == ("member-2", 403)
    with token.stream("GET", "/v1/events") as stream:
        idp.users["second"]["groups"] = []
        stream.read()
    assert (caller(browser), caller(token), listed(service, "member-2")["sign_on"]) == (None, None, "refused")
    actions = [entry["action"] for entry in service.get("/v1/audit", subject="member-2")["items"]]
    assert actions == ["signed-in", "token-issued", "role-changed", "access-ended"]
    assert "the verified address second@example.com, no group" in alert(sign_on(service, idp, "second")[1])

    idp.users["second"]["groups"] = ["staff"]
    assert (caller(sign_on(service, idp, "second")[0]), caller(token), caller(browser)) == (
        "member-2",
        "member-2",
        None,
    )
    service.run("person", "admit", "member-2")
    assert caller(token) is None


def role_in_a_channel(service, name):
    return service.trigger(service.say("Hello", secrets.token_hex(4), sender=name, kind="join"))["role"]


@pytest.mark.long
def test_one_who_has_signed_out_is_still_asked_about_and_is_heard_only_while_the_provider_says_yes(service, idp):
    subject, name = someone(idp)
    browser, home = sign_on(service, idp, subject)
    csrf = {"X-CSRF-Token": re.search(r'name="csrf" content="(\w+)"', home.text)[1]}
    browser.post("/v1/signout", headers=csrf).raise_for_status()
    spent = set()
    eventually(lambda: spent.update(t for t, s in list(idp.refresh_tokens.items()) if s == subject) or len(spent) > 2)
    assert role_in_a_channel(service, name) == "member"

    for come_back in (lambda: sign_on(service, idp, subject), lambda: service.run("person", "admit", name)):
        idp.users[subject]["groups"] = []
        eventually(lambda: role_in_a_channel(service, name) == "outsider")
        assert f"{name} (refused by the provider" in service.run("person", "list").stdout
        assert sign_on(service, idp, subject)[1].status_code == 403
        idp.users[subject]["groups"] = ["staff"]
        come_back()
        assert role_in_a_channel(service, name) == "member"
    found = service.get("/v1/audit", subject=name)["items"]
    assert [entry["action"] for entry in found[2:]] == [
        *("access-ended", "sign-in-refused", "signed-in"),
        *("access-ended", "sign-in-refused", "person-admitted"),
    ]
    assert found[3]["detail"] == {"means": "sso", "cause": "no group or address lets them in"}


@pytest.mark.long
@pytest.mark.parametrize("answer", [(403, "<h1>Blocked</h1>"), (400, {"error": "temporarily_unavailable"})])
def test_a_fault_at_the_provider_turns_nobody_away(service, idp, answer):
    subject, name = someone(idp)
    browser, _ = sign_on(service, idp, subject)
    idp.broken = {"token": answer}
    eventually(lambda: caller(browser) is None)
    assert (listed(service, name)["sign_on"], role_in_a_channel(service, name)) == ("ended", "member")
    idp.broken = {}
    eventually(lambda: caller(browser) == name)


@pytest.mark.long
def test_access_lapses_while_the_provider_is_down_and_comes_back_with_it(service, idp):
    subject, name = someone(idp)
    browser, _ = sign_on(service, idp, subject)
    idp.broken = {"userinfo": (500, "Down")}  # after each refresh token has been spent
    eventually(lambda: caller(browser) is None)
    assert "Sign-ons can't be confirmed" in service.log
    idp.broken, idp.key = {}, new_key()
    eventually(lambda: caller(browser) == name)
    stored = b"".join(file.read_bytes() for file in service.data.glob("nightdesk.db*"))
    assert not any(token.encode() in stored for token in list(idp.refresh_tokens))

    del idp.users[subject]
    (ended,) = eventually(lambda: service.get("/v1/audit", subject=name, action="access-ended")["items"])
    assert (ended["detail"], caller(browser)) == ({"cause": "the provider no longer vouches for them"}, None)
    assert role_in_a_channel(service, name) == "outsider"


def test_two_routers_share_a_sign_on_and_never_spend_a_refresh_token_twice(new_cluster):
    own = {"public_url": "http://127.0.0.1", "sso__trust_seconds": 9, **GROUPS}
    with OidcServer() as idp, new_cluster(routers=2, **idp.settings(), **own) as cluster:
        idp.present, name = someone(idp)
        first, second = (router.url for router in cluster.parts["router"])
        browser, spent = client(second), set()
        back = browser.get(browser.get(f"{first}/signin/sso").headers["location"]).headers["location"]
        assert browser.get(back.removeprefix(own["public_url"])).status_code == 303
        eventually(lambda: spent.update(list(idp.refresh_tokens)) or len(spent) > 4)
        assert caller(browser) == name
        idp.users[idp.present]["groups"] = []
        (ended,) = eventually(lambda: cluster.get("/v1/audit", action="access-ended")["items"])
        assert (ended["detail"], caller(browser)) == ({"cause": "no group or address lets them in"}, None)


@pytest.mark.long
def test_without_a_refresh_token_access_lasts_for_the_bound(service, idp):
    idp.gives_refresh_tokens, began = False, time.monotonic()
    browser, _ = sign_on(service, idp, someone(idp)[0])
    eventually(lambda: caller(browser) is None)
    assert time.monotonic() - began >= 9
    assert "gave no refresh token" in service.log


@pytest.mark.parametrize(
    ("asked", "reached"),
    [
        ("/triggers?q=a%26b%20c&show=held", "/triggers?q=a%26b%20c&show=held"),
        ("/sessions/s1", "/sessions/s1"),
        *((each, "/") for each in ("//example.com", "/\\example.com", "https://example.com", "/\t/example.com", "")),
        *((each, "/") for each in ("javascript:1", "/.//example.com", "/a/%2e%2e/signin/sso", "/signin?code=1")),
        pytest.param("/" + "a" * 3000, "/", id="long"),
    ],
)
def test_every_way_of_signing_in_returns_to_a_page_of_this_site_and_to_no_other(service, idp, asked, reached):
    idp.present, browser = someone(idp)[0], client(service.url)
    if reached != "/":
        assert httpx.URL(browser.get(asked).headers["location"]).params["next"] == asked
    out = browser.get("/signin/sso", params={"next": asked}).headers["location"]
    code = service.http.post("/v1/links").json()["path"].partition("=")[2]
    answers = [
        browser.get(browser.get(out).headers["location"]),
        browser.post("/signin", data={"token": service.token, "next": asked}),
        browser.get("/signin", params={"code": code, "next": asked}),
    ]
    assert [answer.headers["location"] for answer in answers] == [reached] * 3


@pytest.mark.parametrize(
    ("said", "sso", "role"),
    [
        ({"email": "A@Example.com", "email_verified": True}, {"members": ["*@example.COM"]}, "member"),
        ({"email": "a@example.com", "email_verified": "true"}, {"operators": ["a@example.com"]}, "operator"),
        ({"email": "a@example.com", "email_verified": "false"}, {"members": ["*@example.com"]}, None),
        ({"email": "a@example.com"}, {"members": ["*@example.com"]}, None),
        ({"email": "a@example.com"}, {"members": ["*@example.com"], "assume_verified": True}, "member"),
        ({"email": "a@b.test", "email_verified": False}, {"members": ["*@b.test"], "assume_verified": True}, None),
        ({"email": "a@notexample.com", "email_verified": True}, {"members": ["*@example.com"]}, None),
        ({"email": "a@b.test@example.com", "email_verified": True}, {"members": ["*@example.com"]}, None),
        ({"email": "\u212a@example.com", "email_verified": True}, {"members": ["k@example.com"]}, None),
        ({"groups": "staff"}, {"member_groups": ["staff"]}, "member"),
        ({"groups": "not-staff"}, {"member_groups": ["staff"]}, None),
        ({"groups": [{}, 1, "staff"]}, {"member_groups": ["staff"], "operator_groups": ["staff"]}, "operator"),
        ({"a": {"b": ["staff"]}}, {"member_groups": ["staff"], "groups_claim": "a.b"}, "member"),
        ({"a.test/b": ["staff"]}, {"member_groups": ["staff"], "groups_claim": "a.test/b"}, "member"),
    ],
)
def test_only_a_listed_group_or_a_verified_address_gives_a_role(said, sso, role):
    settings = Settings(public_url="https://a.test", sso={"issuer": "https://b.test", "client_id": "c", **sso})
    assert claims.read({"sub": "1", **said}, settings).role == role


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('issuer = "https://b.test"\nclient_id = "c"\nmembers = ["*@b.test"]', "sso: needs public_url"),
        ('issuer = "https://b.test"\nclient_id = "c"', "lets nobody in"),
        ('member_groups = ["staff"]', "needs both issuer and client_id"),
        ('issuer = "http://b.test"', "sso.issuer: must start with https://"),
        ('members = ["*"]', "a mail address, or \\*@ and a domain"),
        ('parameters = {state = "1"}', "can't have state"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, text, cause):
    (tmp_path / "nightdesk.toml").write_text(f"[sso]\n{text}\n")
    with pytest.raises(UserError, match=cause):
        settings_file.load(tmp_path)


@pytest.mark.long
def test_doctor_warns_of_a_provider_with_weak_pkce_and_of_plain_http(tmp_path, idp):
    def found(url):
        return findings(doctor(tmp_path, "--json", public_url=url, **idp.settings(), **GROUPS))["sso"]

    idp.metadata = {"code_challenge_methods_supported": ["plain"]}
    assert found("https://nightdesk.test").startswith("warning: The provider does not offer PKCE with S256")
    assert found("http://nightdesk.test").startswith("warning: public_url is plain HTTP")
