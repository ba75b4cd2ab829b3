"""The rule is tested as a pure function. All traffic goes to servers that these tests open on loopback."""

import http.server
import io
import json
import random
import shlex
import socket
import ssl
import subprocess
import tarfile
import threading
import zipfile
from hashlib import sha256
from ipaddress import ip_address

import pytest

from nightdesk.daemon.isolation import PROXY_PORT, Network
from nightdesk.daemon.network import targets
from nightdesk.daemon.network.proxy.server import CONNECTIONS
from nightdesk.daemon.network.targets import Target
from nightdesk.daemon.protocol.frames import Release, Write
from tests.daemon.machine import eventually

HOST = "127.0.0.2"  # on the machine's loopback, but not among the names that jobs take for their own


def verdict(address, *listed, name=None, port=443, **facts):
    target = Target(name or address, port)
    return targets.address_refusal(Network(allow_private=listed), target, ip_address(address), **facts)


@pytest.mark.parametrize(
    ("kind", "addresses"),
    {
        "loopback": "127.0.0.1 127.255.255.254 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::",
        "private": "10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 fd00:ec2::254 ::ffff:10.0.0.1 2002:c0a8:101::1",
        "link-local": "169.254.169.254 fe80::1 64:ff9b::a9fe:a9fe",
        "metadata": "168.63.129.16",
        "carrier-grade": "100.64.0.0 100.127.255.255",
        "multicast": "224.0.0.1 239.255.255.250 ff02::1",
        "unspecified": "0.0.0.0 0.1.2.3 :: ::ffff:0.0.0.0",
        "reserved": "255.255.255.255 192.0.0.192 198.19.0.1 203.0.113.1 ::7f00:1 64:ff9b:1::1 2001::1 fec0::1",
    }.items(),
)
def test_addresses_that_are_not_public_are_refused_until_listed(kind, addresses):
    for address in addresses.split():
        assert kind in verdict(address, name="example.com")
        assert "sandbox.allow_private" in verdict(address)
        assert verdict(address, "example.com", name="example.com") is None
        assert "public sessions" in verdict(address, "example.com", name="example.com", public=True)


def test_public_addresses_are_allowed_unless_they_are_this_machines():
    for address in ("11.0.0.0", "172.32.0.0", "100.128.0.0", "2a00::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"):
        assert verdict(address) is None
        assert verdict(address, public=True) is None
        assert "this machine's own" in verdict(address, own=True)
    assert verdict("11.0.0.1", "11.0.0.1:443", own=True) is None


@pytest.mark.parametrize(
    ("entry", "covered", "other"),
    [
        ("10.1.2.3", "10.1.2.3", "10.1.2.4"),
        ("10.1.2.3:443", "::ffff:10.1.2.3", "2002:a01:203::"),
        ("10.1.0.0/16:443", "10.1.255.1", "10.2.0.1"),
        ("fd00::/64", "fd00::5", "10.0.0.5"),
        ("[fd00::/64]:443", "fd00::5", "fd01::5"),
        ("[::1]:443", "::1", "127.0.0.1"),
    ],
)
def test_an_exception_covers_only_its_addresses_and_port(entry, covered, other):
    assert verdict(covered, entry) is None
    assert verdict(other, entry)
    assert bool(verdict(covered, entry, port=22)) == entry.endswith(":443")


def test_a_listed_name_is_no_exception_for_other_names_of_its_address():
    assert verdict("10.0.0.1", "Git.Example.com.:443", name="git.example.com") is None
    assert verdict("10.0.0.1", "git.example.com", name="a.git.example.com")
    assert verdict("10.0.0.1", "git.example.com")


def test_allow_hosts_matches_whole_labels():
    rule = Network(allow_hosts=("*.example.com", "Example.org"))
    for host in ("a.example.com", "a.b.EXAMPLE.com.", "example.org"):
        assert targets.name_refusal(rule, Target.parse(host, 80)) is None
    for host in ("example.com", "badexample.com", "a.example.com.test", "a.example.org", "11.0.0.1"):
        assert "sandbox.allow_hosts" in targets.name_refusal(rule, Target.parse(host, 80))


