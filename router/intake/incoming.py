"""A trigger in normal form, before it is stored. Every source makes these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal

from nightdesk.shared.base.text import headline
from nightdesk.shared.db.schema import SenderRole
from nightdesk.shared.settings.channels import OPEN, Policy

MAX_TEXT_CHARS = 100_000
MAX_FILES_BYTES = 20 * 2**20  # of one trigger


@dataclass(frozen=True)
class Attachment:
    name: str
    content: bytes = field(repr=False)

    @property
    def safe_name(self) -> str:
        """Its name without any folder, short and on one line."""
        return headline(PurePosixPath(self.name.replace("\\", "/")).name[-60:]).strip(".") or "file"


@dataclass(frozen=True)
class Incoming:
    source: str  # the channel's name
    space: str  # who may read it: `team`, `private:NAME` or `public:NAME`
    thread: str  # the conversation's name, within its source and space
    sender: str  # a member's name, or else SOURCE:ACCOUNT
    role: SenderRole  # which the channel must have verified
    text: str
    addressed: bool  # it asks for the agent, and is not just overheard
    kind: str = "message"  # or edit, review, ci, closed, alert, reminder, or one that the rules drop
    key: str | None = None  # from the event's own ids, so that a retry, a double or a poll of it changes nothing
    room: str | None = None  # where its thread is, among others whose latest talk is its context
    room_name: str | None = None  # what people call that place, such as #releases
    # Of CI: success, failure, skipped, cancelled, queued or running. Of a review: approved, changes_requested or
    # commented. Of `closed`: merged or closed. Of an alert: firing, resolved or news.
    status: str | None = None
    written_at: float | None = None  # if the channel vouches for the time, which a sender can't choose
    trace: str | None = None  # its sender's span, if they gave one
    follows: int | None = None  # set on intake: the request that its sender made just before, in another thread
    release_of: int | None = None  # set by a release: the outsider's message that it passes on
    name: str | None = None  # the sender's display name
    mentions: Mapping[str, str] = field(default_factory=dict)  # the names of the accounts that it mentions, by sender
    original: str | None = None  # the whole text, if `text` is trimmed for the prompt
    files: Sequence[Attachment] = ()
    unfetched: Mapping[str, Any] | None = None  # in place of `files`: JSON by which its channel can fetch them later
    # Why its channel knows it for noise. `history` is kept as context for Workers. `deleted` withholds `ref`'s text.
    drop: str | None = None
    relayed: bool = False  # another app posted it in its sender's name, so it can't approve or release
    policy: Policy = OPEN  # its room's settings. The default suits the API and feeds; a chat gives its own
    # Where an answer goes, in JSON that only its channel reads. None: it can't be answered, and reports go home.
    address: Mapping[str, Any] | None = None
    ref: str | None = None  # the channel's id for it, unique in the source. An edit or deletion has its original's
    parents: Sequence[str] = ()  # the refs that it replies to, nearest first. A known one decides its thread
    # What to do if its sender is an outsider who is not heard: tell them how to join, or show it in the home thread.
    unheard: Literal["tell", "show", "ended"] | None = None  # intake sets `ended`, for one whose access has
    # From a forge. A pull request's events carry its `number`, and CI the `branch` and `commit` that it ran on.
    repository: str | None = None
    number: int | None = None
    branch: str | None = None  # never a fork's
    commit: str | None = None
