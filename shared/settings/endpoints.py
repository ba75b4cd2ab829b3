"""Tells which provider a model's address belongs to, and so which key may be sent there."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from nightdesk.shared.settings.main import Model

# The hosts that each provider's exported key is meant for.
HOSTS = {
    "anthropic": r"api\.anthropic\.com",
    "azure": r".+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us)",
    "azure_ai": r".+\.(ai|cognitiveservices)\.azure\.(com|us)",
    "bedrock": r"(.+\.)?bedrock-runtime(-fips)?\.[a-z0-9-]+\.(vpce\.)?amazonaws\.com",
    "cerebras": r"api\.cerebras\.ai",
    "deepseek": r"api\.deepseek\.com",
    "fireworks_ai": r"api\.fireworks\.ai",
    "gemini": r"generativelanguage\.googleapis\.com",
    "groq": r"api\.groq\.com",
    "mistral": r"api\.mistral\.ai",
    "ollama": r"ollama\.com",
    "openai": r"(.+\.)?api\.openai\.com",
    "openrouter": r"openrouter\.ai",
    "together_ai": r"api\.together\.(xyz|ai)",
    "vertex_ai": r"([a-z0-9-]+-)?aiplatform\.googleapis\.com",
    "xai": r"api\.x\.ai",
}
# litellm finds these providers' credentials on the machine whatever key it is given.
FIND_THEIR_OWN = ("chatgpt", "gigachat", "github_copilot", "oci", "sap", "vertex_ai", "watsonx", "watsonx_text")
_FAMILIES = {"claude": "anthropic", "gemini": "vertex_ai"} | dict.fromkeys(("gpt", "o", "chatgpt", "codex"), "openai")
_SAME = {"ollama_chat": "ollama", "vertex_ai_beta": "vertex_ai", "text-completion-openai": "openai"}


def provider_of(name: str) -> str:
    """Return the provider in a model's name. With no prefix, the name's first word stands for the provider."""
    prefix, slash, _ = name.partition("/")
    if slash:
        return _SAME.get(prefix, prefix)
    word = re.split("[^a-z.]", name.removeprefix("ft:"))[0]
    return _FAMILIES.get(word, word)


def provider_at(name: str) -> str:
    """Return the provider of a model that has an address. One with no prefix is called as OpenAI's are."""
    return provider_of(name) if "/" in name else "openai"


def address_of(model: Model) -> str | None:
    """Return the model's address, which litellm takes from the options too."""
    return model.options.get("base_url") or model.options.get("api_base") or model.api_base


def same(one: str | None, other: str | None) -> bool:
    return bool(one and other and one.rstrip("/") == other.rstrip("/"))


def is_own(provider: str, address: str, environ: Mapping[str, str]) -> bool:
    """Whether the provider's exported key was given for this address: its own, or one that is exported beside it."""
    if any(same(address, environ.get(f"{provider.upper()}_{name}")) for name in ("API_BASE", "BASE_URL")):
        return True
    try:
        parts = urlsplit(address)
    except ValueError:
        return False
    return parts.scheme == "https" and provider in HOSTS and bool(re.fullmatch(HOSTS[provider], parts.hostname or ""))


def is_keyless(model: Model, environ: Mapping[str, str], name: str | None = None) -> bool:
    """Return whether the model has an address for which no key was given. `name` is the name that litellm gets."""
    address = address_of(model)
    given = model.api_key or model.options.get("api_key")
    return bool(address and not given and not is_own(provider_at(name or model.name), address, environ))
