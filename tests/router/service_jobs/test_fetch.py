"""`fetch`, from a real sandbox, against two servers on loopback of which only one is allowed."""

import gzip
import re
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from nightdesk.bench.model import ScriptedModel, call
from nightdesk.router.service_jobs import page, page_text
from nightdesk.shared.db.schema import File
from tests.shared.domain.test_skills import in_store
from tests.support.scripts import acts, done, team
from tests.support.service import Service, environment, on_model

pytestmark = pytest.mark.xdist_group("fetch")

HTML = """<html><head><title>Café</title><style>p {color: red}</style></head><body><script>hidden()</script>
<h1>Menu</h1><p>Read the <a href="prices">prices</a>.</p><table><tr><td>Tea</td><td>2</td></tr></table>"""
LONG = "".join(f"Dòng {number}\n" for number in range(3000))
PAGES = {
    "/docs/menu": ("text/html; charset=iso-8859-1", HTML.encode("latin-1")),
    "/long": ("text/plain", LONG.encode()),
    "/paper": ("application/pdf", b"%PDF-1.7"),
    "/unlabelled": ("application/octet-stream", bytes(range(256))),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path.startswith("/to/"):
            return self.begin(302, Location=unquote(self.path[4:]) or self.path)
        if self.path in PAGES:
            kind, body = PAGES[self.path]
            self.begin(200, **{"Content-Type": kind, "Content-Encoding": "gzip"})
            return self.wfile.write(gzip.compress(body))
        endless = self.path in ("/flood", "/drip")
        self.begin(200 if endless else 404, **{"Content-Type": "text/plain"})
        with suppress(OSError):
            self.wfile.write(b"First words\n")
            for _ in range(1000 if endless else 0):
                self.wfile.write(b"more\n" * (10_000 if self.path == "/flood" else 1))
                time.sleep(0.1 if self.path == "/drip" else 0)
        return None

    def begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def web(tmp_path_factory, sandbox_kind):
    if sandbox_kind == "host":
        pytest.skip("needs bubblewrap")
    with site() as allowed, site() as other, ScriptedModel(None) as model:
        own = {"sandbox__kind": sandbox_kind, "sandbox__network": "internet"}
        own["sandbox__allow_private"] = f'["127.0.0.1:{allowed.server_port}"]'
        with Service(tmp_path_factory.mktemp("fetch") / "data", **on_model(model), **own) as service:
            yield SimpleNamespace(service=service, model=model, allowed=allowed, other=other, url=allowed.url)


def results(web, *moves):
    """Of one session. A move is a URL to fetch, a call, or a function from the last result to a call."""
    seen, thread = [], f"thread-{len(web.model.requests)}"

    def story(request):
        for move in moves:
            made = call("fetch", url=move) if isinstance(move, str) else move(seen[-1]) if callable(move) else move
            seen.append((yield made)[0])
        yield done("Done.")

    web.model.script = team(acts(story))
    web.service.say("Read these", thread)
    assert web.service.hears(thread, seconds=180) == ["Done."]
    return seen


def test_a_page_comes_as_text_and_a_long_one_in_pages_of_one_download(web):
    def read_on(last):
        return call("fetch", url=f"{web.url}/long", offset=int(re.search(r"offset (\d+)\.]$", last)[1]))

    past = call("fetch", url=f"{web.url}/long", offset=10**6)
    menu, *pages, beyond = results(web, f"{web.url}/to//docs/menu#top", f"{web.url}/long", read_on, read_on, past)
    assert menu.startswith(f"[{web.url}/docs/menu: 200 OK, text/html; charset=iso-8859-1]\nCafé\n\nMenu\n")
    assert f"Read the [prices]({web.url}/docs/prices)." in menu
    assert "Tea | 2" in menu
    assert not re.search("hidden|color|<", menu)
    assert all(len(text) < page.PAGE_CHARS + 300 for text in pages)
    assert re.findall(r"Dòng \d+\n", "".join(pages)) == LONG.splitlines(keepends=True)
    assert web.allowed.asked.count("/long") == 1
    assert beyond == f"Error: The page has only {len(LONG)} characters."
    assert not in_store(web.service, lambda tx: tx.count(File, File.name == "body"))


def test_the_network_policy_holds_across_redirects(web):
    secure = web.other.url.replace("http", "https")
    urls = web.other.url, f"{web.url}/to/{web.other.url}", f"{web.url}/to/{secure}"
    *refused, scheme, circle = results(web, *urls, f"{web.url}/to/{secure.replace('https', 'ftp')}", f"{web.url}/to/")
    assert all("not listed in sandbox.allow_private" in result for result in refused), refused
    assert not web.other.asked
    assert re.search('Protocol "ftp" .*disabled', scheme)
    assert "Maximum (10) redirects" in circle


def test_an_address_stays_text(web):
    odd = "/a'b\"$(touch${IFS}~/ran)`id`;{1,2}[1-3]"
    found, file, option, check = results(web, web.url + odd, "file:///notes.txt", "-K x", call("bash", command="ls ~"))
    assert "404 Not Found, text/plain]\nFirst words" in found
    assert [unquote(path) for path in web.allowed.asked if path.startswith("/a")] == [odd]
    assert all("must be an http:// or https:// address" in result for result in (file, option))
    assert "ran" not in check


def test_binary_and_huge_responses_say_what_they_are(web):
    def read_it(last):
        return call("bash", command="cat " + re.search(r"are in (\S+),", last)[1])

    paper, content, unlabelled, flood = results(
        web, f"{web.url}/paper", read_it, *(web.url + p for p in ("/unlabelled", "/flood"))
    )
    assert "This is not text. 8 bytes" in paper
    assert content == "%PDF-1.7"
    assert "This is not text. 256 bytes" in unlabelled
    assert "[Only the start was fetched: it is over the limit of 5 MiB.]\nFirst words" in flood
    assert len(flood) < page.PAGE_CHARS + 300


def test_a_response_that_never_ends_is_cut_off_and_its_start_is_kept(tmp_path):
    with site() as server:
        command = page.download(f"{server.url}/drip", 0, seconds=2).command
        env = {"HOME": str(tmp_path), "PATH": environment()["PATH"]}
        got = page.Download.parse(subprocess.check_output(["sh", "-c", command], env=env, text=True, timeout=60))
    assert got.shortfall.startswith("it had not ended")
    assert next(tmp_path.rglob("body")).read_text().startswith("First words")


@pytest.mark.parametrize(
    ("body", "kind", "text"),
    [
        ('<meta charset="gbk"><p>你好'.encode("gbk"), "text/html", "你好"),
        ("<p>xin chào".encode(), "text/html; charset=nonsense", "xin chào"),
        ("안녕".encode("utf-16"), "text/plain", "안녕"),
        (b'{"a": "<b>"}', "application/json", '{"a": "<b>"}'),
        (b"", "text/html", ""),
        (b"<div>" * 1500 + b"deep", "text/html", "deep"),
        (b'<a href="http://[">odd</a> <a href="x&#1;">link</a>', "text/html", "odd link"),
        (b"<p>form<script>a()</script>\x0cfeed", "text/html", "form feed"),
    ],
    ids=range(8),
)
def test_odd_pages_convert(body, kind, text):
    assert page_text.convert(body, kind, "http://example.com/") == text
