"""The frames that a machine and the service exchange: one JSON object per WebSocket text message.

The daemon dials `SOCKET_PATH` with a bearer token and sends `Hello`. After `Welcome`, the service sends
`Run` or `Stop` for every job that it still holds open, oldest first, and does so again on each new
connection. The daemon repeats a job's `Result` on each connection until it gets `Ack`. Every frame may
therefore arrive twice, and a repeat changes nothing.
"""

import json
import re
import types
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, Literal, Union, cast, dataclass_transform, get_args, get_origin

VERSION = 2
SOCKET_PATH = "/machines/socket"
ZIPAPP_PATH = "/machines/daemon.pyz"
MIRROR_PATH = "/machines/git"  # followed by /SESSION/FORGE/REPOSITORY, and the rest of git's or Git LFS's own path
MIRROR_HEADER = "Nightdesk-Mirror"  # the address that stands for MIRROR_PATH/SESSION in the sandbox
MAX_MIRROR_REQUEST_BYTES = 10 * 2**20  # as in git's own server
CODE_HEADER = "Nightdesk-Pairing-Code"  # binds the bearer token, which the machine made, to a personal machine

MAX_FRAME_BYTES = 32 * 2**20
MAX_FILES_BYTES = 20 * 2**20  # all files of one result together, before base64
MAX_OUTPUT_CHARS = 16_000
MAX_CALL_BYTES = 2**20
MAX_INSTRUCTIONS_BYTES = 12_000  # of `AGENTS_FILE`

AGENTS_FILE = "AGENTS.md"
REFUSED = 126  # the exit code of a job that the machine would not or could not start
PATCH = "changes.patch"  # the name of a `Diff` result's file
LEFT_OUT = "left-out.txt"  # and of a second, if the patch leaves out changed files: a line for each, with the cause
GAP = "\n[{} bytes left out. To read on, call `output` with offset {}.]\n"  # in a `truncated` command's output

JobState = Literal["exited", "stopped", "timed_out", "unknown"]
# What the machine itself knows in a host's favour: its own flags allow it, a project's setup is running, or its package
# tools are set to it. A mirror is such an index at a private address, which an open network does not cover.
Ground = Literal["machine", "setup", "index", "mirror"]
Access = Literal["open", "downloads", "pending", "refused"]
Outcome = Literal["allowed", "refused"]


class ProtocolError(ValueError):
    """A frame is malformed. The message names the field."""


class Id(str):
    """Marks a field that is safe to use as a file name."""

    PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


def ref_in(wire_id: str) -> str:
    """Return a job's or a session's id as people know it, without its nonce."""
    return wire_id.partition("-")[0]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Tagged:
    """Makes each subclass a frozen dataclass. In JSON, its `type` is its name in lower case, or in `_SPELLINGS`."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Command(Tagged):
    """Run a shell command in the workspace, with no input. Output is stdout and stderr, interleaved."""

    command: str
    timeout_seconds: float | None = None


class Read(Tagged):
    """Return a text file's whole lines from `line` on. Output that stops early says where to go on."""

    path: str
    line: int = 1
    lines: int | None = None  # the most to return


class Search(Tagged):
    """Return the files under `path` whose names match the glob `names`, or their lines that match `pattern`."""

    path: str
    names: str | None = None
    pattern: str | None = None


class Write(Tagged):
    """Create or replace a file, with its parent folders."""

    path: str
    content: str
    base64: bool = False  # whether `content` is bytes in base64, and not text


class Edit(Tagged):
    """Replace the one occurrence of `old`, or `all` of them. Any other count is an error that changes nothing."""

    path: str
    old: str
    new: str
    all: bool = False


class Output(Tagged):
    """Return a page of a running or ended command's output, from a byte offset. None means its end."""

    job: str
    offset: int | None = None
    bare: bool = False  # for a person: the page has no notes, and `Result.span` says where it lies
    backwards: bool = False  # with `bare`, the page ends at the offset


class Fetch(Tagged):
    """Return these files in `Result.files`, by path as given: all of them, or an error."""

    paths: list[str]


class Diff(Tagged):
    """Return the workspace's changes as the file `PATCH`, in `git diff --binary` form.

    `Result.output` names the present state. Given back as `since`, it replaces the first copy as the base.
    """

    since: str | None = None


class Release(Tagged):
    """End every process of the session and its sandbox. The workspace stays, and a later job reopens it."""


class Remove(Tagged):
    """Release the session and delete its folders. Of its `jobs`, the journal keeps only that they have ended."""

    jobs: list[Id]


