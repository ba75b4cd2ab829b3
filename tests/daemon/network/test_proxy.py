"""What the proxy does with a ruling: secrets, downloads, the name in a tunnel, and a company's proxy."""

import asyncio
import base64
import random
import re
import shlex
import subprocess
import time
from contextlib import ExitStack
from hashlib import sha256
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightdesk.daemon.network.proxy import upstream
from nightdesk.daemon.network.proxy.echoes import SecretMasker
from nightdesk.daemon.network.targets import Target
from nightdesk.daemon.protocol.frames import ForgetDecisions, HostDecision, Write
from nightdesk.daemon.sandboxes import sandbox_kinds
from nightdesk.router.access.vault import Vault
from tests.daemon.machine import Machine, eventually, every_sandbox
from tests.daemon.network.test_network import publish, python
from tests.support import squid
from tests.support.programs import missing
from tests.support.sites import ADDRESS, Site, knowing

pytestmark = pytest.mark.xdist_group("opened")

VALUE, PLACEHOLDER = "k9/Xw+Q2z&Lm<Tr5=Vb8Yc1", "nightdesk_placeholder_0123"
API, INDEX, LISTED, OTHER, FORGED = NAMES = [f"{name}.example.test" for name in ("api", "index", "a", "b", "forged")]
AUTHORITY = Vault("key").authority
BEARER = '-H "Authorization: Bearer $TOKEN"'
MARK = "MARKED-words"


def decision(host_question, value=VALUE):
    fields = {"named": True}
    if host_question.host in (API, FORGED, ADDRESS):
        fields["secrets"] = {PLACEHOLDER: value}
    if host_question.host in (API, FORGED, ADDRESS, INDEX):
        fields["certificate"] = AUTHORITY.issue(host_question.host, time.time())
    access = "downloads" if host_question.host == INDEX else "open"
    return HostDecision(
        host_question.session,
        host_question.host,
        host_question.ground,
        access,
        "it is for downloads. Allow more",
        **fields,
    )


def outfit(stack, folder, machine, known=NAMES, *flags, env=None):
    company = squid.Authority(folder, [API, INDEX, LISTED, OTHER, ADDRESS])
    (files := folder / "site").mkdir()
    site, plain = stack.enter_context(Site(files, company.context)), stack.enter_context(Site(files))
    (files / "hello").write_text("hello\n")
    machine.rule, env = decision, {"SSL_CERT_FILE": str(company.file)} | (env or {})
    machine.start(*flags or ("--allow-private", ADDRESS), env=env, under=knowing(folder, known))
    options = {"variables": {"TOKEN": PLACEHOLDER}, "authority": AUTHORITY.certificate}
    web = SimpleNamespace(machine=machine, site=site, plain=plain, files=files, options=options)
    web.api, web.index = site.url(API), site.url(INDEX)
    web.do = lambda command, **more: machine.do(command, **options | more)
    web.ok = lambda command: machine.ok(command, **options)
    return web


@pytest.fixture
def kind():
    return "bubblewrap"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    if remedy := sandbox_kinds.problem("bubblewrap"):
        missing(remedy)
    with ExitStack() as stack:
        machine = Machine(folder := tmp_path_factory.mktemp("opened"), "bubblewrap")
        stack.callback(machine.close)
        yield outfit(stack, folder, machine)
        assert "Traceback" not in machine.errors.read_text()


@pytest.fixture
def web(shared):
    for site in (shared.site, shared.plain):
        site.seen.clear()
        site.kept, site.connections = "", 0
    return shared


def sent(site):
    return [request.headers["Authorization"] for request in site.seen]


def hides_the_value(output):
    raw = VALUE.encode()
    forms = [
        VALUE[:9],
        "Vb8Yc1",
        raw.hex()[8:24],
        *(base64.urlsafe_b64encode(raw[n:]).decode()[4:12] for n in range(3)),
    ]
    return "*" * len(VALUE) in output and not any(form.lower() in output.lower() for form in forms)


