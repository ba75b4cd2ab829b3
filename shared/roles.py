"""Which models serve which role."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from nightdesk.shared.settings import FILE, Endpoint, Model, Models

Role = Literal["router", "worker", "watchdog", "summary"]
Chains = Mapping[str, list[Model]]  # by role, or `choice_key`

LIGHT = "light"  # the choice that every service has: the Router's model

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
    return {
        "router": _chain(light, models),
        "worker": _chain(strong, models),
        "watchdog": _chain(models.watchdog or light, models),
        "summary": _chain(models.summary or light, models),
        **{choice_key(name): _chain(model, models) for name, model in ({LIGHT: light} | models.choices).items()},
    }


def choices(models: Models) -> list[str]:
    """The other models that a Worker may fork onto."""
    return list(dict.fromkeys([LIGHT, *models.choices]))


def choice_key(name: str) -> str:
    return f"choice:{name}"


def _chain(model: Model, defaults: Models) -> list[Model]:
    inherited = {key: getattr(defaults, key) for key in Endpoint.model_fields if getattr(model, key) is None}
    return [model.model_copy(update=inherited)] + [
        link for fallback in model.fallbacks for link in _chain(fallback, defaults)
    ]


def describe(chains: Chains) -> str:
    router, worker = (", then ".join(model.name for model in chains[role]) for role in _SHOWN)
    return f"Router: {router}. Workers: {worker}."


def missing(models: Models, file: Path) -> str:
    """What to set, when `choose` found nothing."""
    if models.api_base or models.api_key:
        given = "api_base" if models.api_base else "api_key"
        return f"No model is set. With models.{given}, also name models.router and models.worker in {file}."
    return NO_MODEL.replace(FILE, str(file))
