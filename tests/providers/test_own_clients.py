"""An `Endpoint` with a client of the user's, from the real `openai` and `anthropic` packages."""

import asyncio
import base64
import json
import struct
import threading
import zlib

import anthropic
import httpx2
import openai
import pytest

from perdure import Agent, AsyncAgentRuntime, DefinitionError, Endpoint
from perdure.activities.providers.config import IDLE_VARIABLE
from perdure.sdk.compiler import compile_agent
from perdure.testing import fails, says, stalls
from support.claude import streamed, text
from support.models import ask, failure_of, until
from support.web import reply

KEY = "own-client-4f9d27c1b8"
AZURE = {"api_version": "2025-04-01"}
PATHS = ("/v1/chat/completions", "/v1/messages", "/openai/deployments/test/chat/completions")
CLIENTS = {
    "openai": ("openai", lambda root: openai.OpenAI(api_key=KEY, base_url=f"{root}/v1")),
    "openai-async": ("openai", lambda root: openai.AsyncOpenAI(api_key=KEY, base_url=f"{root}/v1")),
    "azure": ("azure", lambda root: openai.AzureOpenAI(api_key=KEY, azure_endpoint=root, **AZURE)),
    "anthropic": ("anthropic", lambda root: anthropic.Anthropic(api_key=KEY, base_url=root)),
    "anthropic-async": ("anthropic", lambda root: anthropic.AsyncAnthropic(api_key=KEY, base_url=root)),
}


@pytest.fixture(params=CLIENTS)
async def model(request, server):
    provider, make = CLIENTS[request.param]
    client = make(server.url.removesuffix("/v1"))
    yield Endpoint(f"{provider}/test", client=client, extra_headers={"X-Team": "a"})
    if closing := client.close():
        await closing


async def test_a_reply_streams_with_the_clients_key_and_no_other(server, model):
    server.script, pieces = says("An answer in several pieces."), []
    got = await ask(model, on_text=pieces.append)
    [seen] = server.received
    assert "".join(pieces) == got.message.content and len(pieces) > 1 and got.usage.input_tokens == 10
    assert KEY in str(seen.headers) and "key-for" not in str(seen.headers) and seen.headers["x-team"] == "a"
    assert seen.path in PATHS


async def test_a_failure_is_classified_masked_and_not_retried_by_the_client(server, model):
    server.script = fails(429, message=f"Slow down, {KEY}", retry_after=7)
    failure = await failure_of(model)
    assert (failure.kind, failure.retry_after, len(server.received)) == ("rate_limit", 7, 1)
    assert KEY not in str(failure) and failure.__context__ is None
    server.script = says("An answer that breaks off.").drop_after(2)
    assert (await failure_of(model)).kind == "unavailable"


async def test_a_stalled_or_cancelled_call_lets_go_of_its_connection(server, model, monkeypatch):
    server.script = stalls()
    call = asyncio.create_task(ask(model))
    await until(lambda: server.open_streams)
    call.cancel()
    await until(lambda: server.disconnects == 1)
    monkeypatch.setenv(IDLE_VARIABLE, "0.2")
    assert "no progress" in str(await failure_of(model))
    await until(lambda: not server.open_streams)


@pytest.mark.parametrize("name", CLIENTS)
async def test_an_error_that_never_ends_is_cut_short(site, name):
    provider, make = CLIENTS[name]
    endless = reply(b"Overloaded. " * 10_000, 503, content_length=10**9)
    site.routes = dict.fromkeys(PATHS, endless)
    failure = await failure_of(Endpoint(f"{provider}/test", client=(client := make(site.url))))
    assert "HTTP 503: Overloaded" in str(failure)
    if closing := client.close():
        await closing


async def test_a_key_follows_no_redirect(server, site):
    site.routes["/v1/messages"] = reply(b"", 307, location=f"{server.url}/messages")
    failure = await failure_of(
        Endpoint("claude/m", client=anthropic.Anthropic(api_key=KEY, base_url=site.url))
    )
    assert "redirects" in str(failure) and not server.received


def aws_frame(event):
    """One event in AWS's binary stream format."""
    payload = json.dumps({"bytes": base64.b64encode(event.removeprefix(b"data: ")).decode()}).encode()
    fields = ((b":message-type", b"event"), (b":event-type", b"chunk"))
    headers = b"".join(bytes([len(name)]) + name + struct.pack(">BH", 7, len(v)) + v for name, v in fields)
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


