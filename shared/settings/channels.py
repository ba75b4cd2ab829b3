"""The settings of each channel. A channel is opened once any of its settings is set."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import available_timezones

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from nightdesk.shared.base import spaces
from nightdesk.shared.settings.mcp import HeaderName
from nightdesk.shared.settings.oauth import MailClient
from nightdesk.shared.settings.section import Seconds, Section, Url, shaped

Mode = Literal["mention", "observe", "proactive", "investigate"]
FeedMode = Literal["observe", "proactive", "investigate"]
InnerSpace = Annotated[str, shaped(r"team|private:\S{1,200}", "team or private:NAME")]


class Policy(Section):
    """How the agent behaves in one room, repository or mailbox."""

    mode: Mode = "mention"  # What to do with talk that is not addressed to the agent.
    public: bool = False  # Hear outsiders, in a public space.
    auto_reply: bool = False  # Answer outsiders without a member's approval.


OPEN = Policy(mode="proactive", public=True, auto_reply=True)


class Slack(Section):
    bot_token: SecretStr | None = None  # The bot's token, which is always needed.
    app_token: SecretStr | None = None  # Turns on Socket Mode.
    signing_secret: SecretStr | None = None  # Turns on the Events API, at `/hooks/slack`.
    api_url: Url = "https://slack.com/api/"  # The address of the Web API.
    ping_seconds: Seconds = 15  # The time between pings on the socket, and how long each may take.
    rooms: dict[str, Policy] = {}  # Rooms by `"#name"`, or by id, which survives a renaming.


class TelegramRoom(Policy):
    space: InnerSpace | None = None  # `team` or `private:NAME`. Unset: the group's own space.


class Telegram(Section):
    token: SecretStr | None = None  # The bot's token.
    webhook_secret: SecretStr | None = None  # Turns on the webhook, which needs `public_url`. Unset: polling.
    poll_seconds: int = Field(20, ge=1, le=50)  # The length of a poll, or the time between checks of the webhook.
    api_url: Url = "https://api.telegram.org"  # The address of the Bot API.
    rooms: dict[str, TelegramRoom] = {}  # Groups by id.


class MatrixRoom(Policy):
    space: InnerSpace | None = None  # `team` or `private:NAME`, while no outsider can read it. Unset: by its members.


MatrixRoomId = Annotated[str, shaped(r"![!-~]{1,254}", "a room's id, which starts with !, and not its address")]
MatrixAccounts = Annotated[str, shaped(r"@\S+:\S+", "an account or a pattern, such as @irc_*:example.com")]
MatrixServer = Annotated[str, shaped(r"[A-Za-z0-9.:\[\]-]+", "what follows the colon in an account: example.com")]


class Matrix(Section):
    url: Url | None = None  # The address of the homeserver's client API.
    token: SecretStr | None = None  # An access token of the agent's own account.
    servers: list[MatrixServer] = []  # Servers whose accounts are all members, such as `"example.com"`.
    outsiders: list[MatrixAccounts] = []  # Accounts there that are not members, such as `"@irc_*:example.com"`.
    bots: list[MatrixAccounts] = []  # The team's bots, which may read its rooms and only give context.
    federates: bool = True  # Set it to false if the homeserver talks to no other.
    rooms: dict[MatrixRoomId, MatrixRoom] = {}  # Rooms by id.


class Repository(Policy):
    space: InnerSpace = spaces.TEAM  # The space that is granted the repository.


class Forge(Section):
    token: SecretStr | None = None  # The token of the agent's own account.
    webhook_secret: SecretStr | None = None  # Turns on the webhook. Unset: polling.
    poll_seconds: Seconds = 60  # The time between polls. With a webhook, only followed pull requests are polled.
    repositories: dict[str, Repository] = {}  # Repositories by full name, such as `"acme/shop"`.


class GitHub(Forge):
    api_url: Url = "https://api.github.com"  # For Enterprise Server, `https://HOST/api/v3`.
    app_id: int | None = None  # A GitHub App's id, in place of `token`.
    private_key_file: Path | None = None  # That App's private key.


class GitLab(Forge):
    url: Url = "https://gitlab.com"  # The server's address.


class Gitea(Forge):
    url: Url | None = None  # The address of the Gitea or Forgejo server.


class MailServer(Section):
    host: Annotated[str, shaped(r"[\w.:-]+", "only a host's name, such as mail.example.com")]  # The server.
    port: int | None = Field(None, ge=1, le=65535)  # Unset: the usual port for `security`.
    security: Literal["tls", "starttls", "none"] = "tls"  # For a private authority, set `SSL_CERT_FILE`.
    user: str | None = None  # Unset: the agent's address.
    password: SecretStr | None = None  # The password. With neither this nor `oauth`, SMTP is used with no login.
    oauth: bool = False  # Log in with the token of `[email.oauth]`, in place of a password.

    @model_validator(mode="after")
    def _has_one_login(self) -> "MailServer":
        if self.password and self.oauth:
            raise ValueError("takes a `password` or `oauth`, and not both")
        if isinstance(self, Imap) and not (self.password or self.oauth):
            raise ValueError("needs a `password`, or `oauth = true`")
        return self


class Imap(MailServer):
    folder: str = "INBOX"  # The folder to read. Mail stays there, unread.
    poll_seconds: Seconds = 15  # The time between reads.


class Email(Policy):
    address: str | None = None  # The agent's address.
    aliases: list[str] = []  # Other addresses whose mail arrives in its mailbox.
    authserv_id: str | None = None  # Your provider, or your server's name in `Authentication-Results`.
    imap: Imap | None = None  # The server to read mail from.
    smtp: MailServer | None = None  # The server to send mail through.
    oauth: MailClient | None = None  # The OAuth client, for `nightdesk oauth login email`.
    webhook_secret: SecretStr | None = None  # Turns on `/hooks/email` for Postmark or your own server.
    mailgun_signing_key: SecretStr | None = None  # Turns on `/hooks/email/mime` for Mailgun.
    sendgrid_public_key: str | None = None  # Turns on `/hooks/email` for SendGrid.


class Alerts(Section):
    token: SecretStr | None = None  # A bearer token, or the password of basic authentication.
    signing_secret: SecretStr | None = None  # Checks Grafana's signature. With both set, a request needs either.
    mode: FeedMode | None = None  # For all alerts. Unset: `investigate` for a page, and `proactive` for the rest.
    page_label: str = Field("severity", min_length=1)  # The label that marks an alert as a page.
    page_values: list[str] = ["critical", "page"]  # The values of that label that do, whatever their case.

    def policy_for(self, labelled: Iterable[Mapping[str, object]], mode: FeedMode | None) -> Policy:
        """Return the policy for alerts with these labels, from a source whose `mode` is this."""
        wanted = {value.casefold() for value in self.page_values}
        pages = any(str(labels.get(self.page_label, "")).casefold() in wanted for labels in labelled)
        return OPEN.model_copy(update={"mode": mode or ("investigate" if pages else "proactive")})


class Generic(Section):
    secret: SecretStr | None = None  # The Standard Webhooks secret, `whsec_...`.
    mode: FeedMode | None = None  # For all its events. Unset: `investigate` for a page, and `proactive` for the rest.


def _is_jmespath(expression: str) -> str:
    import jmespath  # here, so that a service with no webhooks never loads it

    try:
        jmespath.compile(expression)
    except jmespath.exceptions.JMESPathError as error:
        raise ValueError(f"must be JMESPath ({str(error).splitlines()[0].rstrip(':')})") from None
    return expression


Expression = Annotated[str, AfterValidator(_is_jmespath)]
SignedContent = Annotated[str, shaped(r"(?s).*\{body\}.*", "a text with {body} in it, such as {time}.{body}")]


class Webhook(Section):
    preset: Literal["sentry", "pagerduty", "linear", "jira"] | None = None  # Fills in what is not set here.
    secret: SecretStr | None = Field(None, min_length=12)  # The token, or the key of the signature.
    signed: Literal["token", "hmac", "standard"] | None = None  # How the sender shows that it has the secret.
    header: HeaderName | None = None  # Holds the signature or token. Unset: a bearer token or a password.
    prefix: str = ""  # What stands before it there, such as `sha256=`.
    algorithm: Literal["sha1", "sha256", "sha512"] = "sha256"  # The hash of an HMAC.
    encoding: Literal["hex", "base64"] = "hex"  # How an HMAC is written.
    content: SignedContent = "{body}"  # What an HMAC is made of. `{time}` stands for the time in `time_header`.
    time_header: HeaderName | None = None  # Holds a Unix time, which must be within five minutes of now.
    time_prefix: str = ""  # What stands before the time there, such as `t=`.
    when: Expression | None = None  # JMESPath: which events are wanted. Unset: all.
    thread: Expression | None = None  # JMESPath: what the event is about. Unset: all share one thread.
    text: Expression = "@"  # JMESPath: what models read.
    key: Expression | None = None  # JMESPath: what a second delivery shares with the first. Unset: each is new.
    status: Expression | None = None  # JMESPath: the event's word for its state.
    firing: list[str] = ["firing", "triggered", "alerting"]  # The words which say that something is wrong.
    resolved: list[str] = ["resolved", "recovered", "ok"]  # The words which say that it is over.
    page: Expression | None = None  # JMESPath: which events are pages, and so are investigated.
    mode: FeedMode | None = None  # For all its events. Unset: `investigate` for a page, and `proactive` for the rest.
    space: InnerSpace = spaces.TEAM  # Who may read its events.


class Calendar(Section):
    url: SecretStr | None = None  # The feed's `https://`, `http://` or `webcal://` address. It is never logged.
    file: Path | None = None  # An absolute path that every router can read, in place of `url`.
    space: InnerSpace = spaces.TEAM  # Who may see its events, including those marked private.
    zone: str | None = None  # The zone of floating and all-day times. Unset: the feed's, else UTC.
    lead_seconds: float = Field(600, ge=0, le=31 * 86400)  # How long before its start an event is due.
    late_seconds: Seconds = 900  # How long after an event's start its reminder still fires.
    poll_seconds: float = Field(300, gt=0, le=86400)  # The time between reads of the feed.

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
