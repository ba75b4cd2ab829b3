"""Turns GitHub's objects into events. A webhook and the REST API give the same objects, and so the same keys."""

from nightdesk.router.channels.forge import events
from nightdesk.router.channels.forge.events import BY_OTHER, NOBODY, Account, Event, Json, Place, Run, assignment
from nightdesk.router.intake.edits import DELETED
from nightdesk.shared.base.text import clip

_CONCLUSIONS = {
    "success": "success",
    "failure": "failure",
    "error": "failure",
    "timed_out": "failure",
    "startup_failure": "failure",
    "cancelled": "cancelled",
    "stale": "cancelled",
    "skipped": "skipped",
    "neutral": "skipped",
}
_CI = ("workflow_run", "workflow_job", "check_run", "check_suite", "status")


def account(user: Json | None) -> Account:
    if not user:  # a deleted account
        return NOBODY
    return Account(login=user["login"], id=user.get("id"), bot=user.get("type") == "Bot")


def repository(name: str, data: Json) -> Place:
    """Return the repository's place. An `internal` one counts as public, since a whole enterprise reads it."""
    public = not data["private"] or data.get("visibility") == "internal"
    return Place(repository=name, public=public, id=data.get("id"))


def thread(where: Place, issue: Json) -> Place:
    return where.but(number=issue["number"], pull="pull_request" in issue or "head" in issue)


def branch_of(pull: Json) -> str | None:
    """Return the pull request's branch, or None for a fork's, whose name anybody can choose."""
    ours = (pull["head"]["repo"] or {}).get("id") == pull["base"]["repo"]["id"]
    return pull["head"]["ref"] if ours else None


def webhook(name: str, payload: Json) -> Event:
    data, action, sender = payload.get("repository"), payload.get("action"), account(payload.get("sender"))
    place = repository(data["full_name"], data) if data else Place(repository="github", public=False)
    if issue := payload.get("issue") or payload.get("pull_request"):
        place = thread(place, issue)
    found = (_ci(name, place, payload) if name in _CI else _discussion(name, place, payload, sender)) if data else None
    if isinstance(found, Event) and found.drop in (None, BY_OTHER, DELETED):
        return found.but(author=sender) if name in _CI else found
    reason = found.drop if isinstance(found, Event) else found
    reason = reason or ("deleted" if action == "deleted" else "unknown_event")
    what = f"{name}: {action}" if action else name
    kind = "ci" if name in _CI else "review" if name.startswith("pull_request_review") else "message"
    return events.ignored(place, sender, what, payload, reason, kind)


def _discussion(name: str, place: Place, payload: Json, sender: Account) -> Event | str | None:
    """Return the event for a webhook about an issue, comment or review, or else the reason to drop it, if known."""
    action = payload.get("action")
    match name, action:
        case "issues" | "pull_request", "opened" | "edited":
            event = opening(place, payload.get("issue") or payload["pull_request"])
            if action == "edited" and not {"title", "body"} & set(payload.get("changes") or ()):
                return "unchanged"
        case "issues" | "pull_request", "assigned":
            issue = payload.get("issue") or payload["pull_request"]
            return assignment(place, sender, account(payload.get("assignee")), issue["updated_at"], issue["html_url"])
        case "issues", "deleted":
            return opening(place, payload["issue"]).deleted()
        case "issue_comment" | "pull_request_review_comment", "deleted":
            return comment(place, payload["comment"]).deleted()
        case "pull_request", "closed":
            return closed(place, payload["pull_request"]).but(author=sender)
        case "issue_comment" | "pull_request_review_comment", "created" | "edited":
            event = comment(place, payload["comment"])
        case "pull_request_review", "submitted" | "edited":
            event = review(place, payload["review"])
            if action == "edited" and not payload.get("changes"):  # one comes with every new review
                return "unchanged"
        case _:
            return None
    if action != "edited":
        return event
    changed = payload.get("comment") or payload.get("issue") or payload["pull_request"]
    return event.edited([changed.get("updated_at"), payload.get("changes")], sender)


def opening(place: Place, issue: Json) -> Event:
    ref, author = f"issue/{place.number}", account(issue["user"])
    return Event(place=place, key=ref, ref=ref, author=author, title=issue["title"], text=issue.get("body") or "")


def closed(place: Place, pull: Json) -> Event:
    merged = bool(pull.get("merged") or pull.get("merged_at"))
    return events.ending(place, account(pull.get("merged_by")), merged=merged, version=pull["closed_at"] or "")


