"""`issues`: reads an issue or a pull request, or lists those that match, as plain text.

Code writes each line that does not begin with `>`, so nobody's words can pose as another's. A team or private session
is shown what outsiders wrote only where a member has asked for that.
"""

import re
from dataclasses import dataclass

from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.ci_logs import MOST_CHARS
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import NOBODY, Account, Event, Place
from nightdesk.router.channels.forge.tracker import LISTED, Item, Search
from nightdesk.router.service_jobs.base import ServiceJob
from nightdesk.router.service_jobs.forge import task, writing
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Issues
from nightdesk.shared.db.schema import Owner, SenderRole
from nightdesk.shared.domain.work import pulls
from nightdesk.shared.turns import owners

NUMBER = re.compile(r"\s*([#!]?)([1-9][0-9]{0,8})\s*")
_KINDS = {"is:pr": True, "is:mr": True, "is:issue": False}
_LINE_CHARS = 2000  # a longer one is wrapped, so that it can be paged
_ROLES = {"member": "", "bot": " (bot)", "outsider": " (OUTSIDER)"}
_LEFT_OUT = "[An outsider's words are left out. They are shown once a member's message to you names {}.]"


@dataclass(frozen=True)
class Reader:
    """Whether the session is public, and which of outsiders' words it may read."""

    public: bool
    titles: bool
    texts: bool


async def run(service_job: ServiceJob) -> str:
    asked = Issues.of(service_job.job)
    forge, public = writing.hosted(service_job, asked.source), spaces.is_public(service_job.job.space)
    where = await reachable(forge, asked.repository, public=public)
    with forge.answers():
        if NUMBER.fullmatch(query := asked.query or ""):
            item = await find(forge, where, query, public=public)
            return _page(await _whole(forge, item, await service_job.turn.write(_reader, item)), asked.page or 1)
        return await _listed(forge, where, _search(query, asked.page or 1), await service_job.turn.write(_reader, None))


def _reader(tx: Tx, owner: Owner, item: Item | None) -> Reader:
    """Any member's request releases titles. One that names the item, or was made on it, releases the rest.

    A comment on the session's own pull request doesn't, since every review there would.
    """
    job = owners.SERVICE_JOB.subject(tx, owner)
    session, source = job.session.root, Issues.of(job).source
    if spaces.is_public(session.space):
        return Reader(public=True, titles=True, texts=True)
    asked = writing.requests(tx, session)
    texts = item is not None and any(
        task.names(each, item) or (task.is_made_on(each, source, item) and not pulls.on_thread(session, each.thread))
        for each in asked
    )
    return Reader(public=False, titles=bool(asked), texts=texts)


def _is_outside(author: Account, role: SenderRole) -> bool:
    return role == "outsider" or author == NOBODY


async def reachable(forge: HostedForge, repository: str, *, public: bool) -> Place:
    """Return the repository, unless it has become private and a `public` session asks."""
    where = await forge.where(repository)
    if public and not where.public:
        raise ServiceJobError(f"{repository} is no longer public, so this conversation can't use it.")
    return where


async def find(forge: HostedForge, where: Place, name: str, *, public: bool) -> Item:
    """Return the issue or pull request with a name such as #12. To a `public` session, a confidential one is absent."""
    found = NUMBER.fullmatch(name)
    assert found
    with tolerating(404, 410):
        item = await forge.tracker.item(where, int(found[2]), pull=found[1] == "!")
        if not (public and item.place.confided_by):
            return item
    hint = " A merge request is named as !12." if forge.service == "GitLab" and found[1] != "!" else ""
    raise ServiceJobError(f"{where.repository} has no {name.strip()}.{hint}")


