"""A stand-in for GitLab: the REST API, webhooks, and git over smart HTTP.

A place is `#1` for an issue or `!1` for a merge request.
"""

import json
import re
import time
import zlib
from collections import defaultdict
from datetime import datetime
from email import message_from_bytes
from urllib.parse import quote

from tests.support.services.forge_server import ForgeServer, RefusalError, later, now, one, toml

ME, SUPPORT = "nightdesk", "support-bot"
_KINDS = {"issues": "#", "merge_requests": "!"}
# https://github.com/gitlabhq/gitlabhq/blob/master/lib/gitlab/quick_actions/extractor.rb
_QUICK_ACTION = re.compile(r"(?mi)^/(?:close|merge|approve|assign|status)(?: .*)?$")


def user(name):
    return {"id": zlib.crc32(name.encode()), "username": name, "name": name.title()}


class GitLabServer(ForgeServer):
    git_user, me, issues_enabled = "oauth2", ME, True

    def __init__(self, folder, repository="acme/tools/shop", *, files=None, private=True, tls=None):
        self.private, self.levels = private, {"member-1": 40, "member-2": 30, "reviewer": 30, "reader": 20}
        self.places, self.pipelines, self.jobs, self.quick_actions = {}, [], [], []
        self._notes, self._posts = defaultdict(list), []
        self.outside = set()  # the project's own members, who are not in its group
        self.participants, self.mailed = defaultdict(set), []
        super().__init__(folder, repository, files, tls)

    def settings(self, *, hooks=True, poll_seconds=0.3, **policy):
        section = {"url": self.url, "token": self.token, "poll_seconds": poll_seconds}
        section |= {"webhook_secret": self.secret} if hooks else {}
        return toml({"gitlab": section, f'gitlab.repositories."{self.repository}"': policy})

    def pulls(self):
        return [self._shown(place) for place in list(self.places) if place[0] == "!"]

    def comments(self, place):
        """Ours."""
        return [note for note in self._notes[place] if note["author"]["username"] == ME]

    def closed_by(self, text):
        """What a description or a commit message closes once it is merged. Code is not spared.

        https://github.com/gitlabhq/gitlabhq/blob/master/lib/gitlab/closing_issue_extractor.rb
        """
        issue = r"[\w./-]*#\d+|https?://[^\s,]+|[A-Z][A-Z0-9_]+-\d+"
        verb = "(?i:clos(?:e[sd]?|ing)|fix(?:e[sd]|ing)?|resolv(?:e[sd]?|ing)|implement(?:s|ed|ing)?)"
        statements = re.findall(rf"\b{verb}:? +((?:(?:issues? +)?(?:{issue}) *,? *(?:and +)?)+)", text)
        return re.findall(issue, " ".join(statements))

    # What people and CI do

    def open_ticket(self, title, body="", *, hook=True):
        """A customer's mail. Only the API, and not the webhook, gives its address.

        https://github.com/gitlabhq/gitlabhq/blob/master/lib/gitlab/email/handler/service_desk_handler.rb
        """
        fields = {"title": title, "description": body, "confidential": True}
        place = self._open("#", fields | {"service_desk_reply_to": "customer@example.com"}, SUPPORT, hook)
        self.participants[place].add("customer@example.com")
        return place

    def add_email(self, place, address):
        """Nothing but a system note tells of it.

        https://github.com/gitlabhq/gitlabhq/blob/master/doc/user/project/service_desk/external_participants.md
        """
        self.participants[place].add(address)
        self._note(place, f"added {address}", "member-1", system=True)

    def remove_email(self, place, address):
        self.participants[place].remove(address)
        self._note(place, f"removed {address}", "member-1", system=True)

    def send(self, kind, payload, hook=True, by="member-1"):
        if hook and self.hook_url:
            about = {"id": 1, "path_with_namespace": self.name, "web_url": f"{self.url}/{self.repository}"}
            about["visibility_level"] = 0 if self.private else 20
            body = json.dumps({"object_kind": kind, "user": user(by), "project": about} | payload)
            response = self.post_hook(body, {"X-Gitlab-Token": self.secret, "Content-Type": "application/json"})
            assert response.is_success, response.text

    def open_issue(self, title, body="", *, by="member-1", hook=True, at=None, confidential=False):
        return self._open("#", {"title": title, "description": body, "confidential": confidential}, by, hook, at)

    def open_pull(self, branch, title="A change", body="", *, base="main", by="member-1", fork=False, hook=True):
        fields = {"title": title, "description": body, "source_branch": branch, "target_branch": base}
        return self._open("!", fields | {"source_project_id": 2 if fork else 1, "target_project_id": 1}, by, hook)

    def _open(self, sign, fields, by, hook, at=None):
        with self.lock:
            place = f"{sign}{(iid := 1 + sum(place[0] == sign for place in self.places))}"
            made = {"iid": iid, "author": user(by), "state": "opened", "created_at": at or now()}
            made |= {"labels": [], "reviewers": []}
            if fields.get("source_project_id") == 1:
                self.git("symbolic-ref", f"refs/merge-requests/{iid}/head", f"refs/heads/{fields['source_branch']}")
            link = f"{self.url}/{self.repository}/-/{'issues' if sign == '#' else 'merge_requests'}/{iid}"
            self.places[place] = fields | made | {"updated_at": at or now(), "web_url": link}
        self._changed(place, "open", hook, by)
        return place

    def _changed(self, place, action, hook, by, **more):
        kind = "issue" if place[0] == "#" else "merge_request"
        self.send(kind, {"object_attributes": self._hooked(place) | {"action": action}} | more, hook, by)

    def comment(self, place, body, *, by="member-1", hook=True, at=None, **fields):
        self.quick_actions += _QUICK_ACTION.findall(body)
        if not (body := _QUICK_ACTION.sub("", body)).strip():
            return None
        note = self._note(place, body, by, at, **fields)
        self._send_note(place, note, "create", hook)
        return note

    def edit(self, place, note, body, *, by="member-1", hook=True):
        note |= {"body": body, "updated_at": later(note["updated_at"]), "updated_by_id": user(by)["id"]}
        self.places[place]["updated_at"] = now()
        self._send_note(place, note, "update", hook)

    def edit_issue(self, place, body, *, by="member-1", hook=True):
        with self.lock:
            data = self.places[place]
            changes, stamp = {"description": {"previous": data["description"], "current": body}}, data["updated_at"]
            self._note(place, "changed the description", by, system=True)
            data |= {"description": body, "updated_at": later(stamp)}
        self._changed(place, "update", hook, by, changes=changes)

    def delete(self, place, note=None):
        """A note, or else the whole issue. No webhook tells of either."""
        with self.lock:
            if note:
                self._notes[place].remove(note)
            else:
                self.places[place] = None
                self._notes.pop(place, None)

    def _send_note(self, place, note, action, hook):
        name, kind = ("issue", "Issue") if place[0] == "#" else ("merge_request", "MergeRequest")
        data = {field: value for field, value in note.items() if field not in ("body", "author")}
        data |= {"note": note["body"], "author_id": note["author"]["id"], "noteable_type": kind, "action": action}
        hidden = note.get("internal") or self.places[place].get("confidential")
        payload = {"event_type": "confidential_note" if hidden else "note", name: self._hooked(place)}
        self.send("note", payload | {"object_attributes": data}, hook, note["author"]["username"])

    def review_comment(self, place, body, *, path="README.md", line=1, by="reviewer", hook=True):
        position = {"new_path": path, "old_path": path, "new_line": line, "old_line": None}
        return self.comment(place, body, by=by, hook=hook, type="DiffNote", position=position)

    def review(self, place, *, by="reviewer", hook=True):
        self._note(place, "approved this merge request", by, system=True)
        self._changed(place, "approved", hook, by)

    def assign(self, place, to=ME, *, by="member-1", hook=True):
        self._note(place, f"assigned to @{to}", by, system=True)
        self._changed(place, "update", hook, by, changes={"assignees": {"previous": [], "current": [user(to)]}})

    def ci_failure(self, on, log="FAILED test_total\n", **options):
        return self.ci(on, "failed", log, **options)

    def ci_success(self, on, **options):
        return self.ci(on, "success", "All passed\n", **options)

    def ci(self, on, status, log, *, rerun=None, hook=True):
        """A pipeline of a branch or a merge request: a job that may fail and does, two that count, and the whole."""
        pull = self._shown(on) if on in self.places else None
        ref, sha = (f"refs/merge-requests/{pull['iid']}/head", pull["sha"]) if pull else (on, self.head(on))
        number = int(rerun or next(self.ids))
        link = f"{self.url}/{self.repository}/-/pipelines/{number}"
        pipeline = {"id": number, "ref": ref, "sha": sha, "status": "running", "web_url": link, "updated_at": now()}
        with self.lock:
            self.pipelines = [each for each in self.pipelines if each["id"] != number] + [pipeline]
            self.jobs = [job for job in self.jobs if job["pipeline"] != number]
        for name, ended in (("optional", "failed"), ("tests", status), ("more-tests", status)):
            job = {"id": next(self.ids), "name": name, "status": ended, "allow_failure": name == "optional"}
            self.jobs.append(job | {"pipeline": number, "finished_at": now(), "log": log})
            payload = {f"build_{field}": value for field, value in job.items()} | {"ref": ref, "sha": sha}
            homepage = {"homepage": f"{self.url}/{self.repository}"}
            self.send("build", payload | {"pipeline_id": number, "repository": homepage}, hook)
        pipeline |= {"status": status, "updated_at": datetime.now().astimezone().isoformat()}
        data = {"id": number, "ref": pull["source_branch"] if pull else ref, "sha": sha, "status": status}
        self.send("pipeline", {"object_attributes": data, "merge_request": pull and self._hooked(on)}, hook)
        return str(number)

    def merge(self, place, *, by="reviewer", hook=True):
        self.places[place] |= {"state": "merged", "merged_at": now(), "updated_at": now(), "merge_user": user(by)}
        self._changed(place, "merge", hook, by)

    def close(self, place, *, by="reviewer", hook=True):
        self.places[place] |= {"state": "closed", "closed_at": now(), "updated_at": now(), "closed_by": user(by)}
        self._changed(place, "close", hook, by)

    def _note(self, place, body, by, at=None, **fields):
        note = {"id": next(self.ids), "body": body, "author": user(by), "system": False, "type": None}
        note |= {"created_at": at or now(), "updated_at": at or now(), "discussion_id": f"d{note['id']}"} | fields
        self._notes[place].append(note)
        self.places[place]["updated_at"] = now()
        return note

    def _shown(self, place):
        if (data := self.places.get(place)) is None:
            raise RefusalError(404, "404 Not found")
        if place[0] == "#":
            return data
        ours = data["source_project_id"] == 1
        refs = (f"refs/merge-requests/{data['iid']}/head", ours and data["source_branch"])
        head = next((each for each in reversed(self.pipelines) if each["ref"] in refs), None)
        data = data | {"draft": data["title"].lower().startswith(("draft:", "[draft]", "(draft)"))}
        return data | {"sha": self.head(data["source_branch"]) if ours else "f" * 40, "head_pipeline": head}

    def _hooked(self, place):
        """As webhooks show it."""
        data = dict(self._shown(place))
        data.pop("head_pipeline", None)
        data.pop("service_desk_reply_to", None)
        data["updated_at"] = data["updated_at"].replace("T", " ").replace("Z", " UTC")
        own = {"author_id": data.pop("author")["id"], "url": data.pop("web_url")}
        return data | own | {"last_commit": {"id": data.pop("sha", None)}}

    # The API

    def authenticate(self, request):
        if request.headers.get("private-token") not in self.tokens:
            raise RefusalError(401, "401 Unauthorized")

    def moved(self, request):
        """https://gitlab.com/gitlab-org/gitlab/-/merge_requests/259297"""
        old = f"/projects/{quote(self.repository, safe='')}"
        if not re.match(rf"/api/v4{old}(/|$)", request.path):
            return None
        if request.method != "GET":
            raise RefusalError(405, "Non GET methods are not allowed for moved projects")
        return self.redirect(301, request, old, "/projects/1")

    def routes(self):
        at = f"/api/v4/projects/(?:{quote(self.name, safe='')}|1)"
        group = f"/api/v4/groups/{quote(self.name.rpartition('/')[0], safe='')}"
        place = rf"{at}/(issues|merge_requests)/(\d+)"
        return [
            ("GET", "/api/v4/user", lambda r: user(ME)),
            ("GET", at, self._project),
            ("GET", rf"{at}/members/all/(\d+)", lambda r, n: one(self._members(self.levels), id=n)),
            ("GET", f"{at}/members/all", lambda r: self.page(r, self._members(self.levels))),
            ("GET", f"{at}/members", lambda r: self.page(r, self._members(self.outside))),
            ("GET", f"{group}/members/all", lambda r: self.page(r, self._members(set(self.levels) - self.outside))),
            ("GET", f"{at}/(issues|merge_requests)", self._list),
            ("POST", f"{at}/merge_requests", self._post_pull),
            ("POST", f"{at}/issues", self._post_issue),
            ("GET", "/api/v4/users", self._users),
            ("GET", f"{at}/labels", lambda r: self.page(r, [{"name": name} for name in self.labels])),
            ("GET", f"{at}/repository/branches/([^/]+)", self.branch),
            ("POST", f"{at}/uploads", self._upload),
            ("POST", rf"{at}/pipelines/(\d+)/retry", self._retry),
            ("GET", place, self._get),
            ("PUT", place, self._put),
            ("GET", rf"{at}/merge_requests/(\d+)/diffs", self._list_diffs),
            ("POST", rf"{at}/merge_requests/(\d+)/discussions", self._post_discussion),
            ("GET", f"{place}/discussions", self._discussions),
            ("GET", rf"{place}/notes/(\d+)", lambda r, kind, n, note: one(self._notes[f"{_KINDS[kind]}{n}"], id=note)),
            ("POST", f"{place}/notes", self._post_note),
            ("POST", rf"{place}/discussions/(\w+)/notes", self._post_note),
            ("GET", f"{at}/pipelines", lambda r: self.page(r, [p for p in self.pipelines if _matches(r, p)])),
            ("GET", rf"{at}/pipelines/(\d+)", lambda r, n: one(self.pipelines, id=n)),
            ("GET", rf"{at}/pipelines/(\d+)/jobs", self._list_jobs),
            ("GET", rf"{at}/jobs/(\d+)/trace", lambda r, n: f"\x1b[31;1m{one(self.jobs, id=n)['log']}\x1b[0m".encode()),
        ]

    def _project(self, request):
        fields = {"id": 1, "visibility": "private" if self.private else "public", "default_branch": "main"}
        fields |= {"path_with_namespace": self.name, "shared_with_groups": []}
        return fields | {"http_url_to_repo": f"{self.url}/{self.name}.git", "issues_enabled": self.issues_enabled}

    def _members(self, names):
        return [user(name) | {"access_level": self.levels[name]} for name in sorted(names)]

    def _list(self, request, kind):
        if kind == "issues" and not self.issues_enabled:
            raise RefusalError(403, "403 Forbidden")
        found = [self._shown(place) for place in list(self.places) if place[0] == _KINDS[kind] and self.places[place]]
        return self.page(request, [data for data in found if _matches(request, data)])

    def _list_jobs(self, request, number):
        found = [job for job in self.jobs if job["pipeline"] == number and job["status"] == request.query["scope"]]
        return self.page(request, found[::-1])

    def _discussions(self, request, kind, number):
        grouped = defaultdict(list)
        for note in self._notes[f"{_KINDS[kind]}{number}"]:
            grouped[note["discussion_id"]].append({k: v for k, v in note.items() if k != "discussion_id"})
        return self.page(request, [{"id": name, "notes": notes} for name, notes in grouped.items()])

    def _content(self, text):
        """Within GitLab's limits on size and rate. Its quick actions are recorded, even those in code."""
        self._posts = [at for at in self._posts if at > time.time() - 60] + [time.time()]
        if len(self._posts) > 300:
            raise RefusalError(429, "Retry later", {"RateLimit-Reset": int(time.time()) + 60})
        if len(text) > 1_000_000:
            raise RefusalError(400, "Note is too long")
        self.quick_actions += _QUICK_ACTION.findall(text.replace("\r", "").strip())
        return text

    def _post_note(self, request, kind, number, discussion=None):
        self._shown(place := f"{_KINDS[kind]}{number}")
        fields = {"internal": request.json.get("internal", False)}
        if discussion:
            root = one(self._notes[place], discussion_id=discussion)
            fields = {field: root.get(field) for field in ("discussion_id", "type", "position")}
        if self.participants[place] and not fields.get("internal"):
            self.mailed.append(request.json["body"])
        return self._note(place, self._content(request.json["body"]), ME, **fields)

    def _post_pull(self, request):
        data, branch = request.json, request.json["source_branch"]
        if not self.head(branch) or not 0 < len(data["title"]) <= 255:
            raise RefusalError(400, "Validation failed")
        same = {"source_branch": branch, "state": "opened", "source_project_id": 1}
        if any(same.items() <= pull.items() for pull in self.places.values() if pull):
            raise RefusalError(409, ["Another open merge request already exists for this source branch"])
        body = self._content(data["description"])
        return self._shown(self.open_pull(branch, data["title"], body, base=data["target_branch"], by=ME, hook=False))

    def _post_issue(self, request):
        if not 0 < len(request.json["title"]) <= 255:
            raise RefusalError(400, "Validation failed")
        body = self._content(request.json["description"])
        return self._shown(self.open_issue(request.json["title"], body, by=ME, hook=False))

    def _users(self, request):
        names = {request.query["username"]} & {*self.levels, "stranger"}
        return [user(name) | {"web_url": f"https://gitlab.example/{name}"} for name in names]

    def _get(self, request, kind, number):
        data = self._shown(f"{_KINDS[kind]}{number}")
        if data.get("source_project_id") != 1 or not data["sha"]:
            return data
        start, branches = self.head(data["target_branch"]), (data["source_branch"], data["target_branch"])
        refs = {"base_sha": self.git("merge-base", *branches), "start_sha": start, "head_sha": data["sha"]}
        return data | {"has_conflicts": self.conflicts(*branches), "diff_refs": refs}

    def _put(self, request, kind, number):
        """It makes any label that it lacks, and drops without a word a reviewer who can't read the project."""
        self._shown(place := f"{_KINDS[kind]}{number}")
        data, given = self.places[place], request.json
        if not given or set(given) - {"title", "description", "add_labels", "reviewer_ids"}:
            raise RefusalError(400, "at least one parameter must be provided")
        self._content(given.get("description", ""))
        data |= {name: given[name] for name in ("title", "description") if name in given}
        data["labels"] += (added := list(filter(None, given.get("add_labels", "").split(","))))
        self.labels += [name for name in added if name not in self.labels]
        if "reviewer_ids" in given:
            data["reviewers"] = [user(name) for name in self.levels if user(name)["id"] in given["reviewer_ids"]]
        return self._shown(place)

    def _list_diffs(self, request, number):
        pull = self._shown(f"!{number}")
        diffs = self.diffs(pull["source_branch"], pull["target_branch"])
        return self.page(request, [{"old_path": name, "new_path": name, "diff": diff} for name, diff in diffs.items()])

    def _post_discussion(self, request, number):
        """An added line has only its new number, and an unchanged one needs its old number too.

        https://docs.gitlab.com/api/discussions/#create-a-new-thread-in-the-merge-request-diff
        """
        pull, at = self._get(request, "merge_requests", number), request.json["position"]
        refs, path = pull["diff_refs"], at["new_path"]
        blamed = self.git(
            "blame", "-ns", f"-L{at['new_line']},+1", f"{refs['base_sha']}..{refs['head_sha']}", "--", path
        )
        old = int(blamed.split()[1]) if blamed.startswith("^") else None
        if not (refs | {"position_type": "text", "old_path": path}).items() <= at.items() or at.get("old_line") != old:
            raise RefusalError(400, 'Note {:line_code=>["must be a valid line code"]}')
        note = self._note(f"!{number}", self._content(request.json["body"]), ME, type="DiffNote", position=at)
        return {"id": note["discussion_id"], "notes": [note]}

    def _upload(self, request):
        form = message_from_bytes(f"Content-Type: {request.headers['content-type']}\n\n".encode() + request.body)
        (file,) = (
            part for part in form.get_payload() if part.get_param("name", header="content-disposition") == "file"
        )
        self.uploads[url := f"/uploads/{next(self.ids):032}/{file.get_filename()}"] = file.get_payload(decode=True)
        return {"url": url}

    def _retry(self, request, number):
        pipeline = one(self.pipelines, id=number)
        self.reruns.append(str(number))
        return pipeline


def _matches(request, data):
    words = f"{data.get('title')} {data.get('description')}".lower()
    if not all(word in words for word in request.query.get("search", "").lower().split()):
        return False
    if request.query.get("author_id") not in (None, str(data.get("author", {}).get("id"))):
        return False
    after = request.query.get("updated_after")
    fresh = not after or datetime.fromisoformat(data["updated_at"]) >= datetime.fromisoformat(after)
    return fresh and all(
        request.query.get(field) in (None, "all", data.get(field)) for field in ("state", "source_branch")
    )
