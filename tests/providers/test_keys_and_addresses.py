"""Names, keys and addresses. Default addresses are checked as data and never called."""

import subprocess
import sys
import traceback

import pytest
from hypothesis import given, settings, strategies as st

from perdure.activities.providers.config import resolve
from perdure.activities.providers.endpoint import Endpoint
from perdure.core.errors import ConfigurationError, DefinitionError
from perdure.core.providers import PROFILES, parse_model
from perdure.sdk.testing.scripted_model import fails
from support.models import ask, failure_of


@pytest.mark.parametrize(
    ("name", "provider", "model"),
    [
        (" OpenAI / gpt-4o ", "openai", "gpt-4o"),
        ("google_gemini/gemini-2.5-pro", "gemini", "gemini-2.5-pro"),
        ("azure_openai/My-Deployment", "azure", "My-Deployment"),
        ("grok/grok-4", "xai", "grok-4"),
        ("llama.cpp/smol", "llamacpp", "smol"),
        ("openrouter/meta/llama:free", "openrouter", "meta/llama:free"),
    ],
)
def test_a_name_is_read_as_people_type_it(name, provider, model):
    profile, model_id = parse_model(name)
    assert (profile.name, model_id) == (provider, model)


@pytest.mark.parametrize("name", ["gpt-4o", "openai/", "/gpt-4o", "", "openai:gpt-4o", "openai/a\nb"])
def test_a_malformed_name_is_shown_the_right_form(name):
    with pytest.raises(DefinitionError, match="provider/model"):
        parse_model(name)


def test_an_unknown_provider_gets_a_suggestion_and_a_way_out():
    with pytest.raises(DefinitionError, match=r"Did you mean 'anthropic'.*OPENAI_BASE_URL"):
        parse_model("antropic/claude")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text() | st.text().map("groq/{}".format))
def test_any_name_parses_to_a_stable_spelling_or_is_refused(name):
    try:
        profile, model = parse_model(name)
    except DefinitionError:
        return
    assert parse_model(f"{profile.name}/{model}") == (profile, model)


async def test_openai_itself_gets_responses_and_any_other_address_gets_chat(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    assert resolve(*parse_model("openai/gpt-5"), None, None).dialect.api == "chat"
    monkeypatch.setenv("OPENAI_BASE_URL", "")
    target = resolve(*parse_model("openai/gpt-5"), None, None)
    assert (target.address.base, target.dialect.api) == ("https://api.openai.com/v1", "responses")
    assert target.headers["OpenAI-Organization"] == "org-1"


def test_a_known_host_given_as_base_url_is_spoken_to_and_priced_as_itself():
    target = resolve(*parse_model("openai/small"), "a-key-of-its-own", "https://api.mistral.ai")
    assert (target.dialect, target.prices) == (PROFILES["mistral"].dialect, "mistral")
    assert target.address.base == "https://api.mistral.ai/v1"


@pytest.mark.parametrize("provider", PROFILES)
async def test_each_provider_gets_its_own_key_and_nothing_that_the_packages_read(
    server, monkeypatch, provider
):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Extra: private\nauthorization: Bearer private")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "admin-private")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token-private")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "x-api-key: private\nAnthropic-Version: private")
    assert (await ask(f"{provider}/test")).message.content == "OK"
    headers = server.received[0].headers
    key = f"key-for-{provider}-only"
    assert headers["api-key"] == key if provider == "azure" else headers["authorization"] == f"Bearer {key}"
    assert str(headers).count("key-for") == 1
    assert "private" not in str(headers)


async def test_an_explicit_address_never_gets_the_key_from_the_environment(server):
    await ask(Endpoint("openai/test", base_url=server.url))
    await ask(Endpoint("anthropic/test", base_url=server.url))
    own = Endpoint("groq/test", base_url=server.url, api_key="a-key-of-its-own")
    await ask(own)
    assert [got.headers.get("authorization") for got in server.received] == [
        None,
        None,
        "Bearer a-key-of-its-own",
    ]
    assert "key-for" not in str([got.headers for got in server.received])
    assert "a-key" not in repr(own)


@pytest.mark.parametrize("provider", ["openai", "ollama", "vllm", "llamacpp"])
async def test_a_server_of_ones_own_needs_no_key(server, monkeypatch, provider):
    monkeypatch.delenv(PROFILES[provider].key_variables[0])
    await ask(f"{provider}/test")
    assert "authorization" not in server.received[0].headers