def test_the_value_goes_only_into_headers_over_verified_tls_to_its_host(web):
    web.ok(f'curl -fsS {BEARER} -H "X-Key: $TOKEN" -d $TOKEN {web.api}/hello?$TOKEN {web.site.url()}/hello')
    first, second = web.site.seen
    assert (first.headers["X-Key"], first.path, first.body) == (VALUE, f"/hello?{PLACEHOLDER}", PLACEHOLDER.encode())
    assert second.headers["Authorization"] == f"Bearer {VALUE}"
    web.site.seen.clear()
    web.ok(f"curl -fsS {BEARER} --location-trusted {web.api}/echo?to={web.site.url(OTHER)}/hello")
    assert sent(web.site) == [f"Bearer {VALUE}", f"Bearer {PLACEHOLDER}"]
    web.ok(f"for how in '' --proxytunnel; do curl -fsS $how {BEARER} {web.plain.url(API)}/hello; done")
    assert sent(web.plain) == [f"Bearer {PLACEHOLDER}"] * 2
    web.site.seen.clear()
    forged = web.do(f"curl -sS {BEARER} {web.site.url(FORGED)}/hello")
    assert "certificate" in forged.output
    assert "SSL_CERT_FILE" in forged.refusals[0]
    assert "names another host" in web.ok(f"curl -sS {BEARER} -H 'Host: {OTHER}' {web.api}/hello")
    assert "expected a method" in web.ok(f"curl -sS {BEARER} --request-target https://{OTHER}/hello {web.api}")
    assert "WebSocket" in web.ok(f"curl -sS {BEARER} -H 'Upgrade: websocket' {web.api}/hello")
    assert not web.site.seen


@pytest.mark.parametrize("how", ["", "status=401", "drip=whole", "coding=gzip", "coding=deflate", "to=/hello"])
@pytest.mark.parametrize("login", [BEARER, "-u user:$TOKEN", "-u $TOKEN:"])
def test_no_echo_shows_the_value(web, how, login):
    output = web.ok(f"curl -sS -i --compressed {login} '{web.api}/echo?{how}'")
    [said] = sent(web.site)
    assert VALUE in (said if login == BEARER else base64.b64decode(said[6:]).decode())
    assert hides_the_value(output)
    assert said[-12:] not in output


def test_nor_does_a_later_answer_a_range_or_an_unknown_compression(web):
    whole = web.ok(f"curl -fsS {BEARER} {web.api}/echo")
    assert web.ok(f"curl -fsS {web.api}/echo") == whole
    web.plain.kept = web.site.kept
    assert web.ok(f"curl -fsS {web.plain.url(API)}/echo") == whole
    assert web.ok(f"for at in $(seq 0 4 36); do curl -fsS -r $at-$((at + 3)) {web.api}/echo; done") == whole[:40]
    assert web.ok(f"curl -fsS -r -9 {web.api}/echo; curl -fsS -r 12- {web.api}/echo") == whole[-9:] + whole[12:]
    assert web.ok(f"curl -fsS -r 9-12,14-20 {web.api}/echo") == whole
    assert web.ok(f"curl -s -w '%{{http_code}}' -r {len(whole)}- {web.api}/echo") == "416"
    assert "can't be checked" in web.ok(f"curl -sS {web.api}/echo?coding=br")


def test_a_download_streams_whole_and_one_that_is_cut_short_fails(web):
    (web.files / "large").write_bytes(data := random.randbytes(12_000_000))
    for url in (web.api, web.index):
        output = web.ok(
            f"curl -fsS -D head -r 0-4999999 -o large {url}/large && curl -fsS -C - -o large {url}/large && "
            f"sha256sum large && curl -fsS -D - {url}/large -o large && curl -fsSI {url}/large && sha256sum large"
        )
        assert output.count(sha256(data).hexdigest()) == output.count("Content-Length: 12000000") == 2
        assert web.do(f"curl -fsS {url}/echo?drip=cut").exit_code == 18
    web.ok(f"curl -fsS -H 'Transfer-Encoding: chunked' --data-binary @large {web.api}/hello")
    assert web.site.seen[-1].body == data
    job = web.machine.submit(f"curl -fsSN {BEARER} {web.api}/echo?drip=wait", **web.options)
    web.machine.until_printed(job, "<Bearer ***")
    web.site.released.set()
    assert web.machine.result(job).exit_code == 0


def test_a_connection_that_carried_a_body_never_carries_a_secret_afterwards(web):
    web.ok(f"curl -fsS -X GET -d x {web.api}/hello --next {BEARER} {web.api}/hello {web.api}/hello")
    assert (len(web.site.seen), web.site.connections) == (3, 2)


