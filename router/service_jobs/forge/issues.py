"""`issues`: reads an issue or a pull request, or lists those that match, as plain text.

Code writes each line that does not begin with `>`, so nobody's words can pose as another's.
"""

import re

from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.channels.forge.ci_logs import MOST_CHARS
from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Account, Event, Place
from nightdesk.router.channels.forge.tracker import LISTED, Item, Search
from nightdesk.router.service_jobs.base import ServiceJob
from nightdesk.router.service_jobs.forge.writing import hosted
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.operations import Issues
from nightdesk.shared.db.schema import SenderRole

NUMBER = re.compile(r"\s*([#!]?)([1-9][0-9]{0,8})\s*")
_KINDS = {"is:pr": True, "is:mr": True, "is:issue": False}
_LINE_CHARS = 2000  # a longer one is wrapped, so that it can be paged
_ROLES = {"member": "", "bot": " (bot)", "outsider": " (OUTSIDER)"}


async def run(service_job: ServiceJob) -> str:
    asked = Issues.of(service_job.job)
    forge, public = hosted(service_job, asked.source), spaces.is_public(service_job.job.space)
    where = await reachable(forge, asked.repository, public=public)
    with forge.answers():
        if NUMBER.fullmatch(query := asked.query or ""):
            item = await find(forge, where, query, public=public)
            return _page(await _whole(forge, item, public=public), asked.page or 1)
        return await _listed(forge, where, _search(query, asked.page or 1), public=public)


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
    pulls = kinds.pop() if len(kinds) == 1 else None
    if ("is:open" in marks) != ("is:closed" in marks):
        return Search(words, pulls, "open" if "is:open" in marks else "closed", page)
    return Search(words, pulls, "all" if words or "is:open" in marks else "open", page)


async def _listed(forge: HostedForge, where: Place, search: Search, *, public: bool) -> str:
    items, lines = await forge.tracker.search(where, search), []
    for item in (item for item in items if not (public and item.place.confided_by)):
        lines += [_heading(item, _who(item.author, await forge.role(item))), *_quoted(headline(item.title, 150))]
    more = [f"[There may be more on page {search.page + 1}.]"] if len(items) >= LISTED else []
    return "\n".join(lines + more) or "Nothing matches."


def _who(account: Account, role: SenderRole) -> str:
    return headline(account.login or "someone", 60) + _ROLES[role]


def _heading(item: Item, who: str) -> str:
    kind = f"{'draft ' if item.draft else ''}{'confidential ' if item.place.confided_by else ''}{item.place.noun}"
    labels = f", labelled {headline(', '.join(item.labels), 150)}" if item.labels else ""
    return f"{item.name}: {item.state} {kind} by {who}{labels}"


async def _whole(forge: HostedForge, item: Item, *, public: bool) -> list[str]:
    (opening, role), *comments = await forge.talk(item)
    lines = [_heading(item, _who(opening.author, role)), item.url]
    if item.place.pull:
        lines.append(f"From {item.branch or 'a fork'} into {item.base}. To see the change, `checkout` {item.name}.")
    if item.place.pull and item.state == "open":
        runs, conflicts = await forge.condition(item)
        lines += [f"It conflicts with {item.base}."] * conflicts
        lines += [line for event in runs for line in _result(event)]
    lines += _quoted(f"{item.title}\n\n{item.body}")
    for event, role in (each for each in comments if not (public and each[0].internal)):
        verdict = {"approved": " approved", "changes_requested": " requested changes"}.get(event.status or "", "")
        note = " in an internal note" if event.internal else ""
        lines += ["", f"{_who(event.author, role)}{verdict}{note}:"]
        lines += _quoted(f"On {event.line}:\n{event.text}" if event.line else event.text)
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
