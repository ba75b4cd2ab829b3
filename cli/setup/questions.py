"""The questions that `init` asks, and the answers that flags give."""

import os
from collections.abc import Iterable
from pathlib import Path

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import endpoints, roles
from nightdesk.shared.settings.channel_registry import CHANNELS, Question
from nightdesk.shared.settings.main import PREFIX, Budget

Answers = dict[str, str]

OTHER = "other"
PROVIDERS = {variable.removesuffix("_API_KEY").lower(): variable for variable in roles.DEFAULTS}


def variable_of(question: Question) -> str | None:
    """Return the environment variable that would override any answer, if it is set."""
    name = PREFIX + question.key.upper().replace(".", "__")
    return name if os.environ.get(name) else None


NAME = Question("name", "What the agent calls itself", "Nightdesk")
EMBEDDING = Question(
    "models.embedding",
    "A model to recall by meaning: local (no key; 480 MB to download, 450 MB of memory), or a litellm name",
    optional=True,
)
SANDBOX = Question("sandbox.kind", "Where commands run", "auto", choices=("auto", "docker", "bubblewrap", "host"))
NETWORK = Question(
    "sandbox.network",
    "What they can reach: hosts that someone approved, any, or none",
    "ask",
    choices=("ask", "internet", "none"),
)
BACKUP = Question("backup.recipients", "A public key from age-keygen, to encrypt backups with", optional=True)
BUDGET = [
    Question(f"budget.{key}", text, f"{Budget.model_fields[key].default:g}")
    for key, text in (
        ("daily_usd", "Dollars a day, for the whole service"),
        ("person_daily_usd", "Dollars a day, for one person's sessions"),
        ("session_usd", "Dollars for one session"),
    )
]
BY_CHANNEL = {name: list(spec.questions) for name, spec in CHANNELS.items() if spec.questions}


def provider(given: Answers) -> Question:
    """Return the provider's question. It defaults to the one whose key is set, unless other models are named."""
    own = any(each.key in given or variable_of(each) for each in models(OTHER) if not each.secret)
    keyed = (name for name, variable in PROVIDERS.items() if os.environ.get(variable))
    return Question("models.provider", "The provider", OTHER if own else next(keyed, ""), choices=(*PROVIDERS, OTHER))


def models(provider: str, address: str | None = None) -> list[Question]:
    """Return the questions about a provider's models. `address` is an api_base that is known already."""
    variable = PROVIDERS.get(provider)
    light, strong = roles.DEFAULTS[variable] if variable else ("", "")
    elsewhere = not variable or bool(address and not endpoints.is_own(provider, address, os.environ))
    needs_key = not (elsewhere or os.environ.get(variable or ""))
    return [
        Question("models.api_base", "Your endpoint, as in http://127.0.0.1:8000/v1", optional=True, asked=not variable),
        Question("models.api_key", "The API key", secret=True, optional=not needs_key, asked=needs_key or elsewhere),
        Question("models.router", "A light model, which reads all that is said", light),
        Question("models.worker", "A strong model, which does the tasks", strong),
    ]


def every() -> dict[str, Question]:
    channels = (question for questions in BY_CHANNEL.values() for question in questions)
    return {
        each.key: each
        for each in (NAME, provider({}), *models(OTHER), EMBEDDING, SANDBOX, NETWORK, *channels, *BUDGET, BACKUP)
    }


def given(pairs: Iterable[str]) -> Answers:
    """Return the answers in `--set` pairs. No error repeats a value, which may be a secret."""
    known, answers = every(), {}
    for key, equals, value in (pair.partition("=") for pair in pairs):
        if not equals:
            raise UserError("--set takes KEY=VALUE")
        if key not in known:
            raise UserError(f"init does not ask for {key}. It asks for {', '.join(known)}")
        answers[key] = _from_file(key, value) if known[key].secret else value
    return answers


def _from_file(key: str, value: str) -> str:
    if not value.startswith("@"):
        raise UserError(f"{key} is a secret, and other users can see a command line. Pass --set {key}=@FILE")
    try:
        return Path(value[1:]).expanduser().read_text("utf-8-sig", "replace")
    except OSError as error:
        raise UserError(f"Cannot read the file for {key}: {error.strerror}") from None
