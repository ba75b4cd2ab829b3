"""`nightdesk.toml`, overridden by `NIGHTDESK_*` environment variables."""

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

from nightdesk.shared import age, hosts, mcp_settings, spaces, written
from nightdesk.shared import channel_settings as channels
from nightdesk.shared.errors import UserError
from nightdesk.shared.rule_settings import Rule
from nightdesk.shared.section import Seconds, Section, Url, shaped

log = logging.getLogger(__name__)

FILE = "nightdesk.toml"
PREFIX = "NIGHTDESK_"
SANDBOX_PATH = "/machines/sandbox"  # where a router gives pool machines its [sandbox]
PERSON = r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$"
_COMMAND_VARIABLES = ("NIGHTDESK_DATA", "NIGHTDESK_URL")
_ROLES = ("router", "worker", "watchdog", "summary")

_CHANNELS = "slack, telegram, github, gitlab or email, then a colon and"

_PLACE = r"(slack|telegram|github|gitlab|email):\S+"
Identity = Annotated[str, shaped(_PLACE, f"{_CHANNELS} an account, with no spaces, as in slack:U0123ABCD")]
Place = Annotated[str, shaped(_PLACE, f"{_CHANNELS} a place, with no spaces, as in slack:C0123ABCD")]
Person = Annotated[str, shaped(PERSON[:-1], "a name of up to 64 ASCII letters, digits and . _ @ -, as in member-1")]
Variable = Annotated[str, shaped(r"[A-Za-z_][A-Za-z0-9_]{0,63}", "letters, digits and underscores, as in NODE_ENV")]
Space = Annotated[str, shaped(spaces.PATTERN[:-1], "team, or private: or public: and a name")]
Name = Annotated[
    str, shaped(r"(?!\s)[^\x00-\x1f\x7f-\x9f]+(?<!\s)", "some text on one line, with no space at either end")
]


class Endpoint(Section):
    """Where a model is served. What a role leaves unset comes from `[models]`."""

    api_base: Url | None = None
    api_key: SecretStr | None = None
    context_tokens: int | None = Field(None, ge=1000)
    timeout_seconds: Seconds | None = None
    vision: bool | None = None


class Model(Endpoint):
    name: str = Field(min_length=1)
    fallbacks: list["Model"] = []
    options: dict[str, Any] = {}  # passed on to litellm, such as reasoning_effort

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value


class Models(Endpoint):
    router: Model | None = None
    worker: Model | None = None
    watchdog: Model | None = None
    summary: Model | None = None
    choices: dict[str, Model] = {}
    attempts: int = Field(8, ge=1)
    summary_seconds: Seconds = 30


class Sandbox(Section):
    kind: Literal["auto", "docker", "bubblewrap", "host"] = "auto"
    mounts: list[Path] = []
    network: Literal["ask", "internet", "none"] = "ask"
    allow_hosts: list[hosts.Limit] = []
    allow_private: list[str] = []
    variables: dict[Variable, str] = {}  # for jobs; no secrets, so nothing is masked
    # What is unset is left to the daemon.
    image: str | None = None
    memory_mb: int | None = Field(None, gt=0)
    cpus: float | None = Field(None, gt=0)
    processes: int | None = Field(None, gt=0)
    disk_mb: int | None = Field(None, gt=0)

    @field_validator("variables")
    @classmethod
    def _as_spelled(cls, variables: dict[str, str]) -> dict[str, str]:
        """The library lowers the names that it reads from the environment."""
        start = f"{PREFIX}SANDBOX__VARIABLES__"
        spelled = {name[len(start) :].lower(): name[len(start) :] for name in os.environ if name.startswith(start)}
        return {spelled.get(name, name): value for name, value in variables.items()}


class Router(Section):
    batch_seconds: float = Field(3, ge=0, le=3600)
    sender_per_minute: int = Field(120, ge=1)


class Worker(Section):
    slots: int = Field(100, ge=1)
    max_steps: int = Field(500, ge=1)
    fork_depth: int = Field(2, ge=0)
    fork_count: int = Field(10, ge=1)
    propose: bool = False
    remind_seconds: Seconds = 3600
    drain_seconds: float = Field(25, ge=0, le=3600)


class Watchdog(Section):
    lease_seconds: Seconds = 15
    judge_seconds: Seconds = 300


class Idle(Section):
    enabled: bool = False
    first_seconds: Seconds = 5
    longest_seconds: Seconds = 1800
    daily_calls: int = Field(200, ge=0)
    daily_sessions: int = Field(3, ge=0)
    daily_messages: int = Field(3, ge=0)


class Thinkers(Section):
    max_hops: int = Field(8, ge=1)
    step_seconds: Seconds = 3600


class Budget(Section):
    daily_usd: float = Field(20, ge=0)
    daily_tokens: int | None = Field(None, ge=0)
    person_daily_usd: float = Field(10, ge=0)
    person_daily_tokens: int | None = Field(None, ge=0)
    session_usd: float = Field(5, gt=0)
    session_tokens: int | None = Field(None, gt=0)
    unasked_messages: int = Field(50, ge=0)


class Log(Section):
    format: Literal["text", "json"] | None = None
    level: Literal["debug", "info", "warning", "error"] | None = None


class Outbox(Section):
    webhook_url: HttpUrl | None = None
    webhook_token: SecretStr | None = None
    webhook_spaces: list[Space] = [spaces.TEAM]


class Daemon(Section):
    pool_token: SecretStr | None = None
    follow_service: bool = False  # for `nightdesk daemon`: take [sandbox] from the service
    offline_seconds: Seconds = 20
    gone_seconds: Seconds = 3600
    keep_seconds: Seconds = 7 * 86400