class Restore(Tagged):
    """Apply a `Diff`'s patch, in base64, to the fresh workspace of a session that was removed."""

    patch: str
    first: str = ""  # shell text that checks out again what the workspace held


class Prepare(Tagged):
    """Give the session a repository's environment, once. Its next command prints what the Worker must know of that.

    If the settings have a setup, the empty `folder` gets a copy of the default branch on which it has run.
    """

    project: str
    folder: str  # relative to the home, or "" for the workspace
    files: dict[str, str]  # base64 of the default branch's settings files, by path
    version: str  # of that branch's lock files
    clone: str  # shell text that puts that branch, and nothing of any task, in the current folder


Operation = Command | Read | Search | Write | Edit | Output | Fetch | Diff | Release | Remove | Restore | Prepare


class Hello(Tagged):
    """The daemon's first frame. `journal` is the job journal's random id, so the service can tell a wiped machine."""

    version: int
    name: str
    journal: str
    system: str  # such as "Linux x86_64"
    sandbox: str | None  # None: commands are refused, and `problem` gives the remedy
    problem: str | None = None
    workspace: str | None = None  # the folder that sessions get a copy of
    folders: list[str] = field(default_factory=list)  # a personal machine's policy, so that Workers can keep to it
    commands: list[str] = field(default_factory=list)
    instance: str = ""  # names the daemon process, and sorts by when that started
    trusts_server: bool = False  # its policy takes an `Answer` as the owner's own
    instructions: str = ""  # the start of the workspace's `AGENTS_FILE`
    sessions: dict[Id, list[Id]] = field(default_factory=dict)  # those at work, with the jobs that may have processes


class Instructions(Tagged):
    """Replaces `Hello.instructions`, when the file has changed."""

    text: str


class Indexes(Tagged):
    """The hosts of the machine's package indexes. It follows `Welcome`, once the tools have been asked."""

    hosts: list[str]


class Programs(Tagged):
    """What a new session finds in its sandbox. It follows `Welcome`, once that is known."""

    tools: str  # such as "git 2.39, python3 3.11, make"
    zone: str  # as `date` gives it when no variable sets one


class Welcome(Tagged):
    machine: str
    results_days: int | None = None  # after which the machine keeps of an acknowledged job only that it has ended


class Strays(Tagged):
    """Follows `Welcome` if some of `Hello.sessions` or their jobs must end, as the service does not know of them."""

    jobs: list[Id]
    sandboxes: list[Id]


class Refused(Tagged):
    """The service's last frame on a connection that it will not serve."""

    reason: str
    revoked: bool = False
    retry: bool = False  # the cause may pass, so the daemon should keep dialling


class Run(Tagged):
    """Start a job, unless the journal knows it.

    A session's jobs start in the order sent, and any but a `Command` ends before the next one starts.
    A `public` session works for outside readers: it gets an empty workspace and never runs unsandboxed.
    """

    job: Id
    session: Id
    operation: Operation
    public: bool = False
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # variables for a `Command`
    hatch: bool = False  # the session's processes may send `Call`s, until it is released
    variables: dict[str, str] = field(default_factory=dict)  # with no secret in them, so also for a project's setup
    authority: str = ""  # PEM: the issuer of every `HostDecision.certificate`, for the sandbox to trust
    space: str = ""  # sessions share a project's prepared environment only within one space
    repositories: dict[str, str] = field(default_factory=dict)  # the granted ones' addresses, by FORGE/REPOSITORY
    forwards: dict[str, int] = field(default_factory=dict)  # each granted HOST:PORT's port on the sandbox's loopback


class Stop(Tagged):
    """End a job and all its descendants. A job that has not started is recorded as stopped and never runs."""

    job: Id
    session: Id


class Result(Tagged):
    """How a job ended. A failed file operation has exit code 1, and its cause as output."""

    job: Id
    state: JobState
    exit_code: int | None = None
    signal: int | None = None
    output: str = ""  # at most MAX_OUTPUT_CHARS: the head and tail of anything longer
    truncated: bool = False
    files: dict[str, str] = field(default_factory=dict)  # base64
    spliced: bool = False  # a line of the output was drawn over in part, so a piece of a secret may stand anywhere
    span: list[int] = field(default_factory=list)  # of a bare `Output`: its start and end, and the size of the whole
    refusals: list[str] = field(default_factory=list)  # why its session's connections were refused while it ran


class Asking(Tagged):
    """The job waits for the machine's owner to approve it, on the machine."""

    job: Id


