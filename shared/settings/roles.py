"""Which models serve which role."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.settings import endpoints
from nightdesk.shared.settings.main import FILE, Endpoint, Model, Models
from nightdesk.shared.settings.provider_names import PREFIXES

Role = Literal["router", "worker", "watchdog", "summary"]
Chains = Mapping[str, list[Model]]  # by role, or `choice_key`

LIGHT = "light"  # the choice that every service has: the Router's model

_ANY = ""  # in place of a provider: whoever is at api_base
_SELF_HOSTED = ("ollama", "hosted_vllm", "litellm_proxy", "lm_studio", "llamafile", "openai_like", "custom_openai")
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
    """Return each role's model followed by its fallbacks, or nothing if no model is set."""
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


def unlisted_model(name: str, models: Models, environ: Mapping[str, str]) -> Model:
    """Return a model that the settings don't name. It gets their address and key only if those are its provider's."""
    return _unlisted(Model(name=name), models, environ)


def embedding(models: Models, environ: Mapping[str, str]) -> Model | None:
    """Return the embedding model, if one is set. The time-out in `[models]` is for calls that write, and not for it."""
    own = models.embedding
    return own and _unlisted(own, models, environ).model_copy(update={"timeout_seconds": own.timeout_seconds})


def _unlisted(model: Model, models: Models, environ: Mapping[str, str]) -> Model:
    alone = not (models.router or models.worker)
    return _filled(model, models, _owner(models, environ) or (_provider(model, models) if alone else None))


def on_trial(models: Models, environ: Mapping[str, str], role: str, name: str | None) -> Model:
    """Return the role's model, or the one with this name. It has no fallback, whose answers would pass for its own."""
    chains = choose(models, environ)
    if name is None or name in choices(models):
        if not chains:
            raise UserError(missing(models, Path(FILE)))
        return chains[role if name is None else choice_key(name)][0]
    if not name.strip():
        raise UserError("Name the model, such as openai/small")
    listed = (model for chain in (chains.get(role, []), *chains.values()) for model in chain if model.name == name)
    return next(listed, None) or unlisted_model(name, models, environ)


def choices(models: Models) -> list[str]:
    """Return the names of the other models that a Worker may fork onto."""
    return list(dict.fromkeys([LIGHT, *models.choices]))


def choice_key(name: str) -> str:
    return f"choice:{name}"


def _chain(model: Model) -> list[Model]:
    return [model, *(link for fallback in model.fallbacks for link in _chain(fallback))]


def _filled(model: Model, defaults: Models, owner: str | None) -> Model:
    """Return the model with its gaps filled from `[models]`. The key there goes only with the address there."""
    inherited = {key: getattr(defaults, key) for key in Endpoint.model_fields if getattr(model, key) is None}
    if address := endpoints.address_of(model):
        shares = endpoints.same(address, defaults.api_base or owner)
    else:
        shares = _provider(model, defaults) in (owner, _ANY)
    if not shares:
        inherited = {key: value for key, value in inherited.items() if key not in ("api_base", "api_key")}
    return model.model_copy(update=inherited)


def _provider(model: Model, defaults: Models) -> str:
    """Return the model's provider, or `_ANY` at `api_base`, where a name such as Qwen/Qwen3 names no provider."""
    prefix, slash, _ = model.name.partition("/")
    return _ANY if defaults.api_base and not (slash and prefix in PREFIXES) else endpoints.provider_of(model.name)


def _owner(models: Models, environ: Mapping[str, str]) -> str | None:
    """Return the provider that `api_base` and `api_key` in `[models]` are for, or the address that a lone key is for.

    That is the provider of the Router's or the Workers' model. Others count only if neither of those could use them.
    """
    main = [model for model in (models.router, models.worker) if model]
    named = filter(None, (*main, models.watchdog, models.summary, *models.choices.values()))
    every = [link for model in named for link in _chain(model)]

    def providers(group: Iterable[Model]) -> list[str]:
        return list(dict.fromkeys(_provider(model, models) for model in group))

    def free(group: list[Model]) -> list[str]:
        return providers(one for one in group if not endpoints.address_of(one) and (models.api_base or not one.api_key))

    if models.api_base:
        there = providers(model for model in main if endpoints.same(endpoints.address_of(model), models.api_base))
        found = free(main) or there or free(every)
        return _of_address(found, models.api_base) if found else None
    found = free(main) or [*_common_address(main), *free(every)]
    return _of_key(found, environ) if found and models.api_key else None


def _common_address(main: list[Model]) -> list[str]:
    """Return the address that all these models name, if there is one and none has a key of its own."""
    first = endpoints.address_of(main[0]) if main else None
    shared = all(endpoints.same(endpoints.address_of(model), first) and not model.api_key for model in main)
    return [first] if first and shared else []


def _of_address(providers: list[str], address: str) -> str:
    """Return the provider that owns the address, or else the one likeliest to be a self-hosted server."""
    own = [provider for provider in providers if endpoints.is_own(provider, address, {})]
    unknown = [provider for provider in providers if provider not in endpoints.HOSTS]
    found = next(each for each in (*own, _ANY, *_SELF_HOSTED, "openai", *unknown, *providers) if each in providers)
    return "openai" if found == _ANY else found


def _of_key(places: list[str], environ: Mapping[str, str]) -> str:
    """Return the one place that needs a key and has none exported, or raise: a guess could give it to a stranger."""
    places = [place for place in places if place != "ollama"] or places
    lacking = [place for place in places if not environ.get(f"{place.upper()}_API_KEY")]
    if len(places) > 1 and len(lacking) != 1:
        raise UserError(
            f"models.api_key could be the key of {' or of '.join(places)}. "
            "Move it into the table of the model that it is for, such as [models.worker]"
        )
    return (lacking or places)[0]


def describe(chains: Chains) -> str:
    router, worker = (", then ".join(model.name for model in chains[role]) for role in _SHOWN)
    return f"Router: {router}. Workers: {worker}."


def missing(models: Models, file: Path) -> str:
    """Return a message that says what to set, for when `choose` found nothing."""
    if models.api_base or models.api_key:
        given = "api_base" if models.api_base else "api_key"
        return f"No model is set. With models.{given}, also name models.router and models.worker in {file}."
    return NO_MODEL.replace(FILE, str(file))
