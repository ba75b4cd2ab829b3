"""The events that all forges have in common, and the trigger that each becomes."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from nightdesk.router.channels.base import Address, UnreadableError
from nightdesk.router.channels.forge import markdown
from nightdesk.router.channels.forge.closing_keywords import BREAK
from nightdesk.router.channels.payloads import json_digest
from nightdesk.router.intake import commands
from nightdesk.router.intake.edits import DELETED
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.spaces import public_space
from nightdesk.shared.db.schema import SenderRole

Json = dict[str, Any]

digest = partial(json_digest, length=20)

BY_OTHER = "edited_by_other"
FACTS = ("ci", "closed", "conflict")  # kinds that are nobody's words, whoever caused them

_OUTCOMES = {"failure": "failed", "success": "passed", "cancelled": "was cancelled", "skipped": "was skipped"}


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    def but(self, **changes: Any) -> Self:
        return self.model_validate(dict(self) | changes)


class Account(_Frozen):
    login: str
    id: int | None = None
    name: str | None = None
    bot: bool = False

    def same(self, other: "Account") -> bool:
        return self.id == other.id if self.id and other.id else self.login.lower() == other.login.lower()


NOBODY = Account(login="(unknown)", bot=True)


class Place(_Frozen):
    """A repository, or one of its issues or pull requests."""

    repository: str
    public: bool  # of the repository
    id: int | None = None  # the repository's, which a new name doesn't change
    number: int | None = None
    pull: bool = False
    confided_by: Account | None = None  # the author of a confidential issue, who can read it whoever they are
    mailed: bool | None = None  # its comments are mailed to people with no account. None: that has to be asked

    @classmethod
    def at(cls, address: Address) -> Self:
        return cls(**{field: address[field] for field in ("repository", "public", "number", "pull")})

    @property
    def noun(self) -> str:
        return "pull request" if self.pull else "issue"

    def thread(self, source: str) -> str:
        sign = "!" if self.pull and source == "gitlab" else "#"
        return f"{self.repository}{sign}{self.number}" if self.number else self.repository

    @property
    def address(self) -> Address:
        return {"repository": self.repository, "number": self.number, "pull": self.pull, "public": self.public}


class Run(_Frozen):
    workflow: str
    commit: str
    branch: str | None  # None for a run on a fork
    link: str | None
    id: str | None = None  # what `ci_log` takes
    job: int | None = None  # set if the event came from one failed job; the run's details must then be fetched


class Event(_Frozen):
    place: Place
    key: str  # unique in the repository
    kind: str = "message"
    author: Account = NOBODY
    editors: tuple[Account, ...] = ()  # others who edited the text, as far as the forge tells
    text: str = ""
    status: str | None = None
    drop: str | None = None
    ref: str | None = None
    parent: str | None = None
    title: str | None = None  # of a new issue or pull request
    line: str | None = None  # the file and line of an inline comment
    reply_to: str | None = None  # the review thread or discussion that an answer belongs in
    internal: bool = False  # a note that only the project's own people can read
    assignee: Account | None = None
    run: Run | None = None
    stub_at: str | None = None  # the time of a webhook that says too little, so that its events must be looked up
    version: str = ""  # makes a poll look again at an event whose key is not final

    def edited(self, when: object, by: Account | None = None) -> "Event":
        """Return this event as an edit. `when` keeps its key unique. An edit by another is dropped until judged."""
        key = f"{self.key}/edit/{digest([self.title, self.text, when])}"
        event = self.but(kind="edit", key=key, status=None)
        return event.but(editors=(by,), drop=BY_OTHER) if by and not by.same(self.author) else event

    def deleted(self) -> "Event":
        return Event(place=self.place, key=f"{self.ref}/deleted", ref=self.ref, drop=DELETED)


def ignored(place: Place, author: Account, what: str, payload: Json, reason: str, kind: str = "message") -> Event:
    """Return a dropped event, under a key of its own so that it never hides an event that counts."""
    return Event(place=place, key=f"ignored/{digest(payload)}", kind=kind, author=author, text=what, drop=reason)


def assignment(place: Place, author: Account, assignee: Account, time: str, link: str) -> Event:
    """Return an assignment event. It quotes nothing, or an outsider's words could pass for the assigner's."""
    key = f"{'pull' if place.pull else 'issue'}/{place.number}/assigned/{assignee.login}/{time}"
    text = f"Assigned this {place.noun} to {assignee.login}: {link}"
    return Event(place=place, key=key, author=author, assignee=assignee, text=text)


def ending(place: Place, author: Account, *, merged: bool, version: str) -> Event:
    """Return a merge or close event. `version` tells it from an earlier end of a reopened pull request."""
    status = "merged" if merged else "closed"
    text = "The pull request was merged." if merged else "The pull request was closed without being merged."
    key = f"pull/{place.number}/{status}/{version}"
    return Event(place=place, key=key, kind="closed", status=status, author=author, text=text)


def conflict(place: Place, head: str, base: str) -> Event:
    """Return the event of a pull request that can't be merged. There is one for each head, however the base moves."""
    text = f"This pull request conflicts with {base}. Run `git fetch && git merge origin/{base}`, resolve it, and push."
    return Event(place=place, key=f"pull/{place.number}/conflict/{head}", kind="conflict", text=text)


