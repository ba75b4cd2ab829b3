"""A stand-in for GitHub, at an Enterprise address: the REST API, signed webhooks, and git over smart HTTP.

with GitHubServer(tmp_path / "github", files={"app.py": "..."}) as github:
    (data / "nightdesk.toml").write_text(github.settings())
    ...
    github.hook_url = f"{service.url}/hooks/github"
    github.review_comment(github.pulls()[0]["number"], "Rename this")
"""

import base64
import hashlib
import hmac
import json
import re
import time
import uuid
import zlib
from collections import defaultdict
from itertools import chain

import jwt

from tests.support.services.forge_server import ForgeServer, RefusalError, later, now, one, toml

ME = "nightdesk"
APP_ID = 7


def user(login):
    return {"login": login, "id": zlib.crc32(login.encode()), "type": "Bot" if login.endswith("[bot]") else "User"}


class GitHubServer(ForgeServer):
    git_user = "x-access-token"

    internal = False  # private, and yet read by a whole enterprise

    def __init__(self, folder, repository="acme/shop", *, files=None, private=True, app_key=None, tls=None):
        """`app_key` is an App's public key, and makes us that App."""
        self.private, self.app_key, self.me = private, app_key, f"{ME}[bot]" if app_key else ME
        self.permissions = {"member-1": "admin", "member-2": "write", "reviewer": "write"}
        self.issues, self.runs, self.jobs, self.checks, self.statuses, self.logs = [], [], [], [], [], {}
        self._talk, self._inline, self._reviews, self._events = (defaultdict(list) for _ in range(4))
        self._pulls, self._posts = {}, []
        self.outside = set()  # the collaborators who are not in the organisation
        super().__init__(folder, repository, files, tls)

    def settings(self, *, hooks=True, poll_seconds=0.3, **policy):
        """The part of nightdesk.toml for this server. `policy` is the repository's."""
        section = {"api_url": f"{self.url}/api/v3", "poll_seconds": poll_seconds}
        section |= {"app_id": APP_ID} if self.app_key else {"token": self.token}
        section |= {"webhook_secret": self.secret} if hooks else {}
        return toml({"github": section, f'github.repositories."{self.repository}"': policy})

    # What a test can see

    def pulls(self):
        return [self.pull(number) for number in list(self._pulls)]

    def pull(self, number):
        issue, own = one(self.issues, number=number), self._pulls[number]
        head = {"ref": own["branch"], "sha": own["sha"] or self.head(own["branch"]), "repo": own["from"]}
        fields = {"head": head, "base": {"ref": own["base"], "repo": self._repo()}, "merged": own["merged"]}
        return {name: value for name, value in issue.items() if name != "pull_request"} | fields

    def comments(self, number, by=None):
        """Ours, unless `by` says whose, oldest first. An inline one has `path`, and a reply `in_reply_to_id`."""
        both = sorted(self._talk[number] + self._inline[number], key=lambda comment: comment["id"])
        return [comment for comment in both if comment["user"]["login"] == (by or self.me)]

    def closed_by(self, text):
        """What a description or a commit message closes once it is merged.

        https://github.com/github/docs/blob/main/content/issues/tracking-your-work-with-issues/using-issues/linking-a-pull-request-to-an-issue.md
        """
        issue = r"(?:[\w.-]+/[\w.-]+)?#\d+|GH-\d+|https?://\S+/(?:issues|pull)/\d+"
        return re.findall(rf"(?i)\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):?\s+({issue})", text)

    # What people and CI do

    def send(self, event, payload, hook=True, by="member-1"):
        if hook and self.hook_url:
            body = json.dumps({"repository": self._repo(), "sender": user(by)} | payload).encode()
            response = self.post_hook(body, self.signed(event, body))
            assert response.is_success, response.text

    def signed(self, event, body):
        signature = "sha256=" + hmac.new(self.secret.encode(), body, "sha256").hexdigest()
        delivery = {"X-GitHub-Event": event, "X-GitHub-Delivery": str(uuid.uuid4())}
        return delivery | {"X-Hub-Signature-256": signature, "Content-Type": "application/json"}

    def open_issue(self, title, body="", *, by="member-1", hook=True, at=None):
        with self.lock:
            number = len(self.issues) + 1
            issue = self._written(body, by, at) | {"number": number, "title": title, "state": "open", "closed_at": None}
            issue |= {"labels": [], "repository_url": self._repo()["url"], "node_id": f"node-{number}"}
            self.issues.append(issue | {"assignees": [], "html_url": f"{self.url}/{self.repository}/issues/{number}"})
        self.send("issues", {"action": "opened", "issue": self.issues[number - 1]}, hook, by)
        return number

    def open_pull(self, branch, title="A change", body="", *, base="main", by="member-1", fork=False, hook=True):
        with self.lock:
            number = self.open_issue(title, body, by=by, hook=False)
            self.issues[-1] |= {"pull_request": {}, "html_url": f"{self.url}/{self.repository}/pull/{number}"}
            origin, sha = ({"id": 2}, hashlib.sha1(b"%d" % number).hexdigest()) if fork else (self._repo(), None)
            self._pulls[number] = {"branch": branch, "base": base, "from": origin, "sha": sha, "merged": False}
            if not fork:
                self.git("symbolic-ref", f"refs/pull/{number}/head", f"refs/heads/{branch}")
        self.send("pull_request", {"action": "opened", "pull_request": self.pull(number)}, hook, by)
        return number

    def comment(self, number, body, *, by="member-1", hook=True, at=None):
        self._talk[number].append(comment := self._written(body, by, at))
        self.send("issue_comment", {"action": "created", "issue": self._touch(number), "comment": comment}, hook, by)
        return comment

    def edit(self, number, comment, body, *, by="member-1", hook=True):
        changes = {"body": {"from": comment["body"]}}
        comment |= {"body": body, "updated_at": later(comment["updated_at"])}
        payload = {"action": "edited", "issue": self._touch(number), "comment": comment, "changes": changes}
        self.send("issue_comment", payload, hook, by)

    def edit_issue(self, number, body, *, by="member-1", hook=True):
        issue = one(self.issues, number=number)
        changes = {"body": {"from": issue["body"]}}
        issue |= {"body": body, "updated_at": later(issue["updated_at"])}
        self.send("issues", {"action": "edited", "issue": issue, "changes": changes}, hook, by)

    def delete(self, number, comment=None, *, hook=True):
        """A comment, or else the whole issue. Nothing that a poll lists is touched."""
        issue = one(self.issues, number=number)
        if comment:
            self._talk[number].remove(comment)
            self.send("issue_comment", {"action": "deleted", "issue": issue, "comment": comment}, hook)
        else:
            self.issues[number - 1] = {"number": None, "updated_at": ""}
            self._talk.pop(number, None)
            self.send("issues", {"action": "deleted", "issue": issue}, hook)

    def assign(self, number, to=ME, *, by="member-1", hook=True):
        event = {"event": "assigned", "actor": user(to), "assignee": user(to), "assigner": user(by)}
        self._events[number].append(event | {"created_at": now()})
        (issue := self._touch(number))["assignees"].append(user(to))
        self.send("issues", {"action": "assigned", "issue": issue, "assignee": user(to)}, hook, by)

    def review(self, number, state="approved", body=None, *, by="reviewer", hook=True):
        review = {"id": next(self.ids), "user": user(by), "body": body, "state": state, "submitted_at": now()}
        self._reviews[number].append(review | {"state": state.upper(), "body": body or ""})
        self._touch(number)
        payload = {"action": "submitted", "review": review, "pull_request": self.pull(number)}
        self.send("pull_request_review", payload, hook, by)

    def review_comment(self, number, body, *, path="README.md", line=1, by="reviewer", reply_to=None, hook=True):
        """An inline comment, with the empty review that GitHub wraps it in."""
        comment = self._written(body, by) | {"path": path, "line": line}
        self._inline[number].append(comment | {"in_reply_to_id": reply_to} if reply_to else comment)
        payload = {"action": "created", "comment": self._inline[number][-1], "pull_request": self.pull(number)}
        self.review(number, "commented", by=by, hook=hook)
        self.send("pull_request_review_comment", payload, hook, by)
        return payload["comment"]

    def ci_failure(self, on, log="FAILED test_total\n", **options):
        return self.ci(on, "failure", log, **options)

    def ci_success(self, on, **options):
        return self.ci(on, "success", "All passed\n", **options)

    def ci(self, on, conclusion, log, *, workflow="build", rerun=None, hook=True, steps=()):
        """All four events of an Actions run on the head of a branch or a pull request's number. Returns its id."""
        head = self.pull(on)["head"] if isinstance(on, int) else {"ref": on, "sha": self.head(on), "repo": self._repo()}
        pulls = [pull for pull in self.pulls() if pull["head"] == head and pull["state"] == "open"]
        pulls = pulls if head["repo"]["id"] == 1 else []  # GitHub lists none for a fork
        run_id, job_id = rerun or next(self.ids), next(self.ids)
        attempt = one(self.runs, id=rerun)["run_attempt"] + 1 if rerun else 1
        link = f"{self.url}/{self.repository}/actions/runs/{run_id}"
        ended = {"status": "completed", "conclusion": conclusion, "head_sha": head["sha"], "html_url": link}
        ended |= {"head_branch": head["ref"], "run_attempt": attempt, "completed_at": now(), "updated_at": now()}
        job = ended | {"id": job_id, "run_id": run_id, "name": "tests", "workflow_name": workflow.title()}
        job["steps"] = list(steps)
        suite = ended | {"id": next(self.ids), "app": {"slug": "github-actions"}, "pull_requests": pulls}
        check = suite | {"id": job_id, "name": "tests", "check_suite": suite}
        run = ended | {"id": run_id, "name": workflow.title(), "path": f".github/workflows/{workflow}.yml"}
        run |= {"pull_requests": pulls, "repository": self._repo(), "head_repository": head["repo"]}
        with self.lock:
            self.logs[job_id] = re.sub(r"(?m)^(?!2030-|\Z)", "2030-01-01T00:00:00.0000000Z ", log)
            self.jobs = [each for each in self.jobs if each["run_id"] != run_id] + [job]
            self.runs = [run] + [each for each in self.runs if each["id"] != run_id]
            self.checks.append(check)
        for event, data in {"check_run": check, "workflow_job": job, "check_suite": suite, "workflow_run": run}.items():
            self.send(event, {"action": "completed", event: data}, hook)
        return str(run_id)

    def other_check(self, branch, conclusion, summary, *, hook=True):
        check = {"id": next(self.ids), "name": "lint", "head_sha": self.head(branch), "conclusion": conclusion}
        check |= {"completed_at": now(), "html_url": f"{self.url}/checks", "app": {"slug": "other-ci"}}
        self.checks.append(check | {"output": {"title": "Lint", "summary": summary}, "pull_requests": []})
        payload = {"action": "completed", "check_run": self.checks[-1] | {"check_suite": {"head_branch": branch}}}
        self.send("check_run", payload, hook)

    def status(self, branch, state, *, hook=True):
        status = {"id": next(self.ids), "sha": self.head(branch), "context": "other-ci", "state": state}
        self.statuses.append(status | {"created_at": now(), "target_url": f"{self.url}/builds/1"})
        branches = [{"name": branch, "commit": {"sha": status["sha"]}}]
        self.send("status", self.statuses[-1] | {"branches": branches}, hook)

    def merge(self, number, *, by="reviewer", hook=True):
        """The base takes the branch's files, in a merge commit."""
        own = self._pulls[number]
        base, head = self.head(own["base"]), self.head(own["branch"])
        merged = self.git("commit-tree", f"{head}^{{tree}}", "-p", base, "-p", head, "-m", f"Merge {own['branch']}")
        self.git("update-ref", f"refs/heads/{own['base']}", merged)
        own["merged"] = True
        self.close(number, by=by, hook=hook)

    def close(self, number, *, by="reviewer", hook=True):
        self._touch(number).update(state="closed", closed_at=now())
        self.send("pull_request", {"action": "closed", "pull_request": self.pull(number)}, hook, by)

    def _written(self, body, by, at=None):
        at = at or now()
        return {"id": next(self.ids), "user": user(by), "body": body, "created_at": at, "updated_at": at}

    def _touch(self, number):
        (issue := one(self.issues, number=number))["updated_at"] = now()
        return issue

    def _repo(self):
        fields = {"id": 1, "full_name": self.name, "private": self.private, "default_branch": "main"}
        fields["visibility"] = "internal" if self.internal else "private" if self.private else "public"
        fields |= {"owner": {"login": self.name.partition("/")[0]}, "html_url": f"{self.url}/{self.name}"}
        fields["url"] = f"{self.url}/api/v3/repos/{self.name}"
        return fields | {"clone_url": f"{self.url}/{self.name}.git"}

    # The API

    def authenticate(self, request):
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        if request.path.startswith("/downloads/"):
            return
        if self.app_key and (request.path.startswith("/api/v3/app") or request.path.endswith("/installation")):
            try:
                jwt.decode(credential, self.app_key, ["RS256"], issuer=str(APP_ID))
            except jwt.InvalidTokenError:
                raise RefusalError(401, "A JSON web token could not be decoded") from None
        elif scheme.lower() not in ("token", "bearer") or credential not in self.tokens:
            raise RefusalError(401, "Bad credentials")

    def answer(self, request):
        status, body, headers = super().answer(request)
        if request.method != "GET" or status != 200 or isinstance(body, bytes):
            return status, body, headers
        tag = f'"{zlib.crc32(json.dumps(body).encode())}"'
        return (304, b"", {}) if request.headers.get("if-none-match") == tag else (200, body, headers | {"ETag": tag})

    def moved(self, request):
        """https://github.com/github/docs/blob/main/content/rest/using-the-rest-api/best-practices-for-using-the-rest-api.md"""
        if re.match(rf"/api/v3/repos/{self.repository}(/|$)", request.path):
            status = 301 if request.method == "GET" else 307
            return self.redirect(status, request, f"/repos/{self.repository}", "/repositories/1")
        return None

    def routes(self):
        at, page = f"/api/v3/(?:repos/(?i:{self.name})|repositories/1)", self.page

        def of(items, ref, field):
            return [item for item in items if item[field] == (self.head(ref) or ref)]

        return [
            ("GET", "/api/v3/user", lambda r: user(ME)),
            ("GET", "/api/v3/app", lambda r: {"id": APP_ID, "slug": ME}),
            ("POST", "/api/v3/app/installations/5/access_tokens", self._new_token),
            ("GET", f"{at}/installation", lambda r: {"id": 5}),
            ("GET", at, lambda r: self._repo()),
            ("GET", f"{at}/collaborators", self._list_collaborators),
            (
                "GET",
                f"{at}/collaborators/(.+)/permission",
                lambda r, x: {"permission": self.permissions.get(x, "read")},
            ),
            ("GET", "/api/v3/users/(.+)", lambda r, x: user(x) | {"html_url": f"https://github.example/{x}"}),
            ("GET", "/api/v3/search/issues", self._search),
            ("POST", "/api/graphql", self._mutate),
            ("GET", f"{at}/branches/(.+)", self.branch),
            ("GET", f"{at}/labels", lambda r: page(r, [{"name": name} for name in self.labels])),
            ("GET", f"{at}/git/ref/(.+)", self._ref),
            ("POST", f"{at}/git/(blobs|trees|commits|refs)", self._post_object),
            ("GET", f"{at}/issues", self._list_issues),
            ("POST", f"{at}/issues", self._post_issue),
            ("PATCH", rf"{at}/(issues|pulls)/(\d+)", self._patch),
            ("POST", rf"{at}/issues/(\d+)/labels", self._post_labels),
            ("GET", rf"{at}/pulls/(\d+)/files", self._list_files),
            ("POST", rf"{at}/pulls/(\d+)/reviews", self._post_review),
            ("POST", rf"{at}/pulls/(\d+)/requested_reviewers", self._post_reviewers),
            ("POST", rf"{at}/actions/runs/(\d+)/rerun-failed-jobs", self._rerun),
            ("GET", rf"{at}/issues/(\d+)", lambda r, n: one(self.issues, number=n)),
            ("GET", rf"{at}/issues/(\d+)/comments", lambda r, n: page(r, self._talk[n])),
            ("GET", rf"{at}/issues/comments/(\d+)", lambda r, n: one(chain(*self._talk.values()), id=n)),
            ("GET", rf"{at}/pulls/comments/(\d+)", lambda r, n: one(chain(*self._inline.values()), id=n)),
            ("GET", rf"{at}/issues/(\d+)/events", lambda r, n: page(r, self._events[n])),
            ("POST", rf"{at}/issues/(\d+)/comments", self._post_comment),
            ("GET", f"{at}/pulls", self._list_pulls),
            ("POST", f"{at}/pulls", self._post_pull),
            ("GET", rf"{at}/pulls/(\d+)", self._get_pull),
            ("GET", rf"{at}/pulls/(\d+)/comments", lambda r, n: page(r, self._inline[n])),
            ("GET", rf"{at}/pulls/(\d+)/reviews", lambda r, n: page(r, self._reviews[n])),
            ("POST", rf"{at}/pulls/(\d+)/comments/(\d+)/replies", self._post_reply),
            ("GET", f"{at}/actions/runs", self._list_runs),
            ("GET", rf"{at}/actions/runs/(\d+)", lambda r, n: one(self.runs, id=n)),
            ("GET", rf"{at}/actions/runs/(\d+)/jobs", lambda r, n: page(r, [one(self.jobs, run_id=n)], "jobs")),
            ("GET", rf"{at}/actions/jobs/(\d+)/logs", lambda r, n: (302, b"", {"Location": f"/downloads/{n}"})),
            ("GET", r"/downloads/(\d+)", lambda r, n: self.logs[n].encode("utf-8-sig")),
            ("GET", rf"{at}/check-runs/(\d+)", lambda r, n: one(self.checks, id=n)),
            ("GET", f"{at}/commits/(.+)/check-runs", lambda r, x: {"check_runs": of(self.checks, x, "head_sha")}),
            (
                "GET",
                f"{at}/commits/(.+)/status",
                lambda r, x: {"sha": self.head(x) or x, "statuses": of(self.statuses, x, "sha")},
            ),
        ]

    def _list_collaborators(self, request):
        """https://docs.github.com/en/enterprise-server@3.16/rest/collaborators/collaborators"""
        names = self.outside if request.query.get("affiliation") == "outside" else {*self.outside, *self.permissions}
        rights = {name: {"pull": True, "push": self.permissions.get(name) in ("write", "admin")} for name in names}
        return self.page(request, [user(name) | {"permissions": rights[name]} for name in sorted(names)])

    def _new_token(self, request):
        if set(request.json.get("repositories", ())) - {self.name.partition("/")[2]}:
            raise RefusalError(422, "There is at least one repository that does not exist or is not accessible")
        self.tokens.add(token := f"installation-token-{next(self.ids)}")
        return {"token": token}

    def _list_pulls(self, request):
        owner, _, branch = request.query.get("head", "").partition(":")
        if owner not in ("", self.name.partition("/")[0]):
            return []
        found = [pull for pull in self.pulls() if pull["state"] == "open" and branch in ("", pull["head"]["ref"])]
        return self.page(request, found)

    def _list_runs(self, request):
        found = [run for run in self.runs if request.query.get("head_sha") in (None, run["head_sha"])]
        return self.page(request, found, "workflow_runs")

    def _content(self, request):
        """The body of what is being created, within GitHub's limits on size and rate."""
        self._posts = [at for at in self._posts if at > time.time() - 60]
        if len(self._posts) >= 80:
            raise RefusalError(403, "You have exceeded a secondary rate limit", {"Retry-After": 60})
        if len(body := request.json["body"]) > 65_536:
            raise RefusalError(422, "Body is too long (maximum is 65536 characters)")
        self._posts.append(time.time())
        return body

    def _post_comment(self, request, number):
        one(self.issues, number=number)
        return self.comment(number, self._content(request), by=self.me, hook=False)

    def _post_reply(self, request, number, root):
        path = one(self._inline[number], id=root, in_reply_to_id=None)["path"]  # replies to replies are refused
        return self.review_comment(number, self._content(request), path=path, by=self.me, reply_to=root, hook=False)

    def _post_pull(self, request):
        data = request.json
        if not self.head(data["head"]) or not self.head(data["base"]) or not 0 < len(data["title"]) <= 256:
            raise RefusalError(422, "Validation Failed")
        if any(pull["head"]["ref"] == data["head"] and pull["state"] == "open" for pull in self.pulls()):
            raise RefusalError(422, "A pull request already exists")
        body = self._content(request)
        number = self.open_pull(data["head"], data["title"], body, base=data["base"], by=self.me, hook=False)
        self.issues[number - 1]["draft"] = data.get("draft", False)
        return self.pull(number)

    def _get_pull(self, request, number):
        if not (own := self._pulls.get(number)):
            raise RefusalError(404, "Not Found")
        known = not own["sha"] and self.head(own["branch"])
        return self.pull(number) | {"mergeable": not self.conflicts(own["branch"], own["base"]) if known else None}

    def _list_issues(self, request):
        query = {"state": "open", "since": ""} | request.query
        found = [issue for issue in self.issues if issue["number"] and issue["updated_at"] >= query["since"]]
        found = [issue for issue in found if query["state"] in ("all", issue["state"])]
        return self.page(request, [issue for issue in found if query.get("creator") in (None, issue["user"]["login"])])

    def _search(self, request):
        """Each `repo:` widens a search, and what is in quotes is only words."""
        words = re.findall('"([^"]*)"', request.query["q"])
        terms = set(re.sub('"[^"]*"', "", request.query["q"]).split())
        if not terms & {"is:issue", "is:pull-request"}:
            raise RefusalError(422, "Query must include 'is:issue' or 'is:pull-request'")
        assert {term for term in terms if not term.startswith("is:")} == {f"repo:{self.name}"}
        found = [each for each in self.issues if each["number"] and ("pull_request" in each) != ("is:issue" in terms)]
        found = [each for each in found if terms & {"is:open", "is:closed"} <= {f"is:{each['state']}"}]
        found = [each for each in found if all(w.lower() in f"{each['title']} {each['body']}".lower() for w in words)]
        return self.page(request, found, "items")

    def _post_issue(self, request):
        if not 0 < len(request.json["title"]) <= 256:
            raise RefusalError(422, "Validation Failed")
        return self.issues[self.open_issue(request.json["title"], self._content(request), by=self.me, hook=False) - 1]

    def _patch(self, request, kind, number):
        """It passes over `draft`, as over any field that it doesn't know."""
        self._touch(number).update({name: request.json[name] for name in ("title", "body") if name in request.json})
        return self.pull(number) if kind == "pulls" else self._touch(number)

    def _mutate(self, request):
        act = re.search(r"\{ (\w+)\(input: \{pullRequestId: \$id", request.json["query"])[1]
        draft = {"convertPullRequestToDraft": True, "markPullRequestReadyForReview": False}[act]
        one(self.issues, node_id=request.json["variables"]["id"])["draft"] = draft
        return 200, {"data": {act: {"clientMutationId": None}}}, {}

    def _post_labels(self, request, number):
        """It makes any label that it lacks."""
        self.labels += [name for name in request.json["labels"] if name not in self.labels]
        (labels := self._touch(number)["labels"]).extend({"name": name} for name in request.json["labels"])
        return 200, labels, {}

    def _post_reviewers(self, request, number):
        if set(request.json["reviewers"]) - set(self.permissions):
            raise RefusalError(422, "Reviews may only be requested from collaborators.")
        self._touch(number).setdefault("requested_reviewers", []).extend(map(user, request.json["reviewers"]))
        return self.pull(number)

    def _list_files(self, request, number):
        diffs = self.diffs(self._pulls[number]["branch"], self._pulls[number]["base"])
        return self.page(request, [{"filename": name, "patch": patch} for name, patch in diffs.items()])

    def _post_review(self, request, number):
        data, own = request.json, self._pulls[number]
        assert data["event"] == "COMMENT"
        if not data["body"]:
            raise RefusalError(422, "Body is required for a comment")
        if not all(
            self.is_in_diff(own["branch"], own["base"], each["path"], each["line"]) for each in data["comments"]
        ):
            raise RefusalError(422, "Line could not be resolved")
        self.review(number, "commented", self._content(request), by=self.me, hook=False)
        for each in data["comments"]:
            self._inline[number].append(self._written(each["body"], self.me) | {k: each[k] for k in ("path", "line")})
        return 200, self._reviews[number][-1], {}

    def _rerun(self, request, run):
        if one(self.runs, id=run)["conclusion"] == "success":
            raise RefusalError(403, "This workflow run cannot be retried")
        self.reruns.append(str(run))
        return {}

    def _ref(self, request, name):
        if not (commit := self.git("rev-parse", "--verify", "--quiet", f"refs/{name}", check=False)):
            raise RefusalError(404, "Not Found")
        return {"object": {"sha": commit}}

    def _post_object(self, request, kind):
        data = request.json
        if kind == "blobs":
            (self.root / "blob").write_bytes(content := base64.b64decode(data["content"]))
            self.uploads[blob := self.git("hash-object", "-w", self.root / "blob")] = content
            return {"sha": blob}
        if kind == "trees":
            return {
                "sha": self.git(
                    "mktree", stdin="".join("{mode} {type} {sha}\t{path}\n".format(**e) for e in data["tree"])
                )
            }
        if kind == "commits":
            return {"sha": self.git("commit-tree", data["tree"], "-m", data["message"])}
        if not re.fullmatch("refs/.+/.+", data["ref"]) or self.git("for-each-ref", data["ref"]):
            raise RefusalError(422, "Reference already exists, or its name is invalid")
        self.git("update-ref", data["ref"], data["sha"])
        return {"ref": data["ref"]}
