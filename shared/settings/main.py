"""The settings, read from `nightdesk.toml` and overridden by `NIGHTDESK_*` environment variables.

The comment at the end of a setting's line is its description in the manual.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    Field,
    HttpUrl,
    SecretStr,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from nightdesk.shared.base import age, host_patterns, spaces, written_files
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import channels
from nightdesk.shared.settings import mcp as mcp_settings
from nightdesk.shared.settings.agents import Agent
from nightdesk.shared.settings.channel_registry import channel_names
from nightdesk.shared.settings.rules import Rule
from nightdesk.shared.settings.section import Seconds, Section, Url, shaped
from nightdesk.shared.settings.sso import Sso

log = logging.getLogger(__name__)

FILE = "nightdesk.toml"
PREFIX = "NIGHTDESK_"
SANDBOX_PATH = "/machines/sandbox"  # the route at which pool machines fetch [sandbox]
PERSON = r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$"
_COMMAND_VARIABLES = ("NIGHTDESK_DATA", "NIGHTDESK_URL")
_ROLES = ("router", "worker", "watchdog", "summary")

_WITH_PEOPLE = channel_names("chat", "forge")
_CHANNELS = f"{', '.join(_WITH_PEOPLE[:-1])} or {_WITH_PEOPLE[-1]}, then a colon and"
_PLACE = rf"({'|'.join(_WITH_PEOPLE)}):\S+"
Identity = Annotated[
    str, shaped(rf"sso:\S+|{_PLACE}", f"sso, {_CHANNELS} an account, with no spaces, as in slack:U0123ABCD")
]
Place = Annotated[str, shaped(_PLACE, f"{_CHANNELS} a place, with no spaces, as in slack:C0123ABCD")]
Person = Annotated[str, shaped(PERSON[:-1], "a name of up to 64 ASCII letters, digits and . _ @ -, as in member-1")]
Variable = Annotated[str, shaped(r"[A-Za-z_][A-Za-z0-9_]{0,63}", "letters, digits and underscores, as in NODE_ENV")]
Space = Annotated[str, shaped(spaces.PATTERN[:-1], "team, or private: or public: and a name")]
Name = Annotated[
    str, shaped(r"(?!\s)[^\x00-\x1f\x7f-\x9f]+(?<!\s)", "some text on one line, with no space at either end")
]


class Endpoint(Section):
    """Where a model is served. What a role leaves unset comes from `[models]`."""

    api_base: Url | None = None  # The model's address. Unset: its provider's usual one.
    api_key: SecretStr | None = None  # The key for that address. Unset: the provider's variable.
    context_tokens: int | None = Field(None, ge=1000)  # The context window. Unset: the known one, else 32,000.
    timeout_seconds: Seconds | None = None  # The longest call, or silence in a stream. Unset: 300.
    vision: bool | None = None  # Whether the model is sent images. Unset: as litellm says, else true.


class Model(Endpoint):
    name: str = Field(min_length=1)  # The model's name in litellm. It must support tool calls.
    fallbacks: list["Model"] = []  # Models to try in order when a call fails.
    options: dict[str, Any] = {}  # Passed to litellm with each call, such as `reasoning_effort`.

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value


class Models(Endpoint):
    router: Model | None = None  # The light model, which decides what to do with each trigger.
    worker: Model | None = None  # The strong model, which does the tasks.
    watchdog: Model | None = None  # The model that judges sessions' progress. Unset: the Router's.
    summary: Model | None = None  # The model that writes summaries and recaps. Unset: the Router's.
    embedding: Model | None = None  # Finds the past by meaning: `local`, or a litellm name. Unset: by words alone.
    choices: dict[str, Model] = {}  # More models, by short name, for forks, thinkers and replays.
    attempts: int = Field(8, ge=1)  # Tries for a request that fails while the model answers others.
    summary_seconds: Seconds = 30  # How long the rebuild of a context waits for new summaries.

    @field_validator("embedding")
    @classmethod
    def _one_model(cls, model: Model | None) -> Model | None:
        if model and model.fallbacks:
            raise ValueError("takes no fallbacks, since two models' vectors can't be compared")
        return model


class Tcp(Section):
    to: Annotated[str, shaped(r"([\w.-]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}", "HOST:PORT")]  # The server, as `HOST:PORT`.
    port: int = Field(ge=1024, lt=32768)  # Where commands find it, on their own `127.0.0.1`.
    spaces: list[Annotated[str, shaped(r"team|private:\S+", "team or a private space")]] = ["team"]  # Who gets it.
    investigate: bool = False  # Investigations in those spaces get it too.


class Sandbox(Section):
    kind: Literal["auto", "docker", "bubblewrap", "host"] = "auto"  # `auto` is Docker, else bubblewrap.
    mounts: list[Path] = []  # Folders that commands may read. Each one's `bin/` goes on `PATH`.
    network: Literal["ask", "internet", "none"] = "ask"  # What commands can reach.
    allow_hosts: list[host_patterns.Limit] = []  # If set, commands reach only these hosts, and nobody is asked.
    allow_private: list[str] = []  # Private names, addresses or ranges that commands may reach, with optional ports.
    tcp: list[Tcp] = []  # Servers that commands may reach with any protocol, such as a database or SSH.
    variables: dict[Variable, str] = {}  # Environment variables for commands. They are not masked.
    image: str | None = None  # The Docker image. Unset: the built-in one.
    memory_mb: int | None = Field(None, gt=0)  # Each session's memory. Unset: 4096.
    cpus: float | None = Field(None, gt=0)  # Each session's processors, under Docker. Unset: 2.
    processes: int | None = Field(None, gt=0)  # Each session's processes and threads. Unset: 2048.
    disk_mb: int | None = Field(None, gt=0)  # What each session may add to the disk. Unset: 20480.
    environments_mb: int | None = Field(None, gt=0)  # Each machine's disk for prepared environments. Unset: 20480.

    @field_validator("tcp")
    @classmethod
    def _each_once(cls, granted: list[Tcp]) -> list[Tcp]:
        if not len({each.to for each in granted}) == len({each.port for each in granted}) == len(granted):
            raise ValueError("each entry needs a `to` and a `port` of its own")
        return granted

    @field_validator("variables")
    @classmethod
    def _as_spelled(cls, variables: dict[str, str]) -> dict[str, str]:
        """Restore the case of names that came from the environment, which pydantic-settings lowers."""
        start = f"{PREFIX}SANDBOX__VARIABLES__"
        spelled = {name[len(start) :].lower(): name[len(start) :] for name in os.environ if name.startswith(start)}
        return {spelled.get(name, name): value for name, value in variables.items()}


class Router(Section):
    batch_seconds: float = Field(3, ge=0, le=3600)  # How long overheard talk waits, to be read in one batch.
    sender_per_minute: int = Field(120, ge=1)  # One sender's triggers a minute. Commands get twice as many.
    mirrors_mb: int = Field(51200, gt=0)  # Each router's disk for mirrors of repositories that are not in use.
    linger_seconds: float = Field(5, ge=0, le=3600)  # How long `nightdesk router` takes requests after SIGTERM.


class Worker(Section):
    slots: int = Field(100, ge=1)  # Turns that one process runs at once. A waiting session holds no slot.
    max_steps: int = Field(500, ge=1)  # Model calls that a session may make without being addressed again.
    fork_depth: int = Field(2, ge=0)  # How deep forks may nest. 0 removes the `fork` tool.
    fork_count: int = Field(10, ge=1)  # Forks that one task may have.
    propose: bool = False  # Lets Workers propose changes to the agent files.
    remind_seconds: Seconds = 3600  # When a waiting session gets its one reminder.
    drain_seconds: float = Field(25, ge=0, le=3600)  # How long model calls and requests may go on after SIGTERM.


class Watchdog(Section):
    lease_seconds: Seconds = 15  # How long a dead process's work waits before another takes it over.
    judge_seconds: Seconds = 300  # The time between judgements of an active session.


class Idle(Section):
    enabled: bool = False  # Lets the agent think while the team's space is quiet.
    first_seconds: Seconds = 5  # The first wait. It doubles after each thought.
    longest_seconds: Seconds = 1800  # The longest wait.
    daily_calls: int = Field(200, ge=0)  # Model calls a day.
    daily_sessions: int = Field(3, ge=0)  # Sessions that it may start in a day.
    daily_messages: int = Field(3, ge=0)  # Messages that it may send in a day.


class Thinkers(Section):
    max_hops: int = Field(8, ge=1)  # How many times in a row thinkers may wake each other.
    step_seconds: Seconds = 3600  # The longest run of a thinker's `step`.


class Budget(Section):
    daily_usd: float = Field(20, ge=0)  # The service's cap for each day, in UTC.
    daily_tokens: int | None = Field(None, ge=0)  # The same in tokens. Unset: 50 million, for unpriced models.
    person_daily_usd: float = Field(10, ge=0)  # The daily cap for one person's sessions.
    person_daily_tokens: int | None = Field(None, ge=0)  # In tokens. Unset: 25 million, for unpriced models.
    session_usd: float = Field(5, gt=0)  # The cap for one session and its forks.
    session_tokens: int | None = Field(None, gt=0)  # In tokens. Unset: 10 million, for unpriced models.
    unasked_messages: int = Field(50, ge=0)  # Messages a day that nobody asked for.


class Log(Section):
    format: Literal["text", "json"] | None = None  # The form of log lines. Unset: `text` for `up`, else `json`.
    level: Literal["debug", "info", "warning", "error"] | None = None  # Unset: `warning` for `up`, else `info`.


class Tracing(Section):
    endpoint: HttpUrl | None = None  # Where OpenTelemetry traces go by OTLP over HTTP. Unset: none are made.
    headers: dict[mcp_settings.HeaderName, mcp_settings.HeaderValue] = {}  # Sent with them, such as a key.
    service: str = Field("nightdesk", min_length=1)  # Their `service.name`.
    sample: float = Field(1, ge=0, le=1)  # The share of traces that are sent.
    text_spaces: list[Space] = []  # Whose prompts, replies and commands they hold. `private:*` and `public:*` work too.

    @field_validator("endpoint")
    @classmethod
    def _holds_no_key(cls, url: HttpUrl | None) -> HttpUrl | None:
        if url and (url.username or url.password or url.query):
            raise ValueError("must have no user, password or query. Put a key in `headers`")
        return url


class Outbox(Section):
    webhook_url: HttpUrl | None = None  # Where to post the messages that no channel carries.
    webhook_token: SecretStr | None = None  # The bearer token for those posts.
    webhook_spaces: list[Space] = [spaces.TEAM]  # Whose messages are posted. `private:*` and `public:*` work too.


class Daemon(Section):
    pool_token: SecretStr | None = None  # Lets a daemon join the pool. Unset: `up` makes one at each start.
    url: str | None = None  # Where `nightdesk daemon` finds the service if it has no `--url`. Commas separate several.
    follow_service: bool = False  # Makes `nightdesk daemon` take `[sandbox]`, except `kind`, from the service.
    offline_seconds: Seconds = 20  # How long a machine is away before those who wait for it are told.
    gone_seconds: Seconds = 3600  # How long a pool machine is away before its sessions fail.
    keep_seconds: Seconds = 7 * 86400  # How long an ended session's workspace is kept.


class Retention(Section):
    enabled: bool | None = None  # Deletes old bookkeeping. Unset: on, unless the store is from before this setting.
    events_days: int = Field(30, ge=1, le=3660)  # How long `/v1/events` can replay, and copies of results are kept.
    jobs_days: int = Field(90, ge=1, le=3660)  # How long jobs outlast their workspace, and thinkers' logs are kept.
    usage_days: int = Field(90, ge=14, le=3660)  # How long each model call has a row. Their sums stay.


class Backup(Section):
    recipients: list[Annotated[str, AfterValidator(age.checked)]] = []  # Public keys to encrypt backups for.


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    name: Name = Field("Nightdesk", max_length=40)  # What the agent calls itself. It renames no channel's account.
    description: Name = Field("A team's agent, which does tasks in a sandbox.", max_length=1000)  # For its A2A card.
    api_token: SecretStr | None = None  # The operator's token. Unset: generated into the data folder.
    metrics_token: SecretStr | None = None  # A token that opens `/metrics` and nothing else.
    public_url: HttpUrl | None = None  # The address at which browsers, machines and Telegram reach the service.
    database_url: SecretStr | None = None  # `postgresql://...` or `sqlite:////path`. Unset: in the data folder.
    redis_url: SecretStr | None = None  # `redis://host:6379/0`. Separate processes need it.
    secret_key: SecretStr | None = Field(None, min_length=32)  # Encrypts named secrets. Unset: generated.
    log: Log = Log()
    tracing: Tracing = Tracing()
    budget: Budget = Budget()
    models: Models = Models()
    rules: list[Rule] = []
    sandbox: Sandbox = Sandbox()
    router: Router = Router()
    worker: Worker = Worker()
    watchdog: Watchdog = Watchdog()
    idle: Idle = Idle()
    thinkers: Thinkers = Thinkers()
    outbox: Outbox = Outbox()
    daemon: Daemon = Daemon()
    retention: Retention = Retention()
    backup: Backup = Backup()
    zone: str = "UTC"  # The team's time zone, for schedules and commands.
    home: Place | None = None  # The thread for alerts, held messages and drafts, such as `slack:C0123ABCD`.
    people: dict[Person, list[Identity]] = {}  # Each member's accounts, such as `member-1 = ["slack:U0123ABCD"]`.
    sso: Sso = Sso()
    slack: channels.Slack = channels.Slack()
    telegram: channels.Telegram = channels.Telegram()
    matrix: channels.Matrix = channels.Matrix()
    github: channels.GitHub = channels.GitHub()
    gitlab: channels.GitLab = channels.GitLab()
    gitea: channels.Gitea = channels.Gitea()
    email: channels.Email = channels.Email()
    alerts: channels.Alerts = channels.Alerts()
    generic: channels.Generic = channels.Generic()
    webhooks: dict[mcp_settings.Name, channels.Webhook] = {}
    calendars: dict[str, channels.Calendar] = {}
    mcp: dict[mcp_settings.Name, mcp_settings.McpServer] = {}
    agents: dict[mcp_settings.Name, Agent] = {}

    @property
    def command_variables(self) -> dict[str, str]:
        return {"TZ": self.zone} | self.sandbox.variables

    @field_validator("zone")
    @classmethod
    def _is_a_zone(cls, zone: str) -> str:
        try:
            TypeAdapter(ZoneInfo).validate_python(zone)
        except ValidationError:
            raise ValueError("must be the name of a time zone, such as Europe/Berlin") from None
        return zone

    @field_validator("people")
    @classmethod
    def _one_person_each(cls, people: dict[str, list[str]]) -> dict[str, list[str]]:
        owners: dict[str, str] = {}
        for name, identities in people.items():
            for identity in identities:
                if owners.setdefault(identity.lower(), name) != name:
                    raise ValueError(f"{identity} is listed for both {owners[identity.lower()]} and {name}")
        return people

    @field_validator("sso")
    @classmethod
    def _has_a_way_back(cls, sso: Sso, info: ValidationInfo) -> Sso:
        if sso.issuer and not info.data.get("public_url", True):  # a bad one is missing here, and has its own error
            raise ValueError("needs public_url, to which the provider sends browsers back")
        return sso

    @field_validator("api_token", "metrics_token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token and not re.fullmatch("[!-~]*", token.get_secret_value()):
            raise ValueError("must be printable ASCII, without spaces")
        return token

    @field_validator("database_url")
    @classmethod
    def _has_one_password(cls, url: SecretStr | None) -> SecretStr | None:
        """Refuse a bare @ in the password: what follows it would be read as the host, and shown in errors."""
        if url and re.match(r"[^:/]+://[^:/]*:[^@]*@[^/?]*@", url.get_secret_value()):
            raise ValueError("write an @ in the password as %40")
        return url

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # Given both MODELS__ROUTER and MODELS__ROUTER__API_KEY, the library keeps only one. So rename the first.
        assert isinstance(env_settings, EnvSettingsSource)
        env_settings.env_vars = variables = dict(env_settings.env_vars)
        for bare in (f"{PREFIX}models__{role}".lower() for role in _ROLES):
            if variables.get(bare) and any(name.startswith(f"{bare}__") for name in variables):
                variables.setdefault(f"{bare}__name", variables.pop(bare))
        return env_settings, init_settings


def load(data: Path, config: Path | None = None, *, warn: Callable[[str], None] = log.warning) -> Settings:
    path = config or data / FILE
    file = _read(path) if config or os.path.lexists(path) else written_files.Toml(path, "")
    values = dict(file.values)
    # A model given only by name becomes a table, so that a variable can add to it, such as its key.
    if isinstance(models := values.get("models"), dict):
        values["models"] = models | {
            role: {"name": models[role]} for role in _ROLES if isinstance(models.get(role), str)
        }
    # BaseSettings would take a key that starts with an underscore as one of its own options.
    if option := next((key for key in values if key.startswith("_")), None):
        raise UserError(f"Bad setting in {file.fault([option], 'no such setting')}")
    variables = sorted(name.upper() for name, value in os.environ.items() if value and name.upper().startswith(PREFIX))
    # Only a warning, since other programs may use the prefix: Kubernetes does for a service of this name.
    for name in variables:
        if not _is_read(name):
            warn(f"Warning: {name} is not a setting, and is ignored. [models] router is {PREFIX}MODELS__ROUTER.")

    def fault(keys: written_files.Keys, cause: str) -> str:
        variable = _variable_for(keys, variables)
        return f"{variable}: {written_files.dotted(keys)}: {cause}" if variable else file.fault(keys, cause)

    try:
        settings = Settings(**values)
    except ValidationError as error:
        errors = error.errors()[: written_files.MOST_FAULTS]
        faults = (fault(each["loc"], written_files.cause_of(each, "no such setting")) for each in errors)
        raise UserError(f"Bad setting in {'; '.join(faults)}") from None
    except SettingsError as error:
        # The library names only the section, and only in its message.
        suspects = [name for name in variables if f'"{_keys(name)[0]}"' in str(error)]
        raise UserError(
            f'Bad setting in {" or ".join(suspects)}: a list or a table must be JSON, such as ["/opt/tools"]'
        ) from None
    for keys, cause in _doubts(settings, file.values):
        warn(f"Warning: {fault(keys, cause)}.")
    return settings


def _doubts(settings: Settings, values: Mapping[str, Any]) -> Iterator[tuple[written_files.Keys, str]]:
    """Yield each setting that is valid but can't be what was meant, and why. These only get a warning."""
    for number, rule in enumerate(settings.rules):
        yield from ((("rules", number, key), cause) for key, cause in rule.doubts())
    for name, identities in settings.people.items():
        for number, identity in enumerate(identities):
            if re.match(r"(?!matrix:@)\w+:[@<]|\w+:https?:|email:(mailto:|[^@]*$)", identity):
                yield ("people", name, number), "this matches nobody: give the bare id, login or mail address"
    if re.search(r"[\s=;]", settings.email.authserv_id or ""):
        yield (
            ("email", "authserv_id"),
            'this is no server\'s name, so nobody is a member. For Microsoft, write "outlook"',
        )
    yield from _odd_values((), {key: value for key, value in values.items() if key != "rules"})


def _odd_values(keys: written_files.Keys, value: object) -> Iterator[tuple[written_files.Keys, str]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _odd_values((*keys, key), key)
            yield from _odd_values((*keys, key), inner)
    elif isinstance(value, str) and (cause := written_files.odd_value(value)):
        yield keys, cause


def _keys(variable: str) -> list[str]:
    return variable.removeprefix(PREFIX).lower().split("__")


def _is_read(variable: str) -> bool:
    """Return whether anything reads this variable. Unknown keys inside a section are left to validation."""
    first, *rest = _keys(variable)
    if field := Settings.model_fields.get(first):
        return not rest or isinstance(field.default, Section | dict)
    return variable in _COMMAND_VARIABLES


def _variable_for(location: written_files.Keys, variables: list[str]) -> str | None:
    def overlaps(name: str) -> bool:
        return all(key == str(part) for key, part in zip(_keys(name), location, strict=False))

    return next(filter(overlaps, filter(_is_read, variables)), None)


def _read(path: Path) -> written_files.Toml:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None
    if fault := written_files.encoding_fault(path, content):
        raise UserError(fault)
    return written_files.Toml(path, content.decode())