@pytest.mark.parametrize("kind", [anthropic.AnthropicBedrock, anthropic.AsyncAnthropicBedrock])
async def test_bedrock_is_signed_for_read_and_priced(server, site, monkeypatch, kind):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    name = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    events = streamed(text("From Bedrock."), input_tokens=1000, output_tokens=100).chunks
    site.routes[f"/model/{name}/invoke-with-response-stream"] = reply(b"".join(map(aws_frame, events)))
    client = kind(
        aws_access_key="AKIA4F9D27C1", aws_secret_key=KEY, aws_region="us-east-1", base_url=site.url
    )
    got = await ask(Endpoint(f"bedrock/{name}", client=client))
    [seen] = site.seen
    assert (got.message.content, got.usage.cost_usd) == ("From Bedrock.", pytest.approx(0.0033 + 0.00165))
    assert seen.headers["Authorization"].startswith("AWS4-HMAC-SHA256") and b"cache_control" in seen.body


@pytest.mark.parametrize("kind", [anthropic.AnthropicVertex, anthropic.AsyncAnthropicVertex])
async def test_vertex_gets_the_model_in_its_path(server, site, kind):
    name = "claude-sonnet-4-5@20250929"
    path = f"/projects/shop/locations/global/publishers/anthropic/models/{name}:streamRawPredict"
    site.routes[path] = reply(b"".join(streamed(text("From Vertex.")).chunks))
    client = kind(region="global", project_id="shop", access_token=KEY, base_url=site.url)
    got = await ask(Endpoint(f"anthropic/{name}", client=client))
    assert got.message.content == "From Vertex." and got.usage.cost_usd > 0


@pytest.mark.parametrize("kind", [openai.AzureOpenAI, openai.AsyncAzureOpenAI])
async def test_a_token_callback_runs_off_the_workers_loop_and_its_token_is_masked(perdure_env, server, kind):
    threads, token = [], f"issued-{kind.__name__}-93b1e07a"

    def sign_in():
        threads.append(threading.current_thread())
        return token

    server.script = fails(401, message=f"The token {token} has expired.")
    client = kind(azure_ad_token_provider=sign_in, azure_endpoint=server.url, **AZURE)
    async with AsyncAgentRuntime() as runtime:
        result = await runtime.run(Agent("desk", Endpoint("azure/test", client=client)), "Hi")
    assert result.stop_reason == "authentication" and "The token [secret] has" in result.error
    [thread] = threads
    assert thread is threading.current_thread() if "Async" in kind.__name__ else thread.name == "perdure-tool"


async def test_a_callback_that_fails_is_named(server):
    def sign_in():
        raise KeyError("no such tenant")

    failure = await failure_of(
        Endpoint("openai/test", client=openai.OpenAI(api_key=sign_in, base_url=server.url))
    )
    assert failure.kind == "authentication" and "no such tenant" in str(failure)


def identity(client):
    function = (
        compile_agent(Agent("desk", Endpoint("openai/test", client=client))).definition.models[0].function
    )
    return function.variant, function.credentials


@pytest.mark.parametrize(
    "make",
    [
        lambda who: openai.OpenAI(api_key=f"key-of-{who}"),
        lambda who: openai.OpenAI(api_key=KEY, project=who),
        lambda who: openai.OpenAI(api_key=KEY, base_url=f"https://{who}.test"),
        lambda who: openai.OpenAI(api_key=KEY, default_headers={"X-Tenant": who}),
        lambda who: openai.OpenAI(api_key=KEY, http_client=httpx2.Client(auth=("user", f"pass-{who}-71"))),
        lambda who: openai.AzureOpenAI(
            azure_ad_token_provider=lambda: who, azure_endpoint="https://a.test", **AZURE
        ),
        lambda who: anthropic.AnthropicBedrock(aws_profile=who, aws_region="us-east-1"),
        lambda who: anthropic.AsyncAnthropicVertex(region="global", project_id=who, access_token=KEY),
    ],
)
def test_two_tenants_clients_differ_and_one_tenants_do_not(make):
    acme, again, globex = (identity(make(who)) for who in ("acme", "acme", "globex"))
    assert acme == again and acme[0] != globex[0] and acme[1] != globex[1]


async def test_using_a_client_does_not_change_whose_it_is(server):
    client = openai.OpenAI(api_key=lambda: f"rotating-{len(server.received)}-a81f", base_url=server.url)
    before = identity(client)
    await ask(Endpoint("openai/test", client=client))
    assert identity(client) == before


async def test_the_model_server_takes_the_calls_of_a_client_too(server, model_server, site):
    client = anthropic.AnthropicVertex(region="global", project_id="a", access_token=KEY, base_url=site.url)
    assert (await ask(Endpoint("anthropic/test", client=client))).message.content == "OK"
    assert not site.seen and KEY not in str(model_server.received[0].headers)


def test_what_is_no_client_or_clashes_with_one_is_refused():
    with pytest.raises(DefinitionError, match="openai or anthropic package"):
        Endpoint("openai/test", client=openai.OpenAI(api_key=KEY).chat)
    with pytest.raises(DefinitionError, match="Leave out `api_key`"):
        Endpoint("openai/test", client=openai.OpenAI(api_key=KEY), api_key=KEY)