class Allowed(Tagged):
    """The machine's owner has approved the job that it was `Asking` about."""

    job: Id


class Answer(Tagged):
    """The owner's answer to `Asking`, given on the service. It counts only if the machine's policy says so."""

    job: Id
    allow: bool


class Ack(Tagged):
    job: Id


class Call(Tagged):
    """A thinker's command. The daemon vouches for `session`; the rest is the thinker's. It repeats until `Return`."""

    session: Id
    call: Id
    request: str  # base64 of the command's words, each ended by NUL, and then its input


class Return(Tagged):
    session: Id
    call: Id
    exit_code: int
    output: str = ""
    error: str = ""


class HostQuestion(Tagged):
    """A process of the session wants to connect to this host. Its name has not been looked up."""

    session: Id
    host: str
    ground: Ground | None = None
    asks: bool = True  # False for a connection that is open already, about which no person is to be asked


class HostDecision(Tagged):
    """Answers the `HostQuestion` with the same first three fields. A yes holds until `ForgetDecisions`."""

    session: Id
    host: str
    ground: Ground | None
    access: Access
    reason: str = ""  # for the Worker: why it can't connect, or can only download
    wait_seconds: float = 0  # how long a pending connection waits for `ForgetDecisions` before it is refused
    named: bool = False  # the host is on a list, and does not owe its access to an open network
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # the real values, by placeholder
    certificate: str = field(default="", repr=False)  # PEM, with its key, if the proxy is to open TLS


class ForgetDecisions(Tagged):
    """What is allowed has changed, so every `HostDecision` is void."""


class Connections(Tagged):
    """How many connections a session has made to a host, or been refused, since the last such frame."""

    session: Id
    host: str
    outcome: Outcome
    count: int
    setup: str | None = None  # the project whose setup made them, if the host is public. "" is the workspace


FromMachine = Hello | Instructions | Indexes | Programs | Result | Asking | Allowed | Call | HostQuestion | Connections
FromService = Welcome | Strays | Refused | Run | Stop | Answer | Ack | Return | HostDecision | ForgetDecisions


def encode(frame: FromMachine | FromService) -> str:
    return json.dumps(to_json(frame))


def from_machine(message: str | bytes) -> FromMachine:
    return cast(FromMachine, _decode(message, FromMachine))


def from_service(message: str | bytes) -> FromService:
    return cast(FromService, _decode(message, FromService))


def operation_from_json(value: object) -> Operation:
    return cast(Operation, _parse(value, Operation, "operation"))


def to_json(value: Any) -> Any:
    if not is_dataclass(value):
        return value
    return {"type": _tag(type(value))} | {f.name: to_json(getattr(value, f.name)) for f in fields(value)}


_SPELLINGS: dict[type, str] = {HostQuestion: "knock", HostDecision: "ruling", ForgetDecisions: "rethink"}


def _tag(cls: type) -> str:
    return _SPELLINGS.get(cls) or cls.__name__.lower()


def _decode(message: str | bytes, kind: object) -> Any:
    try:
        value = json.loads(message)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"frame is not JSON: {error}") from None
    return _parse(value, kind, "frame")


def _parse(value: object, kind: Any, where: str) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    if origin in (types.UnionType, Union) and types.NoneType in options:
        return None if value is None else _parse(value, options[0], where)
    if origin is types.UnionType and isinstance(value, dict):
        return _parse_tagged(value, options, where)
    if origin is list and isinstance(value, list):
        return [_parse(item, options[0], where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {_parse(key, options[0], where): _parse(item, options[1], where) for key, item in value.items()}
    if origin is Literal and value in options:
        return value
    if kind is Id and isinstance(value, str) and Id.PATTERN.fullmatch(value):
        return Id(value)
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ProtocolError(f"{where} has a wrong type or value")


def _parse_tagged(value: dict[str, object], classes: tuple[Any, ...], where: str) -> Any:
    """Parse the class that `type` names. Unknown fields are skipped, so either side can add some within a version."""
    cls = next((cls for cls in classes if _tag(cls) == value.get("type")), None)
    if cls is None:
        raise ProtocolError(f"{where}.type must be one of: {', '.join(map(_tag, classes))}")
    arguments = {}
    for f in fields(cls):
        if f.name in value:
            arguments[f.name] = _parse(value[f.name], f.type, f"{_tag(cls)}.{f.name}")
        elif f.default is MISSING and f.default_factory is MISSING:
            raise ProtocolError(f"{_tag(cls)}.{f.name} is missing")
    return cls(**arguments)