def test_a_malformed_entry_is_named():
    assert targets.problem(Network(True, ("*.example.com", "11.0.0.1"), ("db:5432", "10.0.0.0/8", "::1"))) is None
    for entry in ("", "*", "a.*.com", "https://example.com", "example.com:443", "a b", "10.0.0.0/8", "bücher.test"):
        assert f"sandbox.allow_hosts can't hold {entry!r}" in targets.problem(Network(allow_hosts=(entry,)))
    for entry in ("", "*.corp", "db:0", "db:65536", "db:", "10.0.0.1/8", "10.0.0.0/33", "10.0.0.256", "http://db"):
        assert f"sandbox.allow_private can't hold {entry!r}" in targets.problem(Network(allow_private=(entry,)))


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves files, answers a POST with its body's digest, and keeps connections alive whatever it is told."""

    protocol_version = "HTTP/1.1"

    def __init__(self, request, address, server):
        server.connections += 1
        super().__init__(request, address, server, directory=server.folder)

    def parse_request(self):
        parsed = super().parse_request()
        self.close_connection = False
        return parsed

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "Transfer-Encoding" in self.headers:
            while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                body += chunk
        self.send_response(200)
        self.send_header("Content-Length", "64")
        self.end_headers()
        self.wfile.write(sha256(body).hexdigest().encode())

    def log_request(self, *_):
        self.server.seen.append((self.path, self.headers))


@pytest.fixture
def kind():
    return "bubblewrap"  # host has the machine's network


@pytest.fixture
def serve(tmp_path):
    servers = []
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "hello").write_text("hello\n")

    def start(host=HOST, tls=None):
        server = http.server.ThreadingHTTPServer((host, 0), Handler)
        server.folder, server.seen, server.connections = tmp_path / "site", [], 0
        server.place = f"{host}:{server.server_port}"
        server.url = f"{'https' if tls else 'http'}://{server.place}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def python(source):
    """A command whose script has `connect()` and `ask(bytes)`, for raw requests to the proxy."""
    prelude = f"""
import socket
def connect():
    return socket.create_connection(("127.0.0.1", {PROXY_PORT}), 30)
def ask(request):
    with connect() as proxy:
        proxy.sendall(request)
        proxy.shutdown(socket.SHUT_WR)
        return proxy.makefile("rb").read().decode()
"""
    return f"python3 -c {shlex.quote(prelude + source)}"


def ask(machine, *requests):
    return json.loads(machine.ok(python(f"import json; print(json.dumps([ask(r.encode()) for r in {requests!r}]))")))


def both_ways(place):
    return f"GET http://{place}/hello HTTP/1.1\r\n\r\n", f"CONNECT {place} HTTP/1.1\r\n\r\nGET /hello HTTP/1.1\r\n\r\n"


def test_a_port_on_the_machines_loopback_is_out_of_reach_until_listed(serve, idle):
    server, other = serve("127.0.0.1"), serve("127.0.0.1")
    port = server.server_port
    idle.start()
    assert "refused" in idle.fails(f"exec 3<>/dev/tcp/127.0.0.1/{port}")
    hosts = ["127.0.0.1", "localhost", "LocalHost.", "127.1", "2130706433", "0x7f.1", "0177.0.0.1", "[::ffff:7f00:1]"]
    for answer in ask(idle, *(request for host in hosts for request in both_ways(f"{host}:{port}"))):
        first, *_, body = answer.splitlines()
        assert first == f"HTTP/1.1 403 {body}"
        assert "a loopback address and is not listed in sandbox.allow_private" in body
    assert server.connections == 0
    assert f"Session s1 was refused a connection: localhost:{port}" in idle.errors.read_text()
    idle.kill()
    idle.start("--allow-private", server.place)
    for answer in ask(idle, *both_ways(server.place), *both_ways(f"localhost:{port}")):
        assert answer.endswith("\r\n\r\nhello\n")
    assert all(answer.startswith("HTTP/1.1 403") for answer in ask(idle, *both_ways(other.place)))
    assert other.connections == 0


def test_allow_hosts_narrows_before_any_lookup(serve, idle):
    server = serve("127.0.0.1")
    idle.start("--allow-private", server.place, "--allow-host", "localhost")
    assert all(answer.endswith("hello\n") for answer in ask(idle, *both_ways(f"localhost:{server.server_port}")))
    # A lookup of the second name would end in a 502.
    for answer in ask(idle, *both_ways(server.place), *both_ways(f"secret.invalid:{server.server_port}")):
        assert answer.startswith("HTTP/1.1 403")
        assert "is not listed in sandbox.allow_hosts" in answer
    assert server.connections == 2


