"""A real Gitea on loopback, and repositories on it in which a test plays the people and CI.

with Gitea() as gitea:
    shop = gitea.repository(files={"app.py": "..."})
    (data / "nightdesk.toml").write_text(shop.settings())
    ...
    shop.send_hooks(f"{service.url}/hooks/gitea")
    shop.comment(shop.open_issue("It is wrong"), "@nightdesk fix it")
"""

import base64
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx

from tests.support.paths import ROOT
from tests.support.programs import free_port, missing
from tests.support.service import client, eventually
from tests.support.services.forge_server import GIT, toml

ME, ADMIN = "nightdesk", "member-1"
WRITERS, OTHERS = (ME, "member-2", "reviewer"), ("passer-by",)
SECRET, PASSWORD = "hook-secret-for-tests", "password-for-tests"
_SETTINGS = """\
RUN_MODE = prod
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
LFS_START_SERVER = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 30000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2$1000$50
[webhook]
ALLOWED_HOST_LIST = loopback
DELIVER_TIMEOUT = 60
[queue]
TYPE = channel
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""


def _program():
    installed = ROOT / "build" / "programs" / "gitea" / "bin" / "gitea"
    found = shutil.which("gitea") or (installed.exists() and installed)
    return found or missing("Gitea is not installed: run `make test-long` with micromamba on PATH")


class Gitea:
    """`member-1` owns the organisation `acme`. Each person has a token, in `tokens`."""

    def __init__(self):
        program, port = _program(), free_port()
        self.folder, self.url = Path(tempfile.mkdtemp(prefix="nightdesk-gitea-")), f"http://127.0.0.1:{port}"
        (self.folder / "app.ini").write_text(_SETTINGS.format(port=port))
        self._as = {"cwd": self.folder, "env": {"PATH": os.environ["PATH"], "HOME": str(self.folder)}}
        if os.geteuid() == 0:  # it refuses to run as root, and another user may not reach the program where it lies
            program = shutil.copy(program, self.folder)
            self._as |= {"user": "nobody"}
            self._as["env"]["USER"] = "nobody"
            for path in (self.folder, self.folder / "app.ini"):
                shutil.chown(path, "nobody")
        command = [program, "--work-path", self.folder, "--config", self.folder / "app.ini"]
        with (self.folder / "log.txt").open("w") as log:
            self.process = subprocess.Popen([*command, "web"], stdout=log, stderr=log, **self._as)
        self._http, self.tokens = client(f"{self.url}/api/v1"), {}
        try:
            eventually(self._answers)
            first = ["--admin", "--username", ADMIN, "--password", PASSWORD, "--email", f"{ADMIN}@example.com"]
            subprocess.run([*command, "admin", "user", "create", *first], check=True, capture_output=True, **self._as)
            self._add_people()
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.close()
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log.txt").read_text()
        try:
            return self._http.get("/version").is_success
        except httpx.TransportError:
            return False

    def _add_people(self):
        for name in (ADMIN, *WRITERS, *OTHERS):
            if name != ADMIN:
                fields = {"email": f"{name}@example.com", "password": PASSWORD, "must_change_password": False}
                self.api("POST", "/admin/users", username=name, full_name=name.title(), **fields)
            scopes = ["write:repository", "write:issue", "read:user", "read:organization"] if name == ME else ["all"]
            made = self._http.post(f"/users/{name}/tokens", json={"name": "t", "scopes": scopes}, auth=(name, PASSWORD))
            self.tokens[name] = made.raise_for_status().json()["sha1"]
        self.api("POST", "/orgs", username="acme")
        units = dict.fromkeys(("repo.code", "repo.issues", "repo.pulls", "repo.actions"), "write")
        team = self.api("POST", "/orgs/acme/teams", name="writers", includes_all_repositories=True, units_map=units)
        for name in WRITERS:
            self.api("PUT", f"/teams/{team['id']}/members/{name}")

    def api(self, method, path, by=ADMIN, /, **data):
        headers = {"Authorization": f"token {self.tokens[by]}"}
        given = {"params": data} if method == "GET" else {"json": data}
        response = self._http.request(method, path, headers=headers, **given)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def repository(self, name="shop", *, files=None, private=True):
        self.api("POST", "/orgs/acme/repos", name=name, private=private, default_branch="main")
        made = Repository(self, f"acme/{name}")
        made.commit("main", files or {"README.md": "A project.\n"})
        return made


class Repository:
    """`git` runs in a clone of the test's own, at `clone`, which pushes as `member-1`."""

    me = ME

    def __init__(self, gitea, repository):
        self.gitea, self.repository, self.url, self.token = gitea, repository, gitea.url, gitea.tokens[ME]
        self.clone = Path(tempfile.mkdtemp(dir=gitea.folder))
        login = base64.b64encode(f"{ADMIN}:{gitea.tokens[ADMIN]}".encode()).decode()
        self.git("init", "--initial-branch=main")
        self.git("remote", "add", "origin", f"{gitea.url}/{repository}.git")
        self.git("config", "http.extraHeader", f"Authorization: Basic {login}")

    def settings(self, *others, hooks=True, poll_seconds=0.5, **policy):
        """The part of nightdesk.toml for this repository and any others on its server. `policy` is each one's."""
        section = {"url": self.url, "token": self.token, "poll_seconds": poll_seconds}
        section |= {"webhook_secret": SECRET} if hooks else {}
        return toml(
            {"gitea": section} | {f'gitea.repositories."{each.repository}"': policy for each in (self, *others)}
        )

    def send_hooks(self, url):
        config = {"url": url, "content_type": "json", "secret": SECRET}
        self.api(
            "POST", "/hooks", type="gitea", active=True, config=config, events=["issues", "pull_request", "status"]
        )

    def api(self, method, path="", by=ADMIN, /, **data):
        return self.gitea.api(method, f"/repos/{self.repository}{path}", by, **data)

    def git(self, *arguments):
        done = subprocess.run(["git", *arguments], env=GIT, cwd=self.clone, capture_output=True, text=True, timeout=60)
        assert not done.returncode, done.stderr
        return done.stdout.strip()

    def head(self, branch):
        """The branch's commit, or None. All branches are fetched, so that `git` sees them as `origin/NAME`."""
        self.git("fetch", "--prune", "origin")
        return self.git("for-each-ref", "--format=%(objectname)", f"refs/remotes/origin/{branch}") or None

    def commit(self, branch, files, message="Change files"):
        """Someone's own commit. A new branch starts from main."""
        if parent := self.head(branch) or self.head("main"):
            self.git("checkout", "--force", "--detach", parent)
        for path, text in files.items():
            (self.clone / path).parent.mkdir(parents=True, exist_ok=True)
            (self.clone / path).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "-m", message)
        self.git("push", "origin", f"HEAD:refs/heads/{branch}")
        made = self.git("rev-parse", "HEAD")
        # Gitea takes note of a push in the background.
        eventually(lambda: not self.api("GET")["empty"])
        return made

    def pulls(self):
        return sorted(self.api("GET", "/pulls", state="all", limit=50), key=lambda pull: pull["number"])

    def pull(self, number):
        return self.api("GET", f"/pulls/{number}")

    def comments(self, number, by=ME):
        """Those at the top of an issue or pull request, oldest first."""
        return [each for each in self.api("GET", f"/issues/{number}/comments") if each["user"]["login"] == by]

    def review_comments(self, number, by=ME):
        reviews = self.api("GET", f"/pulls/{number}/reviews", limit=50)
        found = [each for one in reviews for each in self.api("GET", f"/pulls/{number}/reviews/{one['id']}/comments")]
        return sorted((each for each in found if each["user"]["login"] == by), key=lambda each: each["id"])

    def open_issue(self, title, body="", *, by=ADMIN):
        return self.api("POST", "/issues", by, title=title, body=body)["number"]

    def open_pull(self, branch, title="A change", body="", *, base="main", by=ADMIN):
        return self.api("POST", "/pulls", by, head=branch, base=base, title=title, body=body)["number"]

    def comment(self, number, body, *, by=ADMIN):
        return self.api("POST", f"/issues/{number}/comments", by, body=body)

    def review(self, number, *comments, state="COMMENT", body="", by="reviewer"):
        """Each comment is a path, a line and a text."""
        inline = [{"path": path, "new_position": line, "body": text} for path, line, text in comments]
        return self.api("POST", f"/pulls/{number}/reviews", by, event=state, body=body, comments=inline)

    def reply(self, number, comment, body, *, by="reviewer"):
        """Answer an inline comment from the browser's form, as the API can't. Returns the page as it was before."""
        with client(self.url) as browser:
            form = {"user_name": by, "password": PASSWORD}
            browser.post("/user/login", data=form)
            page = browser.get(f"/{self.repository}/pulls/{number}/files").text
            form = {"_csrf": browser.cookies.get("_csrf", ""), "origin": "diff", "side": "proposed", "content": body}
            form |= {"line": comment["position"], "path": comment["path"], "reply": comment["pull_request_review_id"]}
            form["single_review"] = "true"
            browser.post(f"/{self.repository}/pulls/{number}/files/reviews/comments", data=form).raise_for_status()
            return page

    def status(self, branch, state, description=""):
        fields = {"context": "ci/tests", "description": description, "target_url": "https://ci.example.com/1"}
        self.api("POST", f"/statuses/{self.head(branch)}", state=state, **fields)

    def merge(self, number, *, by="reviewer"):
        eventually(lambda: self.pull(number)["mergeable"])
        self.api("POST", f"/pulls/{number}/merge", by, Do="merge")
