"""What a job is to do. An operation is stored as JSON, with the fields that it was given and in their order.

An operation that the service only passes on to a machine has no class here: the daemon's protocol describes it.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, dataclass_transform

import sqlalchemy as sa

if TYPE_CHECKING:
    from nightdesk.shared.db.schema import Job

OnFiles = Literal["read", "search", "write", "edit", "fetch", "put", "diff", "restore"]
OnMachine = Literal["command", "output", "prepare", "release", "remove"] | OnFiles
OnForge = Literal["checkout", "propose", "publish", "ci_log", "rerun", "issues", "post"]
ByService = Literal["page", "recall", "speak", "mcp", "mind_copy", "mind_branch", "mind_merge"] | OnForge
_CLASSES: dict[str, type["Operation"]] = {}


@dataclass_transform(kw_only_default=True)
class Operation:
    """Fields are not validated, so an earlier release's operation, or one that a purge has blanked, still loads."""

    type: OnMachine | ByService
    purged = False

    def __init_subclass__(cls, type: OnMachine | ByService) -> None:
        cls.type, _CLASSES[type] = type, cls

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields if "type" in fields else {"type": self.type} | fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{self.__class__.__name__}({vars(self)})"

    @classmethod
    def of(cls, job: "Job") -> Self:
        """Return the operation of a job that is known to be of this class."""
        assert isinstance(job.operation, cls)
        return job.operation

    def changed(self, **fields: object) -> Self:
        """Return a copy to assign to the job. A change made in place to a stored operation would not be saved."""
        return self.__class__(**vars(self) | fields)


def load(stored: Mapping[str, Any]) -> Operation:
    return _CLASSES.get(stored["type"], Operation)(**stored)


class Column(sa.TypeDecorator[Operation]):
    impl = sa.JSON
    cache_ok = True

    def process_bind_param(self, value: Operation | None, dialect: sa.Dialect) -> dict[str, Any]:
        return vars(value)

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Operation:
        return load(value)


class Command(Operation, type="command"):
    command: str
    timeout_seconds: float | None = None
    checks_out: str | None = None  # the folder in the workspace that this checks a repository out into
    serves: str | None = None  # the stdio MCP server that this runs. The fields below are for those
    folder: str = ""  # where its FIFOs are
    greeting: dict[str, str] | None = None  # its answer to the handshake

    @property
    def started_as(self) -> list[Any]:
        """The server's own command, and whether its session was speculative then."""
        return list(vars(self)["as"])


class Put(Operation, type="put"):
    path: str
    file: int
    temporary: bool = False  # the stored file is deleted afterwards


class Fetch(Operation, type="fetch"):
    paths: list[str]
    temporary: bool = False  # the fetched files are deleted once their service job has ended


class Diff(Operation, type="diff"):
    since: str | None = None
    wakes: int | None = None  # the fork that waits for it
    seen: list[int] | None = None  # how far the session had got, in a diff that is made for people to look at


class Restore(Operation, type="restore"):
    file: int | None
    first: str = ""


class Checkout(Operation, type="checkout"):
    source: str
    repository: str
    ref: str | None
    first: bool = False  # a follower's, which it waits for before its first step


class Propose(Operation, type="propose"):
    pull: int
    title: str | None
    body: str | None
    draft: bool | None = None
    reviewers: list[str] | None = None
    labels: list[str] | None = None
    images: list[str] | None = None  # paths in the sandbox
    by: str | None = None  # the person who opens it, if the Worker does not
    commits: str = ""  # for them, the paths to commit first: base64, each ended by NUL
    result: str | None = None  # kept while the last step brings the checkout in line with what was sent


class Publish(Operation, type="publish"):
    """Send a session's held pull requests with its last `report`, or else the one pull request that was `approved`."""

    report: str | None = None
    files: Sequence[int] = ()
    approved: int | None = None
    bundle: int | None = None  # the commits that the approver was shown
    public: bool | None = None  # whether the repository was public then
    told: bool = False  # people have heard that it waits for the forge to accept the token


class CiLog(Operation, type="ci_log"):
    source: str
    repository: str
    run: str
    job: str | None = None
    line: int | None = None


class Rerun(Operation, type="rerun"):
    source: str
    repository: str
    run: str
    sent: bool = False


class Issues(Operation, type="issues"):
    source: str
    repository: str
    query: str | None = None
    page: int | None = None


class Post(Operation, type="post"):
    """Comment `on` an issue, review a pull request with `inline` comments, or file an issue with this `title`."""

    source: str
    repository: str
    text: str
    on: str | None = None
    title: str | None = None
    inline: list[str] | None = None
    images: list[str] | None = None  # paths in the sandbox
    footer: str | None = None  # the images, once they are uploaded
    sent: bool = False  # so a repeat must first look whether it arrived


class Page(Operation, type="page"):
    url: str
    offset: int


class Recall(Operation, type="recall"):
    space: str
    arguments: dict[str, Any]


class Speak(Operation, type="speak"):
    """Look up a place. Then post `text` there, or else add the `schedule`, or else post the session's outcome."""

    request: int
    to: str
    text: str | None = None
    mention: list[str] | None = None
    schedule: dict[str, Any] | None = None
    shares: bool = False  # it is a `share`, for which an unknown name begins a thread


class Mcp(Operation, type="mcp"):
    server: str
    call: str | None  # the tool to call. With None, the server's tools are listed: all, or `only` one
    only: str | None = None
    arguments: str = "{}"
    begun: bool = False  # it has its stdio server to itself
    sent: bool = False


class Branch(Operation, type="mind_branch"):
    title: str


class Merge(Operation, type="mind_merge"):
    approval: int
