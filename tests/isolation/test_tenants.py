"""No run uses another tenant's credentials, or another caller's values."""

import asyncio
import contextvars
from dataclasses import dataclass
from types import SimpleNamespace

import httpx2
import pytest
from pydantic import SecretStr

from perdure import (
    Agent,
    AgentRuntime,
    AsyncAgentRuntime,
    DefinitionError,
    Endpoint,
    ModelFailure,
    ModelRequest,
    RequestConfig,
    ToolContext,
    http_tool,
    mcp_tool,
    tool,
)
from perdure.activities.providers.endpoint import close_clients
from perdure.core.messages import user
from perdure.testing import calls, scripted
from support.mcp_desk import HttpDesk
from support.processes import eventually, pending
from support.web import reply

WAITS = "may be another tenant's"


@pytest.fixture
def desk(perdure_env, model_server, site):
    model_server.script = scripted(calls("pay"), "Done.")

    def make(key, headers=None):
        headers = headers or {"Authorization": f"Bearer {key}"}
        pay = http_tool("pay", url=f"{site.url}/pay", method="POST", headers=headers, approval_required=True)
        return Agent("support", Endpoint("openai/test", api_key=key), tools=[pay])

    return make


@pytest.fixture
def sent(model_server, site):
    """The keys that the model and the tool have been sent."""
    return lambda: [each.headers["Authorization"][7:] for each in (*model_server.received, *site.seen)]


def left_waiting(agent, *served, **options):
    """Start a run, and end its only worker once it waits for approval."""
    with AgentRuntime(*served) as runtime:
        pending(handle := runtime.start(agent, "Pay", **options))
    return handle.workflow_id


@pytest.mark.parametrize(("context", "is_served"), [({}, False), ({"tenant": "acme"}, True)])
def test_a_run_waits_for_its_own_tenants_agent(desk, sent, context, is_served):
    acme = desk("acme-key-1111")
    run_id = left_waiting(acme, *[acme] * is_served, context=context)
    with AgentRuntime(desk("globex-key-2222")) as runtime:
        (handle := runtime.handle(run_id)).approve()
        eventually(lambda: "attempt 12" in handle.get_status().waiting_for)  # Past when a deploy takes over.
        assert WAITS in handle.get_status().waiting_for and sent() == ["acme-key-1111"]
        runtime.register(desk("acme-key-1111"))
        assert handle.wait().is_success
    assert sent() == ["acme-key-1111"] * 3


@pytest.mark.parametrize("way", ["served", "from a variable", "given to the handle"])
def test_a_rotated_key_takes_over(desk, sent, monkeypatch, way):
    def version(key):
        if way == "from a variable":
            monkeypatch.setenv("ACME_KEY", key)
        return desk(key)

    old = version("old-key-1111")
    run_id = left_waiting(old, old) if way == "served" else left_waiting(old, context={"tenant": "acme"})
    with AgentRuntime(new := version("new-key-2222")) as runtime:
        (handle := runtime.handle(run_id, new if way == "given to the handle" else None)).approve()
        assert handle.wait().is_success
    assert sent() == ["old-key-1111", "new-key-2222", "new-key-2222"]


def test_a_client_with_one_tenants_agent_is_not_served_by_anothers(desk, sent):
    with AgentRuntime(desk("globex-key-2222")), AgentRuntime(worker=False) as client:
        handle = client.start(desk("acme-key-1111"), "Pay")
        eventually(lambda: WAITS in handle.get_status().waiting_for)
    assert sent() == []


def test_a_closure_over_one_tenants_data_does_not_serve_another(perdure_env):
    def desk(database):
        read = tool(lambda: database, name="read", approval_required=True)
        return Agent("support", scripted(calls("read"), "Done."), tools=[read])

    run_id = left_waiting(desk("acme.db"), context={"tenant": "acme"})
    with AgentRuntime(desk("globex.db")) as runtime:
        (handle := runtime.handle(run_id)).approve()
        eventually(lambda: WAITS in handle.get_status().waiting_for)


def closing_over(api_key):
    return tool(lambda: repr(api_key), name="act").definition


def holding(settings):
    return tool(lambda: repr(settings), name="act").definition


def with_headers(headers):
    return http_tool("act", url="https://shop.example/", headers=headers).definition


def with_model(api_key):
    return Agent("desk", Endpoint("openai/test", api_key=api_key)).compile().definition.models[0].function


@pytest.mark.parametrize(
    "make",
    [
        lambda key: closing_over(SecretStr(key)),
        lambda key: closing_over(key.encode()),
        lambda key: holding(SimpleNamespace(api_key=key)),
        lambda key: holding({"auth": ("shop", key)}),
        lambda key: holding(SimpleNamespace(headers=httpx2.Headers({"Authorization": key}))),
        lambda key: with_headers({"Authorization": f"Bearer ${{{key}}}"}),
        lambda key: with_headers(lambda context: {"Authorization": key}),
        lambda key: with_model(lambda context: key),
        lambda key: with_model(eval(f"lambda context: {key}.get_token()")),
        lambda key: with_model(eval(f"lambda context: tokens[{key!r}]")),
        lambda key: mcp_tool(command="desk", env={"TOKEN": f"${{{key}}}"}).definition,
    ],
)
def test_however_a_credential_is_held_only_its_own_version_may_take_over(make):
    started = make("ACME").replace(captured="")
    assert started.accepts(make("ACME")) and not started.accepts(make("GLOBEX"))


