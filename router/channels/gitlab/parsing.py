"""Turns GitLab's objects into events. A webhook and the REST API shape them differently, but give the same keys."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from urllib.parse import urlsplit

from nightdesk.router.channels.forge.events import NOBODY, Account, Event, Json, Place, Run, assignment, ending, ignored

_OUTCOMES = {"success": "success", "failed": "failure", "canceled": "cancelled", "skipped": "skipped"}
# A green pipeline of another origin runs other jobs, so it says nothing of a red one.
_WORKFLOWS = {"schedule": "scheduled-pipeline", "parent_pipeline": "child-pipeline"}
_TOKEN_USER = re.compile(r"(project|group)_\d+_bot|service_account_")
_SUPPORT = re.compile(r"support-bot([-_0-9].*)?")  # posts what people mail to the Service Desk
_CHANGE = re.compile(r"(?:<\w+>)?changed (title|the description)")
_ADDRESS = re.compile(r"(?<![^\s,])[^\s,@]+@[^\s,@]+\.[^\s,@]+")  # most of it may be hidden by stars


def account(user: Json | None) -> Account:
    if not user or not (login := user.get("username")):
        return NOBODY
    bot = bool(user.get("bot") or _TOKEN_USER.match(login)) and not _SUPPORT.fullmatch(login)
    return Account(login=login, id=user.get("id"), name=user.get("name"), bot=bot)


def project(name: str, data: Json) -> Place:
    """Return the project's place. An `internal` one counts as public, since whoever can sign in reads it."""
    public = data.get("visibility_level", data.get("visibility")) not in (0, "private")
    return Place(repository=name, public=public, id=data.get("id"))


def is_ticket(issue: Json) -> bool:
    """Return whether the issue came from the Service Desk, so that its comments are mailed to a customer."""
    return bool(issue.get("service_desk_reply_to") or _SUPPORT.fullmatch(account(issue["author"]).login))


def participants_after(system_note: str, before: Counter[str]) -> Counter[str]:
    """Return an issue's external participants after a system note, the only record of them.

    They are counted, since two hidden addresses may look the same. A note is in its author's language, so any few words
    about an address add it, unless they say `removed`.
    """
    named = Counter(_ADDRESS.findall(system_note.lower()))
    words = [word for word in _ADDRESS.sub("", system_note).split() if word not in (",", "and")]
    return before - named if words == ["removed"] else before + named if len(words) <= 3 else before


def thread(where: Place, data: Json, *, pull: bool) -> Place:
    number = data.get("iid") or data["url"].rpartition("/")[2]
    author = data.get("author_id") or (data.get("author") or {}).get("id")
    confided_by = Account(login="", id=author) if data.get("confidential") else None
    return where.but(number=number, pull=pull, confided_by=confided_by)


def webhook(payload: Json) -> list[Event]:
    kind = payload.get("object_kind") or payload["event_name"]
    data, sender = payload.get("object_attributes") or {}, account(payload.get("user"))
    if sender is NOBODY:  # a push names its user in another way
        sender = account({"username": payload.get("user_username"), "id": payload.get("user_id")})
    if about := payload.get("project"):
        place = project(about["path_with_namespace"], about)
    elif about := payload.get("repository"):  # all that a job's event had before GitLab 16
        place = project(urlsplit(about["homepage"]).path.strip("/"), about)
    else:
        place = Place(repository="gitlab", public=False)
    if _SUPPORT.fullmatch(sender.login):
        place = place.but(mailed=True)
    found: list[Event] | str = "unknown_event"
    if kind in ("issue", "work_item", "merge_request") and about:
        place = thread(place, data, pull=kind == "merge_request")
        found = _issue(place, data, payload, sender)
    elif kind == "note" and (name := {"Issue": "issue", "MergeRequest": "merge_request"}.get(data["noteable_type"])):
        place = thread(place, payload[name], pull=name == "merge_request")
        found = _note(place, data, payload, sender)
    elif kind in ("build", "job"):
        found = _job(place, kind, payload, sender)
    elif kind == "pipeline":
        link = f"{payload['project']['web_url']}/-/pipelines/{data['id']}"
        event = pipeline(place, {"web_url": link} | data).but(author=sender)
        found = event.drop or [on_pull(event, pull) if (pull := payload.get("merge_request")) else event]
    if not isinstance(found, str):
        return found
    what = f"{kind}: {action}" if (action := data.get("action")) else kind
    return [ignored(place, sender, what, payload, found, "ci" if kind in ("build", "job", "pipeline") else "message")]


