"""The list of channels, with what the settings, `init`, `doctor`, backups and bug reports need to know of each.

It imports only the standard library, so any process, and `nightdesk --help`, can read it without loading an SDK.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pydantic import BaseModel

# chat: people write there, also in private, and are answered.
# forge: hosts the `repositories` of its section, where people are answered too.
# feed: programs send notices there, and nobody can be answered.
Kind = Literal["chat", "forge", "feed"]


@dataclass(frozen=True)
class Question:
    """What `nightdesk init` asks for one setting. The text also becomes the comment above that setting."""

    key: str
    text: str
    default: str = ""
    secret: bool = False
    optional: bool = False
    asked: bool = True  # else only a flag answers it
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class ChannelSpec:
    name: str  # of its folder, its triggers' `source` and its route under `/hooks`
    kind: Kind
    section: str = ""  # its field in the settings, if that is not its name
    questions: Sequence[Question] = ()
    needs_people: bool = False  # it knows members only from `[people]`, so `doctor` warns if none is listed
    token_pattern: str = ""  # matches its credentials, which bug reports then hide
    reset_on_restore: tuple[str, ...] = ()  # prefixes of the cursors from which it would fetch old requests again
    pull_ref: str = ""  # where git finds a forge's pull request, with {} for its number

    def settings_in(self, settings: "BaseModel") -> Any:
        return getattr(settings, self.section or self.name)

    def is_set(self, settings: "BaseModel") -> bool:
        return bool(self.settings_in(settings) != type(settings).model_fields[self.section or self.name].default)


def _token(prefixes: str) -> str:
    return rf"(?<![A-Za-z0-9])(?:{prefixes})[\w-]{{16,}}"


def _rare(key: str, text: str) -> Question:
    return Question(key, text, optional=True, asked=False)


def _mail_server(kind: str) -> list[Question]:
    key = f"email.{kind.lower()}"
    return [
        Question(f"{key}.host", f"The {kind} server"),
        Question(f"{key}.security", "Its encryption", "tls", choices=("tls", "starttls", "none")),
        _rare(f"{key}.port", "Its port"),
        _rare(f"{key}.user", "The user to log in as"),
        Question(f"{key}.password", "Its password", secret=True, optional=kind == "SMTP"),
    ]


_SPECS = [
    ChannelSpec(
        "slack",
        "chat",
        token_pattern=_token("xox[a-z]-|xapp-"),
        reset_on_restore=("since",),
        questions=[
            Question("slack.bot_token", "The bot token (xoxb-...)", secret=True),
            Question("slack.app_token", "The app-level token (xapp-...)", secret=True),
            _rare("slack.api_url", "The address of Slack's API"),
        ],
    ),
    ChannelSpec(
        "telegram",
        "chat",
        needs_people=True,
        token_pattern=r"(?<![0-9])[0-9]{6,12}:[\w-]{30,}",
        reset_on_restore=("item/",),
        questions=[
            Question("telegram.token", "The bot's token, from @BotFather", secret=True),
            Question("telegram.account", "Your own account's number, which the bot tells you", optional=True),
            _rare("telegram.api_url", "The address of the Bot API"),
        ],
    ),
    ChannelSpec(
        "matrix",
        "chat",
        token_pattern=_token("syt_|mct_|mat_|mpt_"),
        reset_on_restore=("since", "behind/", "invitation/"),
        questions=[
            Question("matrix.url", "The homeserver's address"),
            Question("matrix.token", "An access token of the agent's own account", secret=True),
            Question("matrix.account", "Your own account, as in @member-1:example.com"),
        ],
    ),
    ChannelSpec(
        "github",
        "forge",
        token_pattern=_token("gh[pousr]_|github_pat_"),
        reset_on_restore=("repository/", "later/"),
        pull_ref="refs/pull/{}/head",
        questions=[
            Question("github.api_url", "The address of GitHub's API", "https://api.github.com"),
            Question("github.token", "A token of the agent's own account", secret=True),
            Question("github.repositories", "Repositories, as in acme/shop, acme/site"),
        ],
    ),
    ChannelSpec(
        "gitlab",
        "forge",
        token_pattern=_token("glpat-"),
        reset_on_restore=("repository/", "later/"),
        pull_ref="refs/merge-requests/{}/head",
        questions=[
            Question("gitlab.url", "GitLab's address", "https://gitlab.com"),
            Question("gitlab.token", "A token of the agent's own account", secret=True),
            Question("gitlab.repositories", "Projects, as in acme/shop, acme/site"),
        ],
    ),
    ChannelSpec(
        "gitea",
        "forge",
        reset_on_restore=("repository/", "later/"),
        pull_ref="refs/pull/{}/head",
        questions=[
            Question("gitea.url", "The address of your Gitea or Forgejo"),
            Question("gitea.token", "A token of the agent's own account", secret=True),
            Question("gitea.repositories", "Repositories, as in acme/shop, acme/site"),
        ],
    ),
    ChannelSpec(
        "email",
        "chat",
        needs_people=True,
        reset_on_restore=("imap",),
        questions=[
            Question("email.address", "The agent's own mail address"),
            Question(
                "email.authserv_id",
                "Who receives its mail: gmail, outlook, fastmail, icloud, yahoo, ses, "
                "or the first word of its Authentication-Results header",
            ),
            *_mail_server("IMAP"),
            *_mail_server("SMTP"),
            Question("email.account", "Your own mail address", optional=True),
        ],
    ),
    ChannelSpec("alerts", "feed"),
    ChannelSpec("generic", "feed", token_pattern=_token("whsec_")),
    ChannelSpec("webhook", "feed", section="webhooks"),
    ChannelSpec("calendar", "feed", section="calendars", reset_on_restore=("",)),
]
CHANNELS = {spec.name: spec for spec in _SPECS}


def channel_names(*kinds: Kind) -> list[str]:
    return [spec.name for spec in _SPECS if spec.kind in kinds]


def has_repositories(settings: "BaseModel") -> bool:
    return any(spec.settings_in(settings).repositories for spec in _SPECS if spec.kind == "forge")
