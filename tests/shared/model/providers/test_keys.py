"""A key goes only to the endpoint that it was given for."""

import json
from contextlib import suppress

import pytest

from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.imports import load_litellm
from nightdesk.shared.model.provider import Bill, ModelError, Provider
from nightdesk.shared.settings import endpoints, roles
from nightdesk.shared.settings.main import Model, Models
from tests.cli.command import nightdesk
from tests.shared.model.providers.server import NAMES

pytestmark = pytest.mark.xdist_group("litellm")

OTHERS = ["azure", "azure_ai", "cerebras", "cohere_chat", "fireworks_ai", "groq", "hosted_vllm", "litellm_proxy", "xai"]
VARIABLES = [f"{name.removesuffix('_chat').upper()}_API_KEY" for name in (*NAMES, *OTHERS)]
EXPORTED = dict.fromkeys(
    [*VARIABLES, "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "GIGACHAT_ACCESS_TOKEN"], "exported-key"
)
HERE, THERE = "http://127.0.0.1:8000/v1", "http://127.0.0.1:9000/v1"


@pytest.fixture
def exported(monkeypatch):
    for name, value in EXPORTED.items():
        monkeypatch.setenv(name, value)


def call(runner, model, stream=False):
    provider = Provider(load_litellm(), Model(**model))
    return runner.run(provider.complete([{"role": "user", "content": "Hello."}], [], Bill(), stream=stream))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", NAMES)
def test_a_server_of_ones_own_answers_and_gets_no_exported_key(providers, runner, exported, provider, stream):
    providers.script = lambda request: "Hello."
    answer = call(runner, providers.model(provider, api_key=None), stream)
    assert answer["choices"][0]["message"]["content"] == "Hello."
    assert "exported-key" not in str(providers.heads)


@pytest.mark.parametrize("provider", OTHERS)
@pytest.mark.parametrize("option", [None, "api_base", "base_url"])
def test_nor_does_it_under_another_providers_name(providers, runner, exported, provider, option):
    providers.script, address = lambda request: "Hello.", providers.model("local")["api_base"]
    with suppress(ModelError):  # the server need not speak that one's format
        call(runner, {"name": f"{provider}/m"} | ({"options": {option: address}} if option else {"api_base": address}))
    assert providers.heads
    assert "exported-key" not in str(providers.heads)


@pytest.mark.parametrize("provider", ["cerebras", "litellm_proxy", "moonshot", "openai"])
def test_openais_key_goes_to_no_other_provider_that_lacks_one(providers, runner, monkeypatch, provider):
    providers.script = lambda request: "Hello."
    monkeypatch.setenv("OPENAI_API_KEY", "exported-key")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: exported-key")
    monkeypatch.setenv(f"{provider.upper()}_API_BASE", providers.model("local")["api_base"])
    call(runner, {"name": f"{provider}/m"})
    assert ("exported-key" in str(providers.heads)) == (provider == "openai")


def test_a_provider_that_finds_its_own_credentials_is_not_called_elsewhere(providers, runner, exported):
    with pytest.raises(ModelError, match="GIGACHAT_API_BASE"):
        call(runner, {"name": "gigachat/m", "api_base": providers.model("local")["api_base"]})
    assert not providers.heads


def test_an_exported_key_goes_to_the_address_that_is_exported_beside_it(providers, runner, exported, monkeypatch):
    providers.script, model = lambda request: "Hello.", providers.model("anthropic", api_key=None)
    monkeypatch.setenv("ANTHROPIC_API_BASE", model["api_base"] + "/")
    call(runner, model)
    assert "exported-key" in str(providers.heads)


@pytest.mark.parametrize(
    ("address", "own"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example.com/v1", False),
        ("https://api.openai.com@example.com/v1", False),
        ("https://api.anthropic.com", False),
        ("https://[", False),
    ],
)
def test_a_providers_own_address(address, own):
    assert endpoints.is_own("openai", address, {}) is own


def places(environ=None, **models):
    chains = roles.choose(Models(**models), environ or {})
    found = (model for chain in chains.values() for model in chain)
    return {each.name: (each.api_base, each.api_key and each.api_key.get_secret_value()) for each in found}


def test_only_models_of_its_provider_inherit_an_address_and_its_key():
    fallbacks = [
        "anthropic/a",
        {"name": "anthropic/own-key", "api_key": "own"},
        {"name": "openai/elsewhere", "api_base": THERE},
        {"name": "openai/by-option", "options": {"api_base": THERE}},
        {"name": "anthropic/gateway", "api_base": HERE},
        "openai/spare",
    ]
    worker = {"name": "Qwen/Qwen3", "fallbacks": fallbacks}
    others = {"summary": "ollama_chat/s", "choices": {"other": "gemini/g"}}
    assert places(api_base=HERE, api_key="K", router="small", worker=worker, **others) == {
        **dict.fromkeys(["small", "Qwen/Qwen3", "anthropic/gateway", "openai/spare"], (HERE, "K")),
        **dict.fromkeys(["anthropic/a", "openai/by-option", "ollama_chat/s", "gemini/g"], (None, None)),
        "anthropic/own-key": (None, "own"),
        "openai/elsewhere": (THERE, None),
    }


@pytest.mark.parametrize("names", [("anthropic/a", "openai/mine"), ("ollama_chat/mine", "openai/gpt")])
def test_of_two_providers_the_address_is_for_the_server_of_ones_own(names):
    for router, worker in (names, names[::-1]):
        found = places(api_base=HERE, router=router, worker=worker)
        assert found == {name: (HERE if "mine" in name else None, None) for name in names}


def test_a_lone_key_goes_to_one_provider_and_is_never_guessed():
    worker = {
        "name": "claude-large",
        "fallbacks": [
            "openai/o",
            "nebius/n",
            "command-r",
            "anthropic.claude-on-bedrock",
            {"name": "anthropic/x", "api_base": THERE},
        ],
    }
    found = places(api_key="K", router="anthropic/small", worker=worker)
    assert [name for name, (_, key) in found.items() if key] == ["anthropic/small", "claude-large"]
    mixed = {"api_key": "K", "router": "anthropic/a", "worker": "openai/o"}
    assert places({"ANTHROPIC_API_KEY": "its"}, **mixed) == {"anthropic/a": (None, None), "openai/o": (None, "K")}
    with pytest.raises(UserError, match="anthropic or of openai"):
        places(**mixed)
    assert roles.unlisted_model("mistral/m", Models(api_key="K", router="anthropic/a"), {}).api_key is None


def test_every_provider_that_litellm_knows_is_kept_from_anothers_address():
    prefixes = {getattr(each, "value", each) for each in load_litellm().provider_list}
    others = [f"{prefix}/m" for prefix in prefixes if endpoints.provider_of(f"{prefix}/m") != "openai"]
    found = places(api_base=HERE, api_key="K", router={"name": "openai/mine", "fallbacks": others})
    assert found == {"openai/mine": (HERE, "K")} | dict.fromkeys(others, (None, None))


@pytest.mark.parametrize("main", ["hosted_vllm/mine", "moonshot/mine", {"name": "anthropic/mine", "api_base": HERE}])
def test_a_fallback_does_not_take_the_address_of_the_main_model(main):
    router = (main if isinstance(main, dict) else {"name": main}) | {"fallbacks": ["openai/gpt"]}
    found = places(api_base=HERE, api_key="K", router=router)
    assert found == {router["name"]: (HERE, "K"), "openai/gpt": (None, None)}


def test_a_lone_key_is_for_the_address_that_both_roles_name():
    router, worker = {"name": "openai/small", "api_base": HERE}, {"name": "openai/large", "api_base": HERE}
    ours = dict.fromkeys(["openai/small", "openai/large"], (HERE, "K"))
    assert places(api_key="K", router=router, worker=worker) == ours
    spare = {"api_key": "K", "router": router, "worker": worker | {"fallbacks": ["anthropic/a"]}}
    assert places({"ANTHROPIC_API_KEY": "its"}, **spare) == ours | {"anthropic/a": (None, None)}
    with pytest.raises(UserError, match="or of anthropic"):
        places(**spare)
    apart = places(api_key="K", router=router, worker=worker | {"api_base": THERE})
    assert apart == {"openai/small": (HERE, None), "openai/large": (THERE, None)}
    assert not roles.unlisted_model("mistral/m", Models(api_key="K", router=router), {}).api_key


def test_a_lone_key_is_not_ollamas():
    found = places(api_key="K", router="ollama_chat/small", worker="anthropic/a")
    assert found == {"ollama_chat/small": (None, None), "anthropic/a": (None, "K")}


@pytest.mark.long
def test_doctor_goes_on_past_a_key_whose_owner_is_in_doubt(tmp_path):
    (tmp_path / "nightdesk.toml").write_text('[models]\napi_key = "K-1"\nrouter = "anthropic/a"\nworker = "openai/o"')
    said = nightdesk("doctor", "--json", "--data", tmp_path).stdout
    found = {each["check"]: each for each in map(json.loads, said.splitlines())}
    assert "could be the key of" in found["models"]["detail"]
    assert found["metrics"]["state"] == "ok"


@pytest.mark.long
@pytest.mark.parametrize("command", ["init", "doctor"])
def test_init_and_doctor_send_no_exported_key_and_say_so(providers, tmp_path, command):
    providers.script, address = lambda request: "Hello.", providers.model("local")["api_base"]
    flags = ["--yes", "--provider=openai", f"--api-base={address}", "--router=small", "--worker=small"]
    if command == "doctor":
        flags = []
        (tmp_path / "nightdesk.toml").write_text(f'[models]\nrouter = "small"\napi_base = {json.dumps(address)}')
    done = nightdesk(command, "--data", tmp_path, *flags, env=EXPORTED)
    assert providers.heads
    assert "exported-key" not in str(providers.heads)
    assert "OPENAI_API_KEY is not sent to its api_base" in done.stdout