def test_a_changed_secret_applies_to_a_connection_that_is_open(web):
    script = f"""
import http.client, os, time
connection = http.client.HTTPSConnection("127.0.0.1", int(os.environ["https_proxy"].rpartition(":")[2]))
connection.set_tunnel("{API}", {web.site.port})
while not os.path.exists("stop"):
    try:
        connection.request("GET", "/hello", headers={{"Authorization": os.environ["TOKEN"]}})
        connection.getresponse().read()
    except OSError:
        connection.close()
    time.sleep(0.02)
"""
    job = web.machine.submit(f"python3 -c {shlex.quote(script)}", **web.options)
    try:
        eventually(lambda: len(web.site.seen) > 2)
        assert (web.site.connections, {*sent(web.site)}) == (1, {VALUE})
        web.machine.rule = lambda host_question: decision(host_question, "the-next-value")
        web.machine.send(ForgetDecisions())
        eventually(lambda: "the-next-value" in sent(web.site))
    finally:
        web.machine.rule = decision
        (web.machine.workspace() / "stop").touch()
    assert web.machine.result(job).exit_code == 0


@pytest.mark.parametrize("secure", [True, False])
def test_a_host_for_downloads_takes_no_upload(web, secure):
    site = web.site if secure else web.plain
    url, wish = site.url(INDEX), f"{len(MARK) + 4:04x}{MARK}0000"
    attempts = [
        *(f"-X {method} -d {MARK} {url}/hello" for method in ("POST", "PUT", "GET", "DELETE")),
        f"-X GET -H 'Transfer-Encoding: chunked' -d {MARK} {url}/hello",
        *(f"-d {body} {url}/x/git-upload-pack" for body in (MARK, wish)),
        f"-d 0000 '{url}/upload?/git-upload-pack'",
        f"'{url}/x/info/refs?service=git-receive-pack'",
        f"'{url}/hello?_method=PUT'",
        f"{url}/{'a' * 5000}",
        f"-H 'Upgrade: websocket' {url}/hello",
        f"--proxytunnel -d {MARK} {url}/hello",
    ]
    result = web.do("; ".join(f"curl -sS {attempt}" for attempt in attempts))
    assert result.output.count("is no download, and it is for downloads. Allow more") == len(attempts)
    assert result.refusals[0].startswith("a ")
    assert "names another host" in web.ok(f"curl -sS --proxytunnel -H 'Host: {OTHER}' {url}/hello")
    assert site.connections == 0
    names = ["X-HTTP-Method-Override", "X-Note", "Cookie", "Authorization", "User-Agent", "Accept", "If-None-Match"]
    assert web.ok(f"curl -sS {' '.join(f'-H {name}:{MARK}' for name in names)} {url}/hello") == "hello\n"
    assert dict(site.seen[0].headers).keys() <= {"Host", "User-Agent", "Connection"}
    assert MARK not in str(site.seen[0].headers)
    assert f"secret set NAME --host {INDEX}" in web.do(f"curl -u a:b {url}/echo?status=401").refusals[0]


def test_a_long_fetch_passes_only_as_far_as_it_is_gits(web):
    wishes = b"0032want %s\n" % (b"a" * 40) * 30_000 + b"0000"
    (web.files / "git-upload-pack").touch()
    web.ok("true")  # makes the workspace
    for ending in (b"", b"0010%s" % MARK.encode()):
        (web.machine.workspace() / "wishes").write_bytes(wishes + ending)
        web.do(f"curl -fsS --data-binary @wishes {web.index}/git-upload-pack")
    assert [request.body for request in web.site.seen] == [wishes]