def test_a_function_that_chooses_by_the_context_may_gain_tenants_and_rotate_keys():
    def version(keys):
        return with_model(lambda context: keys[context.tenant]["api_key"])

    assert version({"acme": {"api_key": "old"}}).accepts(version({"acme": {"api_key": "new"}, "globex": {}}))


def test_one_agent_serves_every_tenant_and_records_no_key(desk, sent, model_server):
    keys = {"acme": "acme-key-1111", "globex": "globex-key-2222"}

    async def headers(context: ToolContext):
        return {"Authorization": f"Bearer {context.services[context.tenant]}"}

    team = Agent("team", agents=[desk(lambda context: keys[context.tenant], headers)], strategy="sequential")
    with AgentRuntime(team, services=keys) as runtime:
        for tenant in keys:
            handle = runtime.start("team", "Pay", context={"tenant": tenant})
            assert runtime.handle(pending(handle)[0].run_id).get_status().tenant == tenant
            keys[tenant] += "-rotated"
            handle.approve()
            assert handle.wait().is_success
            assert not any(
                b"-key-" in e.SerializeToString() for h in handle.history().histories for e in h.events
            )
        stranger = runtime.run("team", "Pay", context={"tenant": "initech"})

    acme, globex = keys.values()
    assert sent() == ["acme-key-1111", acme, "globex-key-2222", globex, acme, globex]
    assert stranger.stop_reason == "authentication" and "initech" in stranger.error


def test_a_function_that_gives_no_key_never_falls_back_on_the_environment(desk, sent):
    with AgentRuntime() as runtime:
        result = runtime.run(desk(lambda context: None, {"A": "b"}), "Pay")
    assert (result.stop_reason, sent()) == ("authentication", [])


async def test_tenants_share_no_mcp_session(perdure_env):
    server = await HttpDesk(sessions=True).start()
    tools = mcp_tool(server.url, headers=lambda context: {"Authorization": f"Bearer {context.tenant}"})
    agent = Agent("desk", scripted(calls("totals"), "Done."), tools=[tools])
    async with AsyncAgentRuntime() as runtime:
        for _ in range(2):
            runs = (runtime.run(agent, "Go", context={"tenant": name}) for name in ("acme", "globex"))
            assert [run.tool_calls[0].result for run in await asyncio.gather(*runs)] == [{"open": 3}] * 2
    await server.stop()

    used = {(h["mcp-session-id"], h["authorization"]) for _, h in server.requests if "mcp-session-id" in h}
    assert len(used) == len(dict(used)) == 2


async def test_a_cookie_that_one_key_was_given_is_not_sent_with_another(site):
    site.routes["/v1/chat/completions"] = reply({}, 400, set_cookie="account=acme")
    for key in ("acme-key-1111", "globex-key-2222"):
        model = Endpoint("openai/test", api_key=key, base_url=f"http://localhost:{site.port}/v1")
        with pytest.raises(ModelFailure):
            await model.complete(ModelRequest(RequestConfig(), [user("Hi")]), print)
    await close_clients()

    assert [seen.headers["Cookie"] for seen in site.seen] == [None, None]


@pytest.mark.parametrize("is_async", [False, True])
async def test_no_tool_sees_a_callers_context_variables(perdure_env, is_async):
    caller = contextvars.ContextVar("caller", default="nobody")

    async def read() -> str:
        return caller.get()

    who = tool(read if is_async else lambda: caller.get(), name="who")
    agent = Agent("desk", scripted(calls("who"), "Done."), tools=[who])

    async def request(name):
        caller.set(name)
        return (await runtime.run(agent, "Go")).tool_calls[0].result

    async with AsyncAgentRuntime() as runtime:
        assert [await asyncio.create_task(request(name)) for name in ("ada", "bob")] == ["nobody"] * 2


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("agents.run_context", "RunContextWrapper"),
        ("pydantic_ai.tools", "RunContext"),
        ("fastmcp", "Context"),
    ],
)
def test_another_frameworks_context_is_refused(module, name):
    """The type is a stand-in with the real one's name and module."""
    theirs = dataclass(type(name, (), {"__annotations__": {"user_id": str}, "__module__": module}))

    def balance(ctx: theirs | None, currency: str) -> int: ...

    with pytest.raises(DefinitionError, match=f"'ctx' is another framework's {name}.*ToolContext"):
        tool(balance)


@pytest.mark.parametrize("turn", [1, 2])
def test_tests_share_no_conversation_and_no_idempotency_key(perdure_runtime, turn):
    agent = Agent("shared-name", scripted(f"Test {turn}"))
    assert len(perdure_runtime.run(agent, "Hi", session_id="s").messages) == 2
    assert perdure_runtime.run(agent, "Hi", idempotency_key="k").output == f"Test {turn}"


def test_the_model_server_takes_calls_that_name_another_address(runtime, model_server, site):
    for model in (Endpoint("openai/test", base_url=site.url), "anthropic/claude-sonnet-4-5"):
        assert runtime.run(Agent("desk", model), "Hi").output == "OK"
    assert (len(model_server.received), site.seen) == (2, [])
