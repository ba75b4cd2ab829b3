"""What every forge can be asked to do with issues and pull requests. Nothing here approves, merges or closes one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nightdesk.router.channels.forge.events import Account, Json, Place
from nightdesk.router.intake.incoming import Attachment

LISTED = 30  # on one page of a search
_HUNK = re.compile(r"@@ -([0-9]+)(?:,[0-9]+)? \+([0-9]+)")
_DRAFT = re.compile(r"(?i)\A(?:\s*(?:draft:|wip:|\[(?:draft|wip)\]|\(draft\)))+\s*")


@dataclass(frozen=True)
class Item:
    """An issue or a pull request. One from a search may lack the fields from `branch` on."""

    place: Place
    title: str
    body: str
    url: str
    state: Literal["open", "closed", "merged"]
    author: Account
    labels: Sequence[str]
    draft: bool = False
    branch: str | None = None  # None for a fork's, whose name anybody can choose
    base: str = ""
    head: str = ""
    conflicts: bool = False  # as far as the forge has worked out
    data: Json = field(default_factory=dict, repr=False)  # the forge's own object

    @property
    def name(self) -> str:
        return f"{'!' if 'iid' in self.data and self.place.pull else '#'}{self.place.number}"


@dataclass(frozen=True)
class Search:
    words: Sequence[str] = ()
    pulls: bool | None = None  # None for both kinds
    state: Literal["open", "closed", "all"] = "open"
    page: int = 1


@dataclass(frozen=True)
class Remark:
    """An inline comment, on a line of a file's new version."""

    path: str
    line: int
    text: str


@dataclass(frozen=True)
class Patch:
    old_path: str
    text: str

    @property
    def lines(self) -> dict[int, int | None]:
        """The new version's lines that the patch shows, each with its old number, or None if it was added."""
        lines, old, new = dict[int, int | None](), 0, None
        for line in self.text.split("\n"):
            if hunk := _HUNK.match(line):
                old, new = int(hunk[1]), int(hunk[2])
            elif new is not None and line[:1] in (" ", "+", "-"):
                if line[0] != "-":
                    lines[new] = old if line[0] == " " else None
                old, new = old + (line[0] != "+"), new + (line[0] != "-")
        return lines


def titled(item: Item | None, title: str | None, draft: bool | None, mark: str) -> str:
    """Return a pull request's title on a forge where a `mark` at its start is what makes it a draft."""
    title = title or (item.title if item else "")
    if draft is None and not (item and item.draft):
        return title
    return ((mark if draft in (True, None) else "") + _DRAFT.sub("", title))[:255]


class Tracker(ABC):
    """One forge's issues and pull requests. Texts arrive safe to post, and each method may raise `ChannelError`."""

    @abstractmethod
    async def item(self, where: Place, number: int, *, pull: bool) -> Item:
        """Return an issue or pull request. `pull` counts only where the two are numbered apart."""

    @abstractmethod
    async def search(self, where: Place, search: Search) -> list[Item]:
        """Return one page of this repository's matches. Words never act as the forge's own search operators."""

    @abstractmethod
    async def file_issue(self, where: Place, title: str, body: str) -> Item: ...

    @abstractmethod
    async def issues_by(self, where: Place, author: Account) -> list[Item]:
        """Return the account's latest issues, from a list that is never behind, as a search may be."""

    @abstractmethod
    async def open_pull(self, where: Place, branch: str, base: str, title: str, body: str, *, draft: bool) -> Item:
        """Return the branch's open pull request, opening one if it has none."""

    @abstractmethod
    async def edit(self, item: Item, title: str | None, body: str | None, draft: bool | None = None) -> None:
        """Change what is not None."""

    @abstractmethod
    async def labels(self, repository: str) -> list[str]: ...

    @abstractmethod
    async def add_labels(self, item: Item, labels: Sequence[str]) -> None: ...

    @abstractmethod
    async def ask_to_review(self, item: Item, login: str) -> None:
        """Add a reviewer. A repeat changes nothing."""

    @abstractmethod
    async def patches(self, item: Item) -> Mapping[str, Patch]:
        """Return a pull request's changes, by each file's new path."""

    @abstractmethod
    async def review(self, item: Item, text: str, remarks: Sequence[Remark], is_there: Callable[[str], bool]) -> None:
        """Post a review with no verdict, leaving out what `is_there` from an earlier try."""

    @abstractmethod
    async def upload(self, place: Place, image: Attachment) -> str:
        """Store an image for those who can read this issue or pull request, and return its address."""

    @abstractmethod
    async def rerun(self, repository: str, run: str) -> None:
        """Start a run's failed jobs again."""

    @abstractmethod
    async def is_protected(self, repository: str, branch: str) -> bool: ...

    @abstractmethod
    async def commit_address(self, repository: str, login: str) -> str:
        """Return a mail address by which the forge knows the account in a commit, and which reveals nothing."""