def comment(place: Place, data: Json) -> Event:
    ref = f"{'inline' if 'path' in data else 'comment'}/{data['id']}"
    event = Event(place=place, key=ref, ref=ref, author=account(data["user"]), text=data["body"] or "")
    if "path" not in data:
        return event
    last, first = (data.get(field) or data.get(f"original_{field}") for field in ("line", "start_line"))
    root = data.get("in_reply_to_id")
    return event.but(
        kind="review",
        status="commented",
        line=data["path"] + (f":{first}-{last}" if first and last else f":{last}" if last else ""),
        reply_to=root or data["id"],
        parent=f"inline/{root}" if root else None,
    )


def review(place: Place, data: Json) -> Event:
    ref, status = f"review/{data['id']}", data["state"].lower()
    verdict = {"approved": "Approved.", "changes_requested": "Requested changes.", "commented": ""}.get(status)
    text = data.get("body") or verdict or ""
    drop = "unknown_event" if verdict is None else None if text else "empty_review"  # its inline comments say it all
    author = account(data["user"])
    return Event(place=place, key=ref, ref=ref, kind="review", status=status, author=author, text=text, drop=drop)


def _ci(name: str, place: Place, payload: Json) -> Event | str:
    if name == "status":
        branches = payload.get("branches") or []  # those that hold the commit
        heads = [branch["name"] for branch in branches if branch["commit"]["sha"] == payload["sha"]]
        names = heads or [branch["name"] for branch in branches]
        default = payload["repository"].get("default_branch")
        return status(place, payload, payload["sha"], default if default in names else next(iter(names), None))
    if name == "check_suite":  # its check runs have said it
        return "duplicate"
    if payload["action"] != "completed":
        return "ci_unfinished"
    data = payload[name]
    if name == "workflow_run":
        return workflow_run(place, data | {"name": data.get("name") or payload["workflow"]["name"]})
    if name == "check_run":
        return check_run(place, data, data["check_suite"].get("head_branch"))
    if _CONCLUSIONS.get(data["conclusion"]) != "failure":
        return "single_job"
    workflow, branch = data.get("workflow_name") or data["name"], data.get("head_branch")
    run = Run(workflow=workflow, commit=data["head_sha"], branch=branch, link=data["html_url"], id=data["run_id"])
    key = f"run/{run.id}/{data.get('run_attempt', 1)}"
    return _result(place, key, "failure", run.but(job=data["id"]), f"Failed job: {data['name']}")


def workflow_run(place: Place, data: Json) -> Event:
    ours = (data.get("head_repository") or {}).get("id") == data["repository"]["id"]
    # The file's name is the stable one: `run-name` gives each run a `name` of its own.
    file = (data.get("path") or "").partition("@")[0].rpartition("/")[2]
    run = Run(
        workflow=file.removesuffix(".yml").removesuffix(".yaml") or data["name"],
        commit=data["head_sha"],
        branch=data["head_branch"] if ours else None,
        link=data["html_url"],
        id=data["id"],
    )
    key = f"run/{run.id}/{data.get('run_attempt', 1)}"
    return _result(_pull_of(place, data) if ours else place, key, data["conclusion"], run)


def check_run(place: Place, data: Json, branch: str | None) -> Event:
    link = data.get("details_url") or data["html_url"]
    run = Run(workflow=data["name"], commit=data["head_sha"], branch=branch, link=link, id=f"check-{data['id']}")
    key, title = f"check/{data['id']}/{data['completed_at']}", (data.get("output") or {}).get("title")
    event = _result(_pull_of(place, data), key, data["conclusion"], run, title)
    return event.but(drop="duplicate") if (data.get("app") or {}).get("slug") == "github-actions" else event


def status(place: Place, data: Json, commit: str, branch: str | None) -> Event:
    run = Run(workflow=data["context"], commit=commit, branch=branch, link=data.get("target_url"))
    return _result(place, f"status/{data['id']}", data["state"], run, data.get("description"))


def _result(place: Place, key: str, conclusion: str | None, run: Run, detail: str | None = None) -> Event:
    outcome = _CONCLUSIONS.get(conclusion or "")
    text, drop = clip(detail or "", 500), None if outcome else "ci_unfinished"
    return Event(place=place, key=f"{key}/{outcome}", kind="ci", status=outcome, run=run, text=text, drop=drop)


def _pull_of(place: Place, data: Json) -> Place:
    """Return the place of a run's pull request, skipping any that strangers opened from our branch to a fork."""
    for pull in data.get("pull_requests") or ():
        if pull and pull["head"]["repo"]["id"] == pull["base"]["repo"]["id"]:
            return place.but(number=pull["number"], pull=True)
    return place