def test_network_none_lets_nothing_through(serve, idle):
    idle.start("--network", "none", "--allow-private", (server := serve()).place)
    assert "proxy" not in idle.ok("env").lower()
    assert "no network" in idle.ok(f"curl -s -x http://127.0.0.1:{PROXY_PORT} http://{server.place}/")
    assert not server.connections


@pytest.mark.parametrize("kind", ["host"])
def test_host_is_given_no_proxy(machine):
    assert machine.ok("echo ${http_proxy-none} ${HTTPS_PROXY-none}") == "none none\n"


def test_a_sessions_own_server_is_reached_without_the_proxy(serve, machine):
    machine.ok("echo ours > page; python3 -m http.server --bind 127.0.0.1 8000 &")
    machine.ok("until (exec 3<>/dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done")
    assert machine.ok("curl -sS http://localhost:8000/page http://127.0.0.1:8000/page") == "ours\nours\n"


def test_large_bodies_pass_both_ways_unchanged(serve, idle):
    server, data = serve(), random.randbytes(5_000_000)
    (server.folder / "large").write_bytes(data)
    idle.start("--allow-private", HOST)
    for options in ("", "--proxytunnel", "-H 'Transfer-Encoding: chunked'"):
        idle.ok(f"curl -fsS {'' if 'chunked' in options else options} -o large {server.url}/large")
        assert idle.ok(f"curl -fsS {options} --data-binary @large {server.url}") == sha256(data).hexdigest()


def test_a_kept_alive_connection_serves_one_checked_request(serve, idle):
    server, other = serve(), serve()
    idle.start("--allow-private", server.place)
    first = f"GET {server.url}/hello HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: Basic eA==\r\n\r\n"
    [answer] = ask(idle, first + both_ways(other.place)[0])
    assert answer.endswith("Connection: close\r\n\r\nhello\n")
    [(path, headers)] = server.seen
    assert (path, headers.get_all("Host"), headers["Proxy-Authorization"]) == ("/hello", [server.place], None)
    assert idle.ok(f"curl -sS {server.url}/hello {other.url}/hello").startswith("hello\nNightdesk sandbox: ")
    assert (len(server.seen), other.connections) == (2, 0)


