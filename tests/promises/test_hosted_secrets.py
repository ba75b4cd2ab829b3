"""Secrets that name their hosts, and plain variables, from the command to a real sandbox and a site on loopback."""

import base64
import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from cryptography import x509

from nightdesk.bench.model import ScriptedModel
from nightdesk.router.access.vault import Vault
from tests.promises.test_secrets import pieces, stored
from tests.support import squid
from tests.support.scripts import requests_of, run_and_report, team
from tests.support.service import Service, on_model
from tests.support.sites import ADDRESS, Site

pytestmark = pytest.mark.xdist_group("hosted secrets")

VALUE, NEXT = "sk_live_Zq81LmXw0TrVb5Yc7Nd2", "sk_live_4Hs9PaKe6JuGf3Ro8Wi1"


@pytest.fixture(scope="module")
def web(tmp_path_factory, sandbox_kind):
    if sandbox_kind == "host":
        pytest.skip("needs bubblewrap")
    folder = tmp_path_factory.mktemp("hosted")
    company = squid.Authority(folder, [ADDRESS])
    (folder / "data").mkdir()
    (folder / "data" / "nightdesk.toml").write_text('[sandbox.variables]\nMIRROR = "https://mirror.example.com/a b"\n')
    with ExitStack() as stack:
        site = stack.enter_context(Site(folder, company.context))
        model = stack.enter_context(ScriptedModel(team(run_and_report)))
        own = {"sandbox__kind": sandbox_kind, "sandbox__allow_private": f'["{ADDRESS}"]'}
        service = Service(folder / "data", env={"SSL_CERT_FILE": str(company.file)}, **on_model(model), **own)
        yield SimpleNamespace(service=stack.enter_context(service), site=site, model=model)


def output(web, command, space="team"):
    web.service.space = space
    web.service.say(command, thread := f"thread-{len(web.model.requests)}")
    return web.service.hears(thread)[0]


def test_a_job_uses_a_secret_that_it_never_has(web):
    service, echo = web.service, f"curl -sS -u me:$TOKEN {web.site.url()}/echo"
    assert service.run("secret", "set", "TOKEN", "--host", ADDRESS, input=VALUE).returncode == 0
    assert f"TOKEN: team (only for {ADDRESS})" in service.run("secret", "list").stdout
    placeholder = output(web, "echo $TOKEN")
    assert "*" * len(VALUE) in output(web, f"{echo}; env | rev; cat /run/session/control/*.sh | rev | head -c 900")
    assert base64.b64decode(web.site.kept[6:]).decode() == f"me:{VALUE}"
    assert requests_of(web.model, "worker")[-1].events[0]["secrets_only_for_hosts"] == {"TOKEN": [ADDRESS]}
    assert service.items("/v1/approvals") == []
    files = b"".join(path.read_bytes() for path in (service.data / "machine").rglob("*") if path.is_file())
    everywhere = "".join([*(r.text for r in web.model.requests), service.log, stored(service), files.decode("latin-1")])
    assert not any(piece in everywhere for piece in pieces(VALUE) | pieces(VALUE[::-1]))

    service.run("secret", "set", "TOKEN", "--host", ADDRESS, input=NEXT)
    assert output(web, f"{echo} >/dev/null; echo $TOKEN") == placeholder
    assert base64.b64decode(web.site.kept[6:]).decode() == f"me:{NEXT}"
    service.run("network", "allow", ADDRESS)
    stolen = f"curl -sS -H 'Authorization: {placeholder}' {web.site.url()}/echo"
    assert output(web, stolen, space="private:member-1").startswith(f"<{placeholder}>")
    service.run("secret", "remove", "TOKEN")
    assert output(web, stolen).startswith(f"<{placeholder}>")


def test_masks_do_not_tell_a_job_which_guess_is_right(web):
    value = "pk_test_8Tr2VbLm5Xw9Qz41"
    for hosts in ([], ["api.example.com"]):  # as after an upgrade
        web.service.http.put("/v1/secrets/GUESSED", json={"value": value, "spaces": ["team"], "hosts": hosts})
    guesses = f"{value[:14]} {value[:13]}x {value[:5]}"
    assert output(web, f"printf %s '{value} {guesses}'") == f"[secret GUESSED] {guesses}"


def test_plain_variables_are_not_masked_and_not_for_outsiders(web):
    assert output(web, 'echo "[$MIRROR]"') == "[https://mirror.example.com/a b]"
    assert output(web, 'echo "[$MIRROR]"', space="public:site") == "[]"


@pytest.mark.long
def test_doctor_lists_the_secrets_that_have_no_host(web):
    def finding():
        found = map(json.loads, web.service.run("doctor", "--json").stdout.splitlines())
        return next(each for each in found if each["check"] == "secrets")

    for name, hosts in {"PLAIN": [], "HOSTED": ["*.example.com"]}.items():
        web.service.http.put(f"/v1/secrets/{name}", json={"value": name * 4, "spaces": ["team"], "hosts": hosts})
    running = finding()
    assert (running["state"], running["detail"][-8:], "--host" in running["remedy"]) == ("warning", ": PLAIN.", True)
    web.service.stop()
    assert finding() == running
    web.service.start()


def test_every_router_has_the_same_authority():
    def certificate(text):
        return x509.load_pem_x509_certificate(text.encode())

    issued = certificate(Vault("key").authority.issue("example.com", 1.8e9))
    issued.verify_directly_issued_by(certificate(Vault("key").authority.certificate))
    with pytest.raises(ValueError, match="issuer"):
        issued.verify_directly_issued_by(certificate(Vault("another").authority.certificate))