async def test_a_missing_key_or_address_is_named(server, monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "AZURE_BASE_URL"):
        monkeypatch.delenv(variable)
    for name, setting in [
        ("openai", "OPENAI_API_KEY"),
        ("claude", "ANTHROPIC_API_KEY"),
        ("azure", "AZURE_BASE"),
    ]:
        with pytest.raises(ConfigurationError, match=setting):
            Endpoint(f"{name}/test").check()


@pytest.mark.parametrize(
    "key", ["sk-first\nsecond", "sk-first\rsecond", "sk-first second", "sk-firstésecond"]
)
async def test_a_malformed_key_is_named_not_shown_and_a_corrected_one_takes_effect(server, monkeypatch, key):
    model = Endpoint("openai/test")
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(ConfigurationError, match="OPENAI_API_KEY"):
        model.check()
    failure = await failure_of(model)
    assert (failure.kind, server.requests) == ("authentication", [])
    assert "OPENAI_API_KEY" in str(failure)
    assert "sk-first" not in "".join(traceback.format_exception(failure))

    monkeypatch.setenv("OPENAI_API_KEY", ' "sk-corrected"\r\n')
    await ask(model)
    assert server.received[0].headers["authorization"] == "Bearer sk-corrected"


async def test_a_key_that_the_server_echoes_is_in_no_error_or_chain(server):
    server.script = fails(401, message="x" * 960 + " Bad key: given-in-the-code")
    failure = await failure_of(Endpoint("openai/test", api_key="given-in-the-code"))
    assert "given-in" not in str(failure)
    assert (failure.__cause__, failure.__context__) == (None, None)


@pytest.mark.parametrize(
    ("variable", "form", "path"),
    [
        ("OPENAI_BASE_URL", " http://{}/v1/ ", "/v1/chat/completions"),
        ("OPENAI_BASE_URL", "{}/v1/chat/completions", "/v1/chat/completions"),
        ("OLLAMA_BASE_URL", "http://{}", "/v1/chat/completions"),
        ("AZURE_OPENAI_ENDPOINT", "http://{}/", "/openai/v1/chat/completions"),
        (
            "AZURE_BASE_URL",
            "http://{}/openai/deployments/d?api-version=1",
            "/openai/deployments/d/chat/completions",
        ),
    ],
)
async def test_an_address_is_read_as_people_type_it(server, monkeypatch, variable, form, path):
    monkeypatch.delenv("AZURE_BASE_URL")
    monkeypatch.setenv(variable, form.format(f"127.0.0.1:{server.port}"))
    await ask(f"{variable.partition('_')[0]}/test")
    assert server.received[0].path == path


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OPENAI_BASE_URL", "sk-hidden-value"),
        ("OPENAI_BASE_URL", "http://127.0.0.1:hidden/v1"),
        ("OPENAI_BASE_URL", "http://127.0.0.1/v1?api_key=hidden"),
        ("PERDURE_OPENAI_API", "grpc"),
        ("PERDURE_MODEL_IDLE_SECONDS", "nan"),
        ("PERDURE_MODEL_IDLE_SECONDS", "0"),
    ],
)
async def test_a_wrong_setting_is_named(server, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigurationError, match=variable) as caught:
        Endpoint("openai/test").check()
    assert "hidden" not in str(caught.value)


async def test_a_password_in_the_address_is_sent_as_a_login_and_never_logged(server, caplog):
    caplog.set_level("DEBUG")
    server.script = fails(404)
    failure = await failure_of(Endpoint("openai/test", base_url=server.url.replace("//", "//me:p%40ss@")))
    assert server.received[0].headers["authorization"] == "Basic bWU6cEBzcw=="
    assert "p%40ss" not in str(failure) + caplog.text


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_a_proxy_carries_requests_to_other_machines_only(server, site, monkeypatch, provider):
    for name in ("http_proxy", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", site.url.replace("//", "//me:p#ss-4821@"))
    await ask(Endpoint(f"{provider}/test", base_url=server.url.replace("127.0.0.1", "localhost")))
    await failure_of(Endpoint(f"{provider}/test", base_url="http://models.test/v1"))
    [seen] = site.seen
    assert seen.target.startswith("http://models.test/v1/") and seen.headers["Proxy-Authorization"]


def test_checking_a_model_imports_no_client():
    code = (
        "import sys; from perdure.activities.providers.endpoint import Endpoint;"
        "Endpoint('openai/x', api_key='a-key').check();"
        "assert not {'openai', 'anthropic', 'aiohttp', 'httpx2', 'genai_prices'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