def _search(query: str, page: int) -> Search:
    terms = query.split()
    marks, words = {term.lower() for term in terms}, [term for term in terms if not term.lower().startswith("is:")]
    if unknown := {mark for mark in marks if mark.startswith("is:")} - {*_KINDS, "is:open", "is:closed"}:
        raise ServiceJobError(f"There is no {min(unknown)}. Use is:issue, is:pr, is:open or is:closed.")
    kinds = {_KINDS[mark] for mark in marks if mark in _KINDS}
    kind = kinds.pop() if len(kinds) == 1 else None
    if ("is:open" in marks) != ("is:closed" in marks):
        return Search(words, kind, "open" if "is:open" in marks else "closed", page)
    return Search(words, kind, "all" if words or "is:open" in marks else "open", page)


async def _listed(forge: HostedForge, where: Place, search: Search, reader: Reader) -> str:
    items, lines = await forge.tracker.search(where, search), []
    for item in (item for item in items if not (reader.public and item.place.confided_by)):
        role = await forge.role(item)
        lines.append(_heading(item, _who(item.author, role)))
        lines += _title(item) if reader.titles or not _is_outside(item.author, role) else []
    more = [f"[There may be more on page {search.page + 1}.]"] if len(items) >= LISTED else []
    return "\n".join(lines + more) or "Nothing matches."


def _title(item: Item) -> list[str]:
    return _quoted(headline(item.title, 150))


def _who(account: Account, role: SenderRole) -> str:
    return headline(account.login or "someone", 60) + _ROLES[role]


def _heading(item: Item, who: str) -> str:
    kind = f"{'draft ' if item.draft else ''}{'confidential ' if item.place.confided_by else ''}{item.place.noun}"
    labels = f", labelled {headline(', '.join(item.labels), 150)}" if item.labels else ""
    return f"{item.name}: {item.state} {kind} by {who}{labels}"


async def _whole(forge: HostedForge, item: Item, reader: Reader) -> list[str]:
    (opening, role), *comments = await forge.talk(item)
    lines = [_heading(item, _who(opening.author, role)), item.url]
    left_out, is_held = _LEFT_OUT.format(item.name), _is_outside(opening.author, role) and not reader.texts
    if item.place.pull:
        lines.append(f"From {item.branch or 'a fork'} into {item.base}. To see the change, `checkout` {item.name}.")
    if item.place.pull and item.state == "open":
        runs, conflicts = await forge.condition(item)
        lines += [f"It conflicts with {item.base}."] * conflicts
        lines += [line for event in runs if not is_held for line in _result(event)]  # its author names the workflows
    lines += [*(_title(item) * reader.titles), left_out] if is_held else _quoted(f"{item.title}\n\n{item.body}")
    for event, role in (each for each in comments if not (reader.public and each[0].internal)):
        verdict = {"approved": " approved", "changes_requested": " requested changes"}.get(event.status or "", "")
        note = " in an internal note" if event.internal else ""
        lines += ["", f"{_who(event.author, role)}{verdict}{note}:"]
        if reader.texts or not _is_outside(event.author, role):
            lines += _quoted(f"On {event.line}:\n{event.text}" if event.line else event.text)
        else:
            lines.append(left_out)
    return lines


def _result(event: Event) -> list[str]:
    assert event.run
    run = f", run {event.run.id}" if event.run.id else ""
    return [f"CI {event.status or 'unfinished'}{run}:", *_quoted(headline(f"{event.run.workflow} {event.text}", 300))]


def _quoted(text: str) -> list[str]:
    lines = text.strip().splitlines()
    return [f"> {line[at : at + _LINE_CHARS]}" for line in lines for at in range(0, len(line) or 1, _LINE_CHARS)]


def _page(lines: list[str], number: int) -> str:
    """Return one page. Where a page begins in the middle of someone's words, it says again whose they are."""
    pages, used, speaker = [list[str]()], 0, lines[0]
    for index, line in enumerate(lines):
        if (used := used + len(line) + 1) > MOST_CHARS:
            pages.append([f"{speaker} [continued]"] if line.startswith(">") else [])
            used = len(line)
        pages[-1].append(line)
        speaker = line if index and not lines[index - 1] else speaker
    if number > len(pages):
        return f"There are only {len(pages)} pages."
    return "\n".join(pages[number - 1] + [f"[Page {number} of {len(pages)}.]"] * (len(pages) > 1))
