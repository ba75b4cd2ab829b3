"""The settings of each channel. A channel is on once its credentials are set."""

from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import available_timezones

from pydantic import Field, SecretStr, field_validator, model_validator

from nightdesk.shared import spaces
from nightdesk.shared.section import Seconds, Section, Url, shaped

Mode = Literal["mention", "observe", "proactive"]
InnerSpace = Annotated[str, shaped(r"team|private:\S{1,200}", "team or private:NAME")]


class Policy(Section):
    """How the agent behaves in one room, repository or mailbox."""

    mode: Mode = "mention"
    public: bool = False  # outsiders are heard, in a public space
    auto_reply: bool = False  # and answered without a member's approval


OPEN = Policy(mode="proactive", public=True, auto_reply=True)


class Slack(Section):
    bot_token: SecretStr | None = None
    app_token: SecretStr | None = None  # for Socket Mode
    signing_secret: SecretStr | None = None  # for the Events API
    api_url: Url = "https://slack.com/api/"
    ping_seconds: Seconds = 15  # between pings on the socket, and how long each may take
    rooms: dict[str, Policy] = {}  # by id or name


class TelegramRoom(Policy):
    space: InnerSpace | None = None


class Telegram(Section):
    token: SecretStr | None = None
    webhook_secret: SecretStr | None = None  # unset: long polling
    poll_seconds: int = Field(20, ge=1, le=50)  # the length of a long poll, or the time between checks of a webhook
    api_url: Url = "https://api.telegram.org"
    rooms: dict[str, TelegramRoom] = {}


class Repository(Policy):
    space: InnerSpace = spaces.TEAM


class Forge(Section):
    token: SecretStr | None = None
    webhook_secret: SecretStr | None = None  # unset: polling
    poll_seconds: Seconds = 60
    repositories: dict[str, Repository] = {}


class GitHub(Forge):
    api_url: Url = "https://api.github.com"
    app_id: int | None = None
    private_key_file: Path | None = None


class GitLab(Forge):
    url: Url = "https://gitlab.com"


class MailServer(Section):
    host: Annotated[str, shaped(r"[\w.:-]+", "only a host's name, such as mail.example.com")]
    port: int | None = Field(None, ge=1, le=65535)  # unset: the usual one for `security`
    security: Literal["tls", "starttls", "none"] = "tls"
    user: str | None = None  # unset: the channel's address
    password: SecretStr | None = None


class Imap(MailServer):
    password: SecretStr
    folder: str = "INBOX"
    poll_seconds: Seconds = 15


class Email(Policy):
    address: str | None = None
    aliases: list[str] = []  # other addresses whose mail arrives here
    authserv_id: str | None = None  # a provider, or the receiving server's name in Authentication-Results
    imap: Imap | None = None
    smtp: MailServer | None = None
    webhook_secret: SecretStr | None = None
    mailgun_signing_key: SecretStr | None = None
    sendgrid_public_key: str | None = None


class Alerts(Section):
    token: SecretStr | None = None  # a bearer token, or the password of basic authentication
    signing_secret: SecretStr | None = None  # for Grafana's signature


class Generic(Section):
    secret: SecretStr | None = None


class Calendar(Section):
    url: SecretStr | None = None
    file: Path | None = None
    space: InnerSpace = spaces.TEAM
    zone: str | None = None  # of floating and all-day times. Unset: the one that the feed names, else UTC
    lead_seconds: float = Field(600, ge=0, le=31 * 86400)
    late_seconds: Seconds = 900  # after an event's start, until which its reminder still fires
    poll_seconds: float = Field(300, gt=0, le=86400)

    @field_validator("zone")
    @classmethod
    def _is_known(cls, zone: str | None) -> str | None:
        if zone is not None and zone not in available_timezones():
            raise ValueError("must be the name of a time zone, such as Europe/Berlin")
        return zone

    @model_validator(mode="after")
    def _has_one_feed(self) -> "Calendar":
        if (self.url is None) == (self.file is None):
            raise ValueError("a calendar needs either a url or a file")
        if self.url is not None and not self.url.get_secret_value().startswith(("http://", "https://", "webcal://")):
            raise ValueError("url must start with https://, http:// or webcal://")
        if self.file and not self.file.is_absolute():
            raise ValueError("file must be an absolute path")
        return self