@pytest.mark.long
@every_sandbox
def test_real_tools_work_unchanged(idle, tmp_path):
    with ExitStack() as stack:
        web = outfit(stack, tmp_path, idle)
        if web.do("python3 -m pip --version && command -v npm").exit_code:
            missing("the sandbox has no pip or no npm: apt install python3-pip npm")
        publish(web.files, web.index)
        script = "for n in $(seq 40); do git -C repo branch b$n $(git -C repo commit-tree -m $n HEAD^{tree}); done"
        script += "; git clone -q --bare repo open.git; git clone -q --bare repo private.git"
        names = {f"GIT_{role}_{part}": "member-1" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
        subprocess.run(["sh", "-ec", script], cwd=web.files, check=True, env=names | {"PATH": "/usr/bin:/bin"})
        web.ok(f"python3 -m pip install --retries 0 --disable-pip-version-check -i {web.index}/simple tiny")
        npm = f"npm install --fetch-retries 0 --no-update-notifier --registry {web.index} tiny"
        assert web.do(npm).refusals == []
        web.ok(f"rm -r node_modules; {npm} --audit")
        for number, how in enumerate(["", "-c protocol.version=0", "-c protocol.version=1"]):
            web.ok(f"git {how} clone -q {web.index}/open.git c{number}")
            web.ok(f"git {how} clone -q --depth 1 {web.index}/open.git d{number}")
            web.ok(f"git {how} -C d{number} pull --unshallow")
        assert web.ok("tiny; node -e 'require(\"tiny\")'; cat c0/file") == "from pip\nfrom npm\nfrom git\n"
        assert "a push is no download" in web.do("git -C c0 push origin HEAD:new").refusals[0]
        assert {request.method for request in web.site.seen if "git-upload-pack" not in request.path} == {"GET"}

        web.site.seen.clear()
        web.ok(f"git clone -q https://user:$TOKEN@{API}:{web.site.port}/private.git p && git -C p push origin HEAD:new")
        assert sent(web.site)[-1] == f"Basic {base64.b64encode(f'user:{VALUE}'.encode()).decode()}"
        url, header = f"'{web.api}/echo'", "{'Authorization': token}"
        programs = [
            f"import urllib.request as u; print(u.urlopen(u.Request({url}, headers={header}), context=strict).read())",
            f"from pip._vendor import requests; print(requests.get({url}, headers={header}).text)",
        ]
        start = "import os, ssl; token, strict = os.environ['TOKEN'], ssl.create_default_context()\n"
        start += "strict.verify_flags |= ssl.VERIFY_X509_STRICT\n"
        commands = [f"python3 -c {shlex.quote(start + program)}" for program in programs]
        fetch = f"fetch({url}, {{headers: {header}}}).then((r) => r.text()).then(console.log)"
        get = f"require('https').get({url}, {{headers: {header}}}, (r) => r.pipe(process.stdout))"
        commands += [f"node -e {shlex.quote('const token = process.env.TOKEN;' + each)}" for each in (fetch, get)]
        for command in commands:
            web.site.seen.clear()
            assert hides_the_value(web.ok(command))
            assert sent(web.site) == [VALUE]
        assert web.ok(f"curl -fsS {web.site.url(OTHER)}/hello") == "hello\n"  # the machine's own authority


def test_a_tunnel_is_not_opened_and_leads_only_to_the_server_that_was_allowed(web):
    assert "issuer: CN=Company CA" in web.ok(f"curl -fsSv {web.site.url(LISTED)}/hello")
    for site in (web.site, web.plain):
        site.seen.clear()
        result = web.do(f"curl -fsS --proxytunnel --connect-to ::{LISTED}: {site.url(OTHER)}/hello")
        assert (bool(result.exit_code), site.seen) == (True, [])
        assert re.search(f"connection to {LISTED} names another", result.refusals[0])
    assert web.ok(f"curl -fsS --proxytunnel {web.plain.url(LISTED)}/hello") == "hello\n"


def test_a_hello_that_comes_in_small_records_is_read_all_the_same(web):
    for name, passes in ((LISTED, True), (OTHER, False)):
        script = f"""
import ssl
hello = ssl.MemoryBIO()
try:
    ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="{name}").do_handshake()
except ssl.SSLWantReadError:
    whole = hello.read()
parts = [whole[at : at + 20] for at in range(5, len(whole), 20)]
records = b"".join(whole[:3] + len(part).to_bytes(2, "big") + part for part in parts)
with connect() as proxy:
    proxy.sendall(b"CONNECT {LISTED}:{web.site.port} HTTP/1.1\\r\\n\\r\\n")
    proxy.recv(100)
    proxy.sendall(records)
    print(proxy.recv(1)[0])
"""
        assert (web.ok(python(script)) == "22\n") == passes


@pytest.mark.long
def test_pip_still_takes_an_authority_from_its_command_line(web, tmp_path):
    own = squid.Authority(tmp_path, [LISTED])
    with Site(tmp_path, own.context) as site:
        publish(tmp_path, site.url(LISTED))
        web.machine.ok(Write("own.pem", own.file.read_text()))
        web.ok(f"python3 -m pip download --retries 0 --cert own.pem -i {site.url(LISTED)}/simple tiny")


def test_a_companys_proxy_carries_everything_and_private_places_stay_closed(idle, tmp_path):
    local, mirror, seen_here = "wiki.corp", "mirror.internal", "inside.example.test"
    with ExitStack() as stack:
        proxy = stack.enter_context(squid.Squid(dict.fromkeys([*NAMES, local, mirror, seen_here], ADDRESS)))
        env = proxy.environment() | {"no_proxy": f"localhost, .{FORGED}"}
        flags = f"--allow-private={mirror}", f"--allow-private={FORGED}"
        web = outfit(stack, tmp_path, idle, [seen_here, FORGED], *flags, env=env)
        urls = [web.api, web.index, web.site.url(LISTED), *map(web.plain.url, (API, INDEX, mirror, FORGED))]
        assert web.ok(f"curl -fsS {BEARER} {' '.join(f'{url}/hello' for url in urls)}") == "hello\n" * len(urls)
        assert sent(web.site) == [f"Bearer {VALUE}", None, f"Bearer {PLACEHOLDER}"]
        eventually(lambda: len(proxy.requests()) == len(urls) - 1)
        for host in (local, "intranet", seen_here, ADDRESS, "2130706434"):
            assert "is not listed in sandbox.allow_private" in web.ok(f"curl -sS {web.plain.url(host)}/hello")
        assert "public sessions" in web.do(f"curl {web.plain.url(mirror)}", session="s2", public=True).output
        assert (len(proxy.requests()), FORGED in str(proxy.requests())) == (len(urls) - 1, False)
        assert "company's proxy answered 403" in web.do("curl https://unknown.example.test").refusals[0]
        told = web.ok(
            f"env; curl -si http://unknown.example.test | tail -n 40; curl -si -X TRACE -H Max-Forwards:0 {urls[3]}"
        )
        credentials = base64.b64encode(f"{squid.USER}:{squid.PASSWORD}".encode()).decode()
        assert not any(each in told for each in (credentials[:16], "p%40ss", proxy.address))
        idle.kill()
        env |= dict.fromkeys(["http_proxy", "https_proxy"], f"http://wrong:wrong@{proxy.address}")
        idle.start(env=env, under=knowing(tmp_path, [seen_here]))
        for url in (web.api, web.site.url(LISTED), web.plain.url(API)):
            assert "Check the user and password" in web.do(f"curl {url}").refusals[0]


@pytest.mark.parametrize(
    ("entry", "direct", "relayed"),
    [
        ("example.com", "a.example.com:443", "badexample.com:443"),
        ("*.Example.com", "a.example.com:443", "example.org:443"),
        ("example.com:8443", "example.com:8443", "example.com:443"),
        ("10.0.0.0/8", "10.1.2.3:443", "11.1.2.3:443"),
        ("[fd00::1]:443", "[fd00::1]:443", "[fd00::2]:443"),
    ],
)
def test_no_proxy_is_read_as_people_write_it(monkeypatch, entry, direct, relayed):
    monkeypatch.setenv("https_proxy", "proxy.corp:3128")
    monkeypatch.setenv("no_proxy", f"localhost, {entry}")
    assert upstream.relay_for(Target.parse(direct), tunnel=True) is None
    assert upstream.relay_for(Target.parse(relayed), tunnel=True).place == Target("proxy.corp", 3128)


@given(st.lists(st.sampled_from([VALUE, VALUE[:-1], VALUE[4:], VALUE[3:14], "k", "\n", " "])), st.integers(1, 40))
def test_a_body_is_masked_alike_however_it_is_split(parts, size):
    data, echoes = "".join(parts).encode(), SecretMasker([VALUE, VALUE[3:14]])

    async def pieces():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    async def streamed():
        return b"".join([piece async for piece in echoes.stream(pieces())])

    expected = data.replace(VALUE.encode(), b"*" * len(VALUE)).replace(VALUE[3:14].encode(), b"*" * 11)
    assert asyncio.run(streamed()) == expected
