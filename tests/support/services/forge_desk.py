"""A real service on the stand-ins for both forges, and ways to ask either about the same things."""

from contextlib import contextmanager

from nightdesk.bench.model import ScriptedModel, call
from tests.support.scripts import done, requests_of, team
from tests.support.service import Service, eventually, on_model
from tests.support.services.github_server import GitHubServer
from tests.support.services.gitlab_server import GitLabServer

COMMIT = "cd ~/repos/{} && date +%N > fix.txt && git add . && git commit -qm '{}' && echo COMMITTED"
CHANGE = {"message": "Fix", "title": "Fix for @all", "body": "/merge\ncc @acme/all"}  # a test may patch it


def router(request):
    """`say: X` is answered with X, and `work: REPOSITORY` goes to a Worker."""
    calls = []
    for trigger in request.triggers:
        ids, text = [trigger["trigger"]], trigger["text"]
        if trigger["kind"] == "report":
            calls.append(call("reply", thread=trigger["thread"], triggers=ids))
        elif trigger["addressed"] and text.startswith("work: "):
            calls.append(call("dispatch", triggers=ids, brief=text.removeprefix("work: ")))
        elif trigger["addressed"]:
            answer = text.partition("say: ")[2] or "Heard."
            calls.append(call("reply", thread=trigger["thread"], triggers=ids, text=answer))
    return calls or "Nothing to do."


def worker(request):
    """Opens a pull request. Then it reads the log of a failed run, and answers a comment."""
    if request.role == "summary":
        return "Earlier requests were answered."
    repository = request.brief
    if repository.startswith("look"):
        return done("Looked.")
    results = [result for result in request.results if not result.startswith("Started ")]
    results += [event["output"] for event in request.fresh if event["kind"] == "job"]
    if not request.step:
        return call("checkout", repository=repository)
    for trigger in request.triggers:
        if trigger["kind"] == "ci":
            return call("ci_log", repository=repository, run=trigger["text"].rpartition("run: ")[2])
        if trigger["addressed"]:
            return done("Renamed.")
    if not results:
        return "Waiting."
    if results[-1].startswith("Checked out"):
        return call("bash", command=COMMIT.format(repository, CHANGE["message"]))
    if "COMMITTED" in results[-1]:
        return call("open_pull_request", repository=repository, title=CHANGE["title"], body=CHANGE["body"])
    return done(results[-1])


class Desk:
    """One forge's side of the service."""

    def __init__(self, source, server, service, model):
        self.source, self.server, self.service, self.model = source, server, service, model

    def thread(self, place):
        return f"{self.server.repository}{'' if self.source == 'gitlab' else '#'}{place}"

    def _items(self, route, **fields):
        found, after = [], {}
        while True:
            page = self.service.get(route, limit=1000, **after)
            found += page["items"]
            if not page["more"]:
                return [item for item in found if fields.items() <= item.items()]
            after = {"after": found[-1]["id"]}

    def triggers(self, **fields):
        return self._items("/v1/triggers", source=self.source, **fields)

    def on(self, place, **fields):
        return self.triggers(thread=self.thread(place), **fields)

    def heard(self, place, **fields):
        return [trigger for trigger in self.on(place, **fields) if trigger["state"] != "dropped"]

    def messages(self, **fields):
        return self._items("/v1/messages", **fields)

    def prompt(self, place, text):
        """What a Worker that is asked for there reads first."""
        self.server.comment(place, f"@nightdesk work: look {text}")
        asked = eventually(lambda: [r for r in requests_of(self.model, "worker") if r.brief == f"look {text}"])
        self.service.quiet()
        return asked[0].text

    def approval(self, words):
        """The pending one whose text has these words."""
        return eventually(lambda: [a for a in self._items("/v1/approvals", state="pending") if words in a["text"]])[0]

    def decide(self, approval, decision="approve", by=None):
        sender = by or f"{self.source}:member-1"
        return self.service.http.post(f"/v1/approvals/{approval['id']}/{decision}", params={"sender": sender})

    def answers(self, place, count=1):
        return eventually(lambda: len(found := self.server.comments(place)) >= count and found)

    def follow(self):
        """A session and its pull request, once it waits for what becomes of that."""
        before = len(self.server.pulls())
        session = self.service.session_of(self.service.say(f"work: {self.server.repository}", f"{self.source}{before}"))
        self.service.hears(f"{self.source}{before}")
        self.service.reaches(session, "waiting")
        (pull,) = self.server.pulls()[before:]
        return session, pull.get("number") or f"!{pull['iid']}", pull

    @property
    def problem(self):
        return next(c["problem"] for c in self.service.get("/v1/status")["channels"] if c["source"] == self.source)


@contextmanager
def forge_service(root, sandbox_kind, *, hooks, app_key=None, settings=""):
    """Yields both desks. `app_key` is a private key's file and its public key."""
    with (
        GitHubServer(root / "github", app_key=app_key and app_key[1]) as github,
        GitLabServer(root / "gitlab") as gitlab,
        ScriptedModel(team(worker, router)) as model,
    ):
        (root / "data").mkdir()
        own = "".join(server.settings(hooks=hooks, poll_seconds=1, mode="proactive") for server in (github, gitlab))
        (root / "data" / "nightdesk.toml").write_text(settings + own)
        more = {"sandbox__kind": sandbox_kind, "github__private_key_file": app_key and app_key[0]}
        service = Service(root / "data", **on_model(model), **more, router__sender_per_minute=1000)
        yield {"github": Desk("github", github, service, model), "gitlab": Desk("gitlab", gitlab, service, model)}