def test_junk_gets_its_cause_and_disturbs_nothing(serve, idle):
    server = serve()
    get = f"GET {server.url}/hello HTTP/1.1\r\n"
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        port = closed.getsockname()[1]
        idle.start("--allow-private", HOST)
        assert "502 Nightdesk sandbox: can't reach" in ask(idle, f"CONNECT {HOST}:{port} HTTP/1.1\r\n\r\n")[0]
    junk = [
        *("\x16\x03\x01\xff\r\n\r\n", "\r\n\r\n", "GET /hello HTTP/1.1\r\n\r\n", f"CONNECT {HOST} HTTP/1.1\r\n\r\n"),
        *(both_ways(place)[1] for place in (f"{HOST}:99999", "a..b:80", f"user@{server.place}", "[::1%lo]:80")),
        *(get + "A: b\nC: d\r\n\r\n", get + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"),
    ]
    assert all(answer.startswith("HTTP/1.1 400") for answer in ask(idle, *junk))
    assert idle.ok(python(f"print(ask({get.encode()} + b'A' * 10**6))")).startswith("HTTP/1.1 431")
    assert ask(idle, "", get) == ["", ""]
    assert server.connections == 0
    assert idle.ok(f"curl -sS {server.url}/hello") == "hello\n"


def test_a_sandbox_at_its_limit_waits_and_holds_up_no_other(serve, idle):
    server = serve()
    idle.start("--allow-private", server.place)
    job = idle.submit(
        python(f"""
import os, time
*held, extra = [connect() for _ in range({CONNECTIONS} + 1)]
extra.sendall(b"GET {server.url}/hello?extra HTTP/1.1\\r\\n\\r\\n")
print("full", flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
held[0].close()
print(extra.recv(12).decode())
""")
    )
    idle.until_printed(job, "full")
    assert idle.ok(f"curl -sS {server.url}/hello", "s2") == "hello\n"
    assert [path for path, _ in server.seen] == ["/hello"]
    idle.ok("touch go")
    assert idle.result(job).output == "full\nHTTP/1.1 200\n"


def test_a_restart_restores_each_proxy_with_no_new_job_and_public_stays_public(serve, idle):
    server = serve()
    idle.start("--allow-private", server.place)
    fetch = f"curl -sS {server.url}/hello"
    for session in ("team", "turned"):
        assert idle.ok(fetch, session) == "hello\n"
    for session in ("public", "turned"):
        assert "does not apply to public sessions" in idle.ok(fetch, session, public=True)
    later = f"(until [ -e go ]; do sleep 0.02; done; until {fetch} > draft; do sleep 0.05; done; mv draft got) &"
    for session in ("team", "public", "turned"):
        idle.ok(later, session, public=session != "team")
    idle.kill()
    for session in ("team", "public", "turned"):
        (idle.workspace(session) / "go").touch()
    idle.start("--allow-private", server.place)
    for session, expected in {"team": "hello", "public": "public sessions", "turned": "public sessions"}.items():
        eventually((got := idle.workspace(session) / "got").exists)
        assert expected in got.read_text()


def test_jobs_run_when_the_proxy_cannot_listen(serve, machine):
    squat = f"python3 -m http.server --bind 127.0.0.1 {PROXY_PORT}"
    machine.ok(f"until {squat}; do sleep 0.05; done &")
    machine.ok(f"(until curl -fs 127.0.0.1:{PROXY_PORT}; do sleep 0.05; done; touch taken) &")
    machine.kill()
    eventually((machine.workspace() / "taken").exists)
    machine.start()
    assert machine.ok("echo ran") == "ran\n"
    assert machine.errors.read_text().count("Session s1 has no network") == 1
    machine.ok(Release())
    assert ask(machine, "\r\n\r\n")[0].startswith("HTTP/1.1 400")


def publish(site, url):
    """A wheel, an npm package and a git repository."""
    with zipfile.ZipFile(site / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "def main(): print('from pip')")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    (site / "simple" / "tiny").mkdir(parents=True)
    (site / "simple" / "tiny" / "index.html").write_text('<!DOCTYPE html><a href="/tiny-1.0-py3-none-any.whl">1</a>')

    package = {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(site / "tiny.tgz", "w:gz") as archive:
        for name, text in {"package.json": json.dumps(package), "index.js": "console.log('from npm')"}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    versions = {"1.0.0": package | {"dist": {"tarball": f"{url}/tiny.tgz"}}}
    (site / "tiny").write_text(json.dumps({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions}))

    git = "git -C repo -c user.name=member-1 -c user.email=member-1@example.com -c commit.gpgsign=false"
    script = f"git init -q repo; echo from git > repo/file; {git} add .; {git} commit -qm One; {git} update-server-info"
    subprocess.run(["sh", "-ec", script], cwd=site, check=True)


@pytest.mark.long
def test_pip_npm_and_git_work_over_https(serve, idle, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run(
        [*request.split(), "-addext", "subjectAltName=DNS:localhost"], cwd=tmp_path, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server = serve("localhost", tls)
    publish(server.folder, server.url)
    idle.start("--allow-private", server.place)
    if idle.do("python3 -m pip --version && command -v npm").exit_code:
        pytest.skip("the sandbox has no pip or no npm: apt install python3-pip npm")
    idle.ok(Write("cert", (tmp_path / "cert").read_text()))
    for command in (
        f"python3 -m pip install --retries 0 --disable-pip-version-check --cert cert -i {server.url}/simple tiny",
        f"npm install --fetch-retries 0 --no-audit --no-update-notifier --cafile cert --registry {server.url} tiny",
        f"GIT_SSL_CAINFO=$PWD/cert git clone {server.url}/repo/.git",
    ):
        idle.ok(f"unset no_proxy NO_PROXY; {command}")  # so that localhost is the machine's
    assert idle.ok("tiny; node -e 'require(\"tiny\")'; cat repo/file") == "from pip\nfrom npm\nfrom git\n"