def _issue(place: Place, data: Json, payload: Json, sender: Account) -> list[Event] | str:
    action, changes = data.get("action"), payload.get("changes") or {}
    if action in ("merge", "close") and place.pull:
        return [ending(place, sender, merged=action == "merge", version=(data.get("last_commit") or {}).get("id", ""))]
    if action in ("approved", "approval"):
        return [approval(place, sender)]
    if action == "open":
        events, added = [opening(place, data, sender)], payload.get("assignees") or []
    elif action == "update":
        events, change = [], changes.get("assignees") or {}
        before = {user["username"] for user in change.get("previous") or ()}
        added = [user for user in change.get("current") or () if user["username"] not in before]
        if {"title", "description"} & set(changes):
            author = sender if sender.id == data["author_id"] else Account(login="", id=data["author_id"])
            events.append(opening(place, data, author).edited([data["updated_at"], changes], sender))
    else:
        return "unknown_event"
    events += [assignment(place, sender, account(user), moment(data["updated_at"]), data["url"]) for user in added]
    return events or "unchanged"


def _note(place: Place, data: Json, payload: Json, sender: Account) -> list[Event] | str:
    if data.get("system"):
        return "unknown_event"
    hidden = payload.get("event_type") == "confidential_note" and not place.confided_by
    body = data | {"body": data["note"], "internal": data.get("internal") or hidden}
    event = note(place, body, sender, data.get("discussion_id"))
    if data.get("action") != "update":
        return [event]
    other = data.get("updated_by_id") not in (None, data["author_id"])
    return [event.edited(data.get("updated_at"), Account(login="", id=data["updated_by_id"]) if other else None)]


def moment(stamp: str) -> str:
    return datetime.fromisoformat(stamp.replace(" UTC", "Z")).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def opening(place: Place, data: Json, author: Account) -> Event:
    ref = f"{'pull' if place.pull else 'issue'}/{place.number}"
    return Event(place=place, key=ref, ref=ref, author=author, title=data["title"], text=data.get("description") or "")


def editors(notes: Sequence[Json]) -> tuple[Account, ...]:
    """Return who last changed the title, and who the description. A Reporter may change anyone's."""
    changes = ((_CHANGE.match(note["body"]), note["author"]) for note in notes if note["system"])
    return tuple({change[1]: account(author) for change, author in changes if change}.values())


def approval(place: Place, author: Account) -> Event:
    key = f"pull/{place.number}/approved/{author.login}"
    return Event(place=place, key=key, kind="review", status="approved", author=author, text="Approved.")


def note(place: Place, data: Json, author: Account, discussion: str | None) -> Event:
    ref, internal = f"note/{data['id']}", bool(data.get("internal") or data.get("confidential"))
    threaded = data.get("type") in ("DiffNote", "DiscussionNote")
    event = Event(place=place, key=ref, ref=ref, author=author, text=data["body"], internal=internal)
    event = event.but(reply_to=discussion if threaded else None)
    position = data.get("position") or {}
    if not (path := position.get("new_path") or position.get("old_path")):
        return event
    line = position.get("new_line") or position.get("old_line")
    return event.but(kind="review", status="commented", line=f"{path}:{line}" if line else path)


def pipeline(place: Place, data: Json) -> Event:
    """Return a pipeline's event. A merge request's may be a fork's, so it has no branch until `on_pull` sets one."""
    outcome, source = _OUTCOMES.get(data["status"]), data.get("source") or ""
    number = re.fullmatch(r"refs/merge-requests/(\d+)/\w+", data["ref"])
    run = Run(
        workflow=_WORKFLOWS.get(source, "pipeline"),
        commit=data["sha"],
        branch=None if number else data["ref"],
        link=data["web_url"],
        id=data["id"],
    )
    return Event(
        place=place.but(number=number[1], pull=True) if number else place,
        key=f"pipeline/{run.id}/{outcome}",
        kind="ci",
        status=outcome,
        run=run,
        drop=None if outcome else "ci_unfinished",
    )


def on_pull(event: Event, pull: Json) -> Event:
    assert event.run
    run = event.run.but(branch=branch_of(pull))
    if str((pull.get("head_pipeline") or {}).get("id")) == run.id:  # it may have run on a merge of the head
        run = run.but(commit=pull["sha"])
    return event.but(place=event.place.but(number=pull["iid"], pull=True), run=run)


def branch_of(pull: Json) -> str | None:
    """Return the merge request's branch, or None for a fork's, whose name anybody can choose."""
    return pull["source_branch"] if pull["source_project_id"] == pull["target_project_id"] else None


def _job(place: Place, prefix: str, payload: Json, sender: Account) -> list[Event] | str:
    status = payload[f"{prefix}_status"]
    if status != "failed":
        return "single_job" if status in _OUTCOMES else "ci_unfinished"
    if payload.get(f"{prefix}_allow_failure"):
        return "allowed_failure"
    number = payload.get("pipeline_id") or payload["commit"]["id"]
    link = f"{payload['repository']['homepage']}/-/pipelines/{number}"
    event = pipeline(
        place, {"id": number, "status": status, "web_url": link, "ref": payload["ref"], "sha": payload["sha"]}
    )
    assert event.run
    run = event.run.but(job=payload[f"{prefix}_id"])
    return [event.but(author=sender, run=run, text=f"Failed job: {payload[f'{prefix}_name']}")]
