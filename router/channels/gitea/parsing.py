"""Turns Gitea's objects into events. A webhook and the REST API give the same objects, and so the same keys."""

import re

from nightdesk.router.channels.forge import events
from nightdesk.router.channels.forge.events import NOBODY, Account, Event, Json, Place, Run
from nightdesk.shared.base.text import clip

_OUTCOMES = {"success": "success", "failure": "failure", "error": "failure", "warning": "success", "skipped": "skipped"}
_VERDICTS = {
    "APPROVED": ("approved", "Approved."),
    "REQUEST_CHANGES": ("changes_requested", "Requested changes."),
    "COMMENT": ("commented", ""),
}
_REVIEWS = {"pull_request_approved": "APPROVED", "pull_request_rejected": "REQUEST_CHANGES"}
_ACTIONS_RUN = re.compile(r"/actions/runs/([0-9]+)(?:/|$)")


def account(user: Json | None) -> Account:
    """Return the account. That of Actions has an id below zero, and -1 stands for anyone who has been deleted."""
    if not user or user["id"] == -1:
        return NOBODY
    return Account(login=user["login"], id=user["id"], name=user.get("full_name") or None, bot=user["id"] < 0)


def author(data: Json) -> Account:
    """Return who wrote it. What was migrated from another forge is filed under the importer, who did not write it."""
    return NOBODY if data.get("original_author") else account(data["user"])


def repository(name: str, data: Json) -> Place:
    return Place(repository=name, public=not data["private"], id=data["id"])


def thread(where: Place, issue: Json) -> Place:
    return where.but(number=issue["number"], pull=bool(issue.get("pull_request")) or "head" in issue)


def branch_of(pull: Json) -> str | None:
    """Return the pull request's branch, or None for a fork's, whose name anybody can choose, and for AGit's."""
    head = pull["head"]
    return head["ref"] if head["repo_id"] == pull["base"]["repo_id"] and not head["ref"].startswith("refs/") else None


def webhook(name: str, payload: Json) -> Event:
    data, action, sender = payload.get("repository"), payload.get("action"), account(payload.get("sender"))
    place = repository(data["full_name"], data) if data else Place(repository="gitea", public=False)
    if issue := payload.get("issue") or payload.get("pull_request"):
        place = thread(place, issue)
    found: Event | str = "deleted" if action == "deleted" else "unknown_event"
    if data and name == "status":
        event = status(place, payload, payload["sha"], None)
        found = event.drop or event.but(author=sender)
    elif data and issue:
        found = _discussion(name, place, issue, payload, sender) or found
    if isinstance(found, Event):
        return found
    what = f"{name}: {action}" if action else name
    return events.ignored(place, sender, what, payload, found, "ci" if name == "status" else "message")


def _discussion(name: str, place: Place, issue: Json, payload: Json, sender: Account) -> Event | str | None:
    """Return the event for a webhook about an issue, comment or review, or else the reason to drop it, if known."""
    changes = payload.get("changes") or {}
    stub = Event(place=place, key=f"hook/{events.digest(payload)}", author=sender, stub_at=issue["updated_at"])
    match name, payload.get("action"):
        case "issues" | "pull_request", "opened":
            return opening(place, issue)
        case "issues" | "pull_request", "edited" if {"title", "body"} & set(changes):
            return opening(place, issue).edited([issue["updated_at"], changes], sender)
        case "issues" | "pull_request", "edited":
            return "unchanged"
        case "issues" | "pull_request", "deleted":
            return opening(place, issue).deleted()
        case "issues" | "pull_request", "assigned":  # it doesn't say to whom
            return stub.but(text=f"Assigned this {place.noun}: {issue['html_url']}")
        case "pull_request", "closed":
            return closed(place, issue).but(author=sender)
        case "issue_comment", "created":
            return comment(place, payload["comment"])
        case "issue_comment", "edited":
            return comment(place, payload["comment"]).edited([payload["comment"]["updated_at"], changes], sender)
        case "issue_comment", "deleted":
            return comment(place, payload["comment"]).deleted()
        case _, "reviewed":  # it has neither the review's id nor its inline comments
            verdict, words = _VERDICTS[_REVIEWS.get(name, "COMMENT")]
            return stub.but(kind="review", status=verdict, text=payload["review"]["content"] or words)
    return None


def opening(place: Place, issue: Json) -> Event:
    ref = f"issue/{place.number}"
    return Event(place=place, key=ref, ref=ref, author=author(issue), title=issue["title"], text=issue["body"] or "")


def closed(place: Place, pull: Json) -> Event:
    version = pull.get("merged_at") or pull["closed_at"] or ""
    return events.ending(place, account(pull.get("merged_by")), merged=pull["merged"], version=version)


def comment(place: Place, data: Json) -> Event:
    ref = f"comment/{data['id']}"
    return Event(place=place, key=ref, ref=ref, author=author(data), text=data["body"])


def line_of(data: Json) -> tuple[str, int, int]:
    """Return an inline comment's file, and its line in the new or else the old version. A thread is those on one."""
    return data["path"], data["position"], data["original_position"]


def inline(place: Place, data: Json, root: Json) -> Event:
    path, new, old = line_of(data)
    return comment(place, data).but(
        kind="review",
        status="commented",
        line=f"{path}:{new or old}" if new or old else path,
        reply_to=f"{root['pull_request_review_id']}/{root['id']}",
        parent=None if root is data else f"comment/{root['id']}",
    )


def is_submitted(review: Json) -> bool:
    """Return whether it is a review that others can read, and not a draft or a request for one."""
    return review["state"] in _VERDICTS


def review(place: Place, data: Json) -> Event:
    ref, (verdict, words) = f"review/{data['id']}", _VERDICTS[data["state"]]
    event = Event(place=place, key=ref, ref=ref, kind="review", status=verdict, author=author(data))
    text = data["body"] or words
    return event.but(text=text, drop=None if text else "empty_review")  # its inline comments say it all


def status(place: Place, data: Json, commit: str, branch: str | None) -> Event:
    """Return a commit status's event. Actions report through these too, and their link holds the run's number."""
    outcome, link = _OUTCOMES.get(data.get("state") or data["status"]), data.get("target_url") or None
    number = _ACTIONS_RUN.search(link or "")
    run = Run(workflow=data["context"], commit=commit, branch=branch, link=link, id=number[1] if number else None)
    event = Event(place=place, key=f"status/{commit}/{data['id']}", kind="ci", status=outcome, run=run)
    return event.but(text=clip(data.get("description") or "", 500), drop=None if outcome else "ci_unfinished")