@contextmanager
def reading(service: str) -> Iterator[None]:
    """Turn any error from a payload of the wrong shape into `UnreadableError`."""
    try:
        yield
    except KeyError as error:
        raise UnreadableError(f"this is not in {service}'s format: it lacks the field {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise UnreadableError(f"this is not in {service}'s format: {str(error).splitlines()[0][:200]}") from None


def load(body: bytes | str) -> Json:
    if not isinstance(payload := json.loads(body), dict):
        raise ValueError("it is not a JSON object")
    return payload


def trigger(source: str, event: Event, me: Account | None, role: SenderRole, sender: Callable[[str], str]) -> Incoming:
    """Return the event's trigger, in `team` or a public space. The caller applies the repository's settings."""
    place, run = event.place, event.run
    text, addressed = _words(event, me)
    kind, drop = event.kind, event.drop
    if kind in FACTS:
        role, addressed = "bot", False
    elif me and me.same(event.author):
        kind, addressed = "echo", False
    elif event.assignee and not addressed:
        drop = drop or "assigned_to_other"
    thread, room = place.thread(source), place.repository if place.number else None
    if run and not place.number and run.branch:
        thread = room = f"{place.repository}@{run.branch}:{run.workflow}"
    elif run and not place.number:
        drop = drop or "fork"
    extras = {name: value for name in ("reply_to", "internal") if (value := getattr(event, name))}
    prefix = place.repository.lower()
    public = place.public and place.number and not event.internal and not place.confided_by
    space = public_space(source, place.repository) if public else spaces.TEAM
    if place.mailed and not event.internal:
        space, extras = public_space(source, thread), extras | {"mailed": True}
    return Incoming(
        source=source,
        space=space,
        thread=thread,
        room=room,
        room_name=place.repository,
        sender=sender(event.author.login),
        name=event.author.name or event.author.login,
        role=role,
        kind=kind,
        status=event.status,
        text=text,
        addressed=addressed and not drop,
        drop=drop,
        key=f"{prefix}/{event.key}",
        ref=event.ref and f"{prefix}/{event.ref}",
        parents=[f"{prefix}/{event.parent}"] if event.parent else (),
        address={**place.address, **extras} if place.number else None,
        unheard="show" if addressed or (event.title is not None and kind == "message" and not place.pull) else None,
        repository=place.repository,
        # With no number, an internal note is kept from a session that answers in public.
        number=place.number if place.pull and not (event.internal and place.public) else None,
        branch=run.branch if run else None,
        commit=run.commit if run else None,
    )


def offline(source: str, events: list[Event]) -> list[Incoming]:
    """Return the events' triggers with no settings at hand, taking our own login to be `nightdesk`."""
    me = Account(login="nightdesk")
    first, *rest = (
        trigger(source, event, me, "bot" if event.author.bot else "member", lambda login: f"{source}:{login}")
        for event in events
    )
    return [first, *(each for each in rest if not each.drop)]


def _words(event: Event, me: Account | None) -> tuple[str, bool]:
    """Return the trigger's text, and whether it is addressed to us."""
    if run := event.run:
        outcome = _OUTCOMES.get(event.status or "", f"is {event.status}")
        where = f"{run.branch or 'a fork'} at {run.commit[:12]}"
        lines = [f"CI {outcome}: {run.workflow} in {event.place.repository}, on {where}", event.text, run.link]
        return "\n".join(filter(None, [*lines, run.id and f"run: {run.id}"])), False
    if event.assignee:
        return event.text, me is not None and me.same(event.assignee)
    text, addressed = event.text.replace("\r\n", "\n").strip(), False
    if me:
        handle = rf"@{re.escape(me.login.removesuffix('[bot]'))}(?:\[bot\])?(?![\w/-]|\.\w)"
        if typed := re.fullmatch(rf"(?i)`?{handle}[\s,:]+/?({commands.WITH_ID})`?", text.replace(BREAK, "")):
            text = f"@{me.login} /{typed[1]}"
        addressed = any(markdown.mentions(words, handle) for words in (event.title or "", text))
        text = re.sub(rf"(?i)\A{handle}[\s,:]*(?=[^\s,:])", "", text)
    if event.title is not None:
        text = f"{event.place.noun.capitalize()}: {event.title}\n\n{text}".strip()
    elif event.line and not commands.COMMAND.fullmatch(text):
        text = f"On {event.line}:\n{text}"
    return text, addressed