class Backup(Section):
    recipients: list[Annotated[str, AfterValidator(age.checked)]] = []  # with any, backups are encrypted


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    name: Name = Field("Nightdesk", max_length=40)
    api_token: SecretStr | None = None
    metrics_token: SecretStr | None = None
    public_url: HttpUrl | None = None
    database_url: SecretStr | None = None
    redis_url: SecretStr | None = None
    secret_key: SecretStr | None = Field(None, min_length=32)
    log: Log = Log()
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
    backup: Backup = Backup()
    zone: str = "UTC"
    home: Place | None = None
    people: dict[Person, list[Identity]] = {}
    slack: channels.Slack = channels.Slack()
    telegram: channels.Telegram = channels.Telegram()
    github: channels.GitHub = channels.GitHub()
    gitlab: channels.GitLab = channels.GitLab()
    email: channels.Email = channels.Email()
    alerts: channels.Alerts = channels.Alerts()
    generic: channels.Generic = channels.Generic()
    calendars: dict[str, channels.Calendar] = {}
    mcp: dict[mcp_settings.Name, mcp_settings.McpServer] = {}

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

    @field_validator("api_token", "metrics_token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token and not re.fullmatch("[!-~]*", token.get_secret_value()):
            raise ValueError("must be printable ASCII, without spaces")
        return token

    @field_validator("database_url")
    @classmethod
    def _has_one_password(cls, url: SecretStr | None) -> SecretStr | None:
        """The rest of the password would be taken for the host, which errors name."""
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
        # A bare name beside a variable for one of its keys: the library would keep only one of the two.
        assert isinstance(env_settings, EnvSettingsSource)
        env_settings.env_vars = variables = dict(env_settings.env_vars)
        for bare in (f"{PREFIX}models__{role}".lower() for role in _ROLES):
            if variables.get(bare) and any(name.startswith(f"{bare}__") for name in variables):
                variables.setdefault(f"{bare}__name", variables.pop(bare))
        return env_settings, init_settings


def load(data: Path, config: Path | None = None, *, warn: Callable[[str], None] = log.warning) -> Settings:
    path = config or data / FILE
    file = _read(path) if config or os.path.lexists(path) else written.Toml(path, "")
    values = dict(file.values)
    # A bare name becomes a table, so that a variable can add to it, a key for instance.
    if isinstance(models := values.get("models"), dict):
        values["models"] = models | {
            role: {"name": models[role]} for role in _ROLES if isinstance(models.get(role), str)
        }
    # BaseSettings would take these as its own options.
    if option := next((key for key in values if key.startswith("_")), None):
        raise UserError(f"Bad setting in {file.fault([option], 'no such setting')}")
    variables = sorted(name.upper() for name, value in os.environ.items() if value and name.upper().startswith(PREFIX))
    # Only a warning, since other programs may use the prefix: Kubernetes does for a service of this name.
    for name in variables:
        if not _is_read(name):
            warn(f"Warning: {name} is not a setting, and is ignored. [models] router is {PREFIX}MODELS__ROUTER.")

    def fault(keys: written.Keys, cause: str) -> str:
        variable = _variable_for(keys, variables)
        return f"{variable}: {written.dotted(keys)}: {cause}" if variable else file.fault(keys, cause)

    try:
        settings = Settings(**values)
    except ValidationError as error:
        errors = error.errors()[: written.MOST_FAULTS]
        faults = (fault(each["loc"], written.cause_of(each, "no such setting")) for each in errors)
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


def _doubts(settings: Settings, values: Mapping[str, Any]) -> Iterator[tuple[written.Keys, str]]:
    """What is valid, but can't be what was meant. The rest of the service works, so it starts."""
    for number, rule in enumerate(settings.rules):
        yield from ((("rules", number, key), cause) for key, cause in rule.doubts())
    for name, identities in settings.people.items():
        for number, identity in enumerate(identities):
            if re.match(r"\w+:[@<]|\w+:https?:|email:(mailto:|[^@]*$)", identity):
                yield ("people", name, number), "this matches nobody: give the bare id, login or mail address"
    if re.search(r"[\s=;]", settings.email.authserv_id or ""):
        yield (
            ("email", "authserv_id"),
            'this is no server\'s name, so nobody is a member. For Microsoft, write "outlook"',
        )
    yield from _odd_values((), {key: value for key, value in values.items() if key != "rules"})


def _odd_values(keys: written.Keys, value: object) -> Iterator[tuple[written.Keys, str]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _odd_values((*keys, key), key)
            yield from _odd_values((*keys, key), inner)
    elif isinstance(value, str) and (cause := written.odd_value(value)):
        yield keys, cause


def _keys(variable: str) -> list[str]:
    return variable.removeprefix(PREFIX).lower().split("__")


def _is_read(variable: str) -> bool:
    """Inside a section, validation refuses unknown keys by itself."""
    first, *rest = _keys(variable)
    if field := Settings.model_fields.get(first):
        return not rest or isinstance(field.default, Section | dict)
    return variable in _COMMAND_VARIABLES


def _variable_for(location: written.Keys, variables: list[str]) -> str | None:
    def overlaps(name: str) -> bool:
        return all(key == str(part) for key, part in zip(_keys(name), location, strict=False))

    return next(filter(overlaps, filter(_is_read, variables)), None)


def _read(path: Path) -> written.Toml:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None
    if fault := written.encoding_fault(path, content):
        raise UserError(fault)
    return written.Toml(path, content.decode())
