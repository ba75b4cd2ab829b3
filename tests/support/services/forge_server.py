"""What the stand-ins for GitHub and GitLab share: a loopback server with routes, and a real git repository."""

import base64
import itertools
import json
import os
import re
import ssl
import subprocess
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import httpx

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates for each request is slow
GIT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "member-1",
    "GIT_AUTHOR_EMAIL": "member-1@example.com",
    "GIT_COMMITTER_NAME": "member-1",
    "GIT_COMMITTER_EMAIL": "member-1@example.com",
}


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def later(stamp):
    """A time from now on that is after this one, though stamps have only seconds."""
    return max(now(), (datetime.fromisoformat(stamp) + timedelta(seconds=1)).strftime("%Y-%m-%dT%H:%M:%SZ"))


def toml(tables):
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for name, table in tables.items()
    )


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class RefusalError(Exception):
    def __init__(self, status, message, headers=None):
        self.answer = status, {"message": message}, headers or {}


class ForgeServer:
    """One repository. `routes` are (method, pattern, function of the request and the pattern's groups).

    Set `hook_url` and events arrive as webhooks; without it, or with `hook=False`, only polling finds them.
    """

    token, secret, git_user = "forge-token-for-tests", "hook-secret-for-tests", None

    def __init__(self, folder, repository, files, tls=None):
        """`tls` is a file with a key and its certificate."""
        self.repository, self.hook_url = repository, None
        self.name, self.can_push = repository, True  # set `name` to rename or move it
        self.labels, self.protected, self.reruns, self.uploads = ["bug", "Needs QA"], set(), [], {}
        self.requests, self.faults, self.tokens = [], [], {self.token}
        self.ids, self.lock = itertools.count(1001), threading.RLock()
        self.root = Path(folder)
        self.bare = self.root / f"{repository}.git"
        self.bare.mkdir(parents=True)
        self.git("init", "--bare", "--initial-branch=main")
        self.git("config", "http.receivepack", "true")
        self.git("config", "receive.denyNonFastForwards", "true")
        self.git("config", "uploadpack.allowAnySHA1InWant", "true")
        self.commit("main", files or {"README.md": "A project.\n"})
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.forge = self
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def git(self, *arguments, stdin="", check=True):
        env = GIT | {"GIT_DIR": str(self.bare), "GIT_INDEX_FILE": str(self.bare / "scratch-index")}
        done = subprocess.run(["git", *arguments], env=env, input=stdin, capture_output=True, text=True, timeout=30)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def head(self, branch):
        return self.git("rev-parse", "--verify", "--quiet", f"refs/heads/{branch}", check=False) or None

    def branches(self):
        return self.git("for-each-ref", "--format=%(refname:short)", "refs/heads").split()

    def commit(self, branch, files, message="Change files"):
        """Someone's own commit. A new branch starts from main."""
        parent = self.head(branch) or self.head("main")
        self.git("read-tree", parent or "--empty")
        for path, text in files.items():
            blob = self.git("hash-object", "-w", "--stdin", stdin=text)
            self.git("update-index", "--add", "--cacheinfo", f"100644,{blob},{path}")
        made = self.git("commit-tree", self.git("write-tree"), *(["-p", parent] if parent else []), "-m", message)
        self.git("update-ref", f"refs/heads/{branch}", made)
        return made

    def conflicts(self, branch, base):
        merged = self.git("merge-tree", "--write-tree", "--name-only", base, branch, check=False)
        return "\n" in merged

    def diffs(self, branch, base):
        """A pull request's hunks, by file."""
        names = self.git("diff", "--name-only", f"{base}...{branch}").split("\n")
        whole = {name: self.git("diff", f"{base}...{branch}", "--", name) for name in names if name}
        return {name: text[text.find("@@") :] for name, text in whole.items()}

    def is_in_diff(self, branch, base, path, line):
        hunks = re.findall(r"(?m)^@@ \S+ \+(\d+)(?:,(\d+))?", self.diffs(branch, base).get(path, ""))
        return any(0 <= line - int(start) < int(count or 1) for start, count in hunks)

    def branch(self, request, name):
        if not self.head(name := unquote(name)):
            raise RefusalError(404, "Branch not found")
        return {"name": name, "protected": name in self.protected}

    def fail(self, method, pattern, status, message="It failed", headers=None, times=1):
        """The next requests whose path has this pattern are refused. Clear `faults` to end it early."""
        self.faults.append([method, pattern, times, RefusalError(status, message, headers)])

    def asked(self, method, pattern):
        return [each for each in list(self.requests) if each.method == method and re.search(pattern, each.path)]

    def post_hook(self, body, headers):
        return httpx.post(self.hook_url, content=body, headers=headers, timeout=30, trust_env=False, verify=_NO_TLS)

    def page(self, request, items, field=None):
        size, number = min(100, int(request.query.get("per_page", 20))), int(request.query.get("page", 1))
        link = f'<{self.url}{request.path}?{urlencode(request.query | {"page": number + 1})}>; rel="next"'
        shown = items[(number - 1) * size : number * size]
        return 200, {field: shown} if field else shown, {"Link": link} if len(items) > number * size else {}

    def answer(self, request):
        self.requests.append(request)
        try:
            for fault in list(self.faults):
                if fault[0] == request.method and re.search(fault[1], request.path) and fault[2] > 0:
                    fault[2] -= 1
                    raise fault[3]
            if request.path.startswith(f"/{self.name}.git/"):
                return self._serve_git(request)
            if request.path.startswith(f"/{self.repository}.git/"):
                return self.redirect(301, request, f"/{self.repository}.git", f"/{self.name}.git")
            with self.lock:
                self.authenticate(request)
                if self.name != self.repository and (answer := self.moved(request)):
                    return answer
                for method, pattern, function in self.routes():
                    if method == request.method and (found := re.fullmatch(pattern, request.path)):
                        result = function(request, *(int(g) if _is_id(g) else g for g in found.groups()))
                        return result if isinstance(result, tuple) else (201 if method == "POST" else 200, result, {})
            raise RefusalError(404, "Not Found")
        except RefusalError as refusal:
            return refusal.answer

    def redirect(self, status, request, old, new):
        query = f"?{urlencode(request.query)}" if request.query else ""
        return status, {"message": "Moved Permanently"}, {"Location": self.url + request.path.replace(old, new) + query}

    def _serve_git(self, request):
        logins = [base64.b64encode(f"{self.git_user}:{token}".encode()).decode() for token in self.tokens]
        if request.headers.get("authorization") not in [f"Basic {login}" for login in logins]:
            raise RefusalError(401, "Bad credentials", {"WWW-Authenticate": 'Basic realm="git"'})
        if not self.can_push and "git-receive-pack" in (request.query.get("service"), request.path.split("/")[-1]):
            return 403, b"You are not allowed to push code to this project.", {"Content-Type": "text/plain"}
        env = GIT | {
            "GIT_PROJECT_ROOT": str(self.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("git-protocol", ""),
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path.replace(self.name, self.repository),
            "QUERY_STRING": urlencode(request.query),
            "CONTENT_TYPE": request.headers.get("content-type", ""),
            "CONTENT_LENGTH": str(len(request.body)),
            "HTTP_CONTENT_ENCODING": request.headers.get("content-encoding", ""),
        }
        output = subprocess.run(["git", "http-backend"], env=env, input=request.body, capture_output=True, timeout=60)
        head, _, body = output.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), body, headers


class Gateway:
    """Passes requests on to a real forge, so that a test can put itself in `answer`."""

    def __init__(self, target):
        self._http = httpx.Client(base_url=target, trust_env=False, verify=_NO_TLS, timeout=60)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.forge, self.url = self, f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._http.close()

    def answer(self, request):
        headers = {name: request.headers[name] for name in ("authorization", "content-type") if name in request.headers}
        given = self._http.request(
            request.method, request.path, params=request.query, headers=headers, content=request.body
        )
        kept = {name: given.headers[name] for name in ("content-type", "x-total-count") if name in given.headers}
        return given.status_code, given.content, kept


def _is_id(text):
    return text.isdecimal() and len(text) < 20


def one(items, **fields):
    for item in items:
        if all(item.get(name) == value for name, value in fields.items()):
            return item
    raise RefusalError(404, "Not Found")


class _Handler(BaseHTTPRequestHandler):
    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _serve(self):
        url, headers = urlsplit(self.path), {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), headers, self._body())
        status, body, headers = self.server.forge.answer(request)
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"} | headers
        try:
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # the service was stopped in mid-request
            pass

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = _serve  # noqa: N815

    def log_message(self, *_):
        pass
