"""Which models serve which role."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from nightdesk.shared import endpoints
from nightdesk.shared.errors import UserError
from nightdesk.shared.settings import FILE, Endpoint, Model, Models

Role = Literal["router", "worker", "watchdog", "summary"]
Chains = Mapping[str, list[Model]]  # by role, or `choice_key`

LIGHT = "light"  # the choice that every service has: the Router's model

_ANY = ""  # in place of a provider: whoever is at api_base
_SHOWN: tuple[Role, ...] = ("router", "worker")

# The first key that is set picks a light model and a strong one.
DEFAULTS = {
    "ANTHROPIC_API_KEY": ("anthropic/claude-haiku-5-5", "anthropic/claude-opus-5-5"),
    "OPENAI_API_KEY": ("openai/gpt-6-luna", "openai/gpt-6.2-sol"),
    "GEMINI_API_KEY": ("gemini/gemini-flash-latest", "gemini/gemini-pro-latest"),
    "DEEPSEEK_API_KEY": ("deepseek/deepseek-flash", "deepseek/deepseek-v4-pro"),
    "MISTRAL_API_KEY": ("mistral/mistral-small-latest", "mistral/mistral-large-latest"),
}

NO_MODEL = (
    f"No model is set. Export one of {', '.join(DEFAULTS)}; or name models.router and models.worker "
    f"(with models.api_base for your own endpoint) in {FILE}."
)


def choose(models: Models, environ: Mapping[str, str]) -> Chains:
    """Each role's model and then its fallbacks. Empty when no model is set."""
    light, strong = models.router, models.worker
    key = next((key for key in DEFAULTS if environ.get(key)), None)
    # An endpoint or key in the settings is not that provider's, so its model names can't be guessed.
    if key and not (models.api_base or models.api_key):
        light, strong = light or Model(name=DEFAULTS[key][0]), strong or Model(name=DEFAULTS[key][1])
    light, strong = light or strong, strong or light
    if light is None or strong is None:
        return {}
    owner = _owner(models, environ)
    named = {
        "router": light,
        "worker": strong,
        "watchdog": models.watchdog or light,
        "summary": models.summary or light,
        **{choice_key(name): model for name, model in ({LIGHT: light} | models.choices).items()},
    }
    return {role: [_filled(link, models, owner) for link in _chain(model)] for role, model in named.items()}


def on_trial(name: str, models: Models, environ: Mapping[str, str]) -> Model:
    """A model that the settings don't name. Their address and key stay with the provider that they were given for."""
    model = Model(name=name)
    return _filled(model, models, _owner(models, environ) or _provider(model, models))


def choices(models: Models) -> list[str]:
    """The other models that a Worker may fork onto."""
    return list(dict.fromkeys([LIGHT, *models.choices]))


def choice_key(name: str) -> str:
    return f"choice:{name}"


def _chain(model: Model) -> list[Model]:
    return [model, *(link for fallback in model.fallbacks for link in _chain(fallback))]


def _filled(model: Model, defaults: Models, owner: str | None) -> Model:
    """With what it leaves out taken from `[models]`. The key there goes only with the address there."""
    inherited = {key: getattr(defaults, key) for key in Endpoint.model_fields if getattr(model, key) is None}
    address = endpoints.address_of(model)
    if not (endpoints.same(address, defaults.api_base) if address else _provider(model, defaults) in (owner, _ANY)):
        inherited = {key: value for key, value in inherited.items() if key not in ("api_base", "api_key")}
    return model.model_copy(update=inherited)


def _provider(model: Model, defaults: Models) -> str:
    """A server of one's own may call its models anything, such as Qwen/Qwen3."""
    provider = endpoints.provider_of(model.name)
    return _ANY if defaults.api_base and not ("/" in model.name and provider in endpoints.HOSTS) else provider


def _owner(models: Models, environ: Mapping[str, str]) -> str | None:
    """The provider that `api_base` and `api_key` in `[models]` were given for.

    It is that of the Router's or the Workers' model. Other models count only if neither of those could use them.
    """
    main = [model for model in (models.router, models.worker) if model]
    named = filter(None, (*main, models.watchdog, models.summary, *models.choices.values()))
    for group in (main, [link for model in named for link in _chain(model)]):
        free = [each for each in group if not endpoints.address_of(each) and (models.api_base or not each.api_key)]
        if providers := list(dict.fromkeys(_provider(model, models) for model in free)):
            return _of_address(providers, models.api_base) if models.api_base else _of_key(providers, models, environ)
    return None


def _of_address(providers: list[str], address: str) -> str:
    """Of several, the one whose address it is, or else the likeliest to be a server of one's own."""
    own = [provider for provider in providers if endpoints.is_own(provider, address, {})]
    found = next(provider for provider in (*own, _ANY, "ollama", "openai", *providers) if provider in providers)
    return "openai" if found == _ANY else found


def _of_key(providers: list[str], models: Models, environ: Mapping[str, str]) -> str:
    """Of several, the one that has no key of its own in the environment. A guess could give it to a stranger."""
    lacking = [provider for provider in providers if not environ.get(f"{provider.upper()}_API_KEY")]
    if models.api_key and len(providers) > 1 and len(lacking) != 1:
        raise UserError(
            f"models.api_key could be the key of {' or of '.join(providers)}. "
            "Move it into the table of the model that it is for, such as [models.worker]"
        )
    return (lacking or providers)[0]


def describe(chains: Chains) -> str:
    router, worker = (", then ".join(model.name for model in chains[role]) for role in _SHOWN)
    return f"Router: {router}. Workers: {worker}."


def missing(models: Models, file: Path) -> str:
    """What to set, when `choose` found nothing."""
    if models.api_base or models.api_key:
        given = "api_base" if models.api_base else "api_key"
        return f"No model is set. With models.{given}, also name models.router and models.worker in {file}."
    return NO_MODEL.replace(FILE, str(file))
