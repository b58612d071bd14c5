"""MCP servers, HTTP tools and their secrets, in whole runs."""

import asyncio
import json
import logging
from pathlib import Path

import pytest

from perdure import Agent, AsyncAgentRuntime, Endpoint, Guardrail, RegexGuardrail, http_tool, mcp_tool
from perdure.activities import redaction
from perdure.testing import calls, fails, scripted
from support.mcp_desk import LONG_NAME, PAGES, HttpDesk
from support.replays import runs_replayed
from support.web import Site, reply


@pytest.fixture
async def runtime(perdure_env, request, monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())
    async with AsyncAgentRuntime(task_queue=request.node.name, drain_seconds=1) as runtime:
        yield runtime


@pytest.fixture
async def desks():
    started = [await HttpDesk("east").start(), await HttpDesk("west", sessions=True).start()]
    yield started
    for desk in started:
        await desk.stop()


@pytest.fixture
def site():
    yield (started := Site())
    started.close()


async def until_waiting(handle):
    async for event in handle.events():
        if event.type == "waiting":
            return event
    raise AssertionError(event)


async def test_tools_are_listed_once_per_run_over_every_page(runtime, desks):
    model = scripted(*[calls("totals")] * 9, "Done")
    agent = Agent("a", model, tools=[mcp_tool(desks[0].url)], max_repeats=None)
    for runs in (1, 2):
        handle = await runtime.start(agent, "Hi")
        assert [call.result for call in (await handle.wait()).tool_calls] == [{"open": 3}] * 9
        assert desks[0].count("tools/list") == 2 * runs
    assert {len(request.frame.tools) for request in model.requests} == {len(PAGES[0] + PAGES[1])}
    assert json.loads(model.requests[-1].messages[-1].content) == {"open": 3}
    assert await asyncio.to_thread(runs_replayed, await handle.history()) == 1


async def test_clashing_and_overlong_names_reach_the_right_server(runtime, desks):
    """Neither server is given a name, and a function has the same name again."""

    def create_ticket(title: str) -> str:
        return "own"

    def call_all(request):
        first, *others = (calls(spec.name, title="Jam") for spec in request.frame.tools)
        return sum(others, first)

    model, names = scripted(call_all, "Done"), ["create_ticket", LONG_NAME]
    servers = [mcp_tool(desk.url, tool_names=names) for desk in desks]
    result = await runtime.run(Agent("a", model, tools=[create_ticket, *servers]), "Hi")
    offered = {spec.name for spec in model.requests[0].frame.tools}
    assert len(offered) == 5 and all(len(name) <= 64 and name.isidentifier() for name in offered)
    ran = [f'{desk.label} ran {name} {{"title": "Jam"}}' for desk in desks for name in names]
    assert [call.result for call in result.tool_calls] == ["own", *ran]


async def test_a_server_that_restarts_or_fails_does_not_end_the_run(runtime, desks):
    desk = desks[1]
    model = scripted(calls("totals"), calls("create_ticket", title="Jam"), calls("picture"), "Done")
    server = mcp_tool(desk.url, name="tickets", approval_required=["create_ticket", "picture"])
    handle = await runtime.start(Agent("a", model, tools=[server]), "Hi")
    async for event in handle.events():
        if event.type == "waiting" and event.tool_name == "create_ticket":
            await desk.stop()
            await desk.start()
        elif event.type == "waiting":
            desk.faults["tools/call"] = 504
        if event.type == "waiting":
            await handle.approve()
    result = await handle.wait()
    _, created, failed = result.tool_calls
    assert (result.output, created.is_error, failed.is_error) == ("Done", False, True)
    assert "tickets" in failed.result and "504" in failed.result
    assert [name for name, _ in desk.calls] == ["totals", "create_ticket"]


@pytest.mark.parametrize("fault", ["hang", 504])
async def test_a_listing_that_fails_ends_the_run_with_the_servers_name(runtime, desks, fault):
    desks[0].faults["tools/list"] = fault
    server = mcp_tool(desks[0].url, name="tickets", timeout_seconds=1)
    result = await runtime.run(Agent("a", scripted("Done"), tools=[server]), "Hi")
    assert (result.status, result.turns) == ("FAILED", 0) and "tickets" in result.error


async def test_a_servers_guardrails_and_schemas_apply_to_each_of_its_tools(runtime, desks):
    server = mcp_tool(desks[0].url, guardrails=[RegexGuardrail("Jam", on_fail="fix")])
    model = scripted(calls("create_ticket"), calls("create_ticket", title="Jam"), "Done")
    result = await runtime.run(Agent("a", model, tools=[server]), "Hi")
    assert "'title' is a required property" in result.tool_calls[0].result
    assert desks[0].calls == [("create_ticket", {"title": "[removed]"})]


async def test_a_guardrail_holds_only_the_large_calls_of_an_http_tool_for_approval(runtime, site):
    small = Guardrail(lambda args: int(args["cents"]) < 100, on_fail="human")
    pay = http_tool("pay", "Pay.", f"{site.url}/pay/{{cents}}", method="POST", guardrails=[small])
    model = scripted(calls("pay", cents=5), calls("pay", cents=500), "Done")
    handle = await runtime.start(Agent("a", model, tools=[pay]), "Hi")
    assert ((await until_waiting(handle)).args, len(site.seen)) == ({"cents": "500"}, 1)
    await handle.approve()
    assert (await handle.wait()).is_success
    assert [seen.target for seen in site.seen] == ["/pay/5", "/pay/500"]


async def test_a_model_cannot_leave_an_http_tools_route(runtime, site):
    turns = (calls("order", id=value) for value in ("..", "../admin", "a?b=1", "%2e%2e"))
    order = http_tool("order", "Find an order.", f"{site.url}/orders/{{id}}/status")
    result = await runtime.run(Agent("a", scripted(*turns, "Done"), tools=[order]), "Hi")
    assert [call.is_error for call in result.tool_calls[:3]] == [True, True, False]
    assert site.seen[0].target == "/orders/a%3Fb%3D1/status"
    assert [seen.target for seen in site.seen[1:]] in ([], ["/orders/%252e%252e/status"])


async def test_no_secret_is_recorded_or_logged_and_rotated_ones_reach_a_waiting_run(
    runtime, server, desks, site, monkeypatch, caplog, perdure_env
):
    """The model's server and the site both repeat their secrets in errors."""
    # The servers run in this process too, and what they log of their requests is their own affair.
    caplog.set_level(logging.DEBUG)
    caplog.handler.addFilter(lambda record: not record.name.startswith(("mcp.server", "uvicorn")))

    def rotate(age):
        for name in ("OPENAI_API_KEY", "DESK_TOKEN", "SHOP_TOKEN"):
            monkeypatch.setenv(name, f"hush-{age}-{name}")

    site.routes["/pay"] = lambda seen: reply({"refused": dict(seen.headers)}, 403)
    headers = {"Authorization": "Bearer ${SHOP_TOKEN}", "X-Api-Key": "hush-literal-header"}
    pay = http_tool("pay", "Pay.", f"{site.url}/pay", method="POST", headers=headers, approval_required=True)
    desk = mcp_tool(desks[0].url, headers={"Authorization": "Bearer ${DESK_TOKEN}"})
    busy = fails(503, message="hush-old-OPENAI_API_KEY is busy")
    server.script = {
        "m": scripted(busy, calls("pay"), calls("totals"), fails(401, message="Bad hush-new-OPENAI_API_KEY")),
        "spare": fails(401, message="Bad hush-literal-key"),
    }
    spare = Endpoint("groq/spare", base_url=server.url, api_key="hush-literal-key")
    rotate("old")
    handle = await runtime.start(Agent("a", "openai/m", fallback_models=[spare], tools=[pay, desk]), "Hi")
    await until_waiting(handle)
    waiting = await handle.get_status()
    rotate("new")
    await handle.approve()
    result = await handle.wait()

    assert result.stop_reason == "authentication" and "[secret]" in result.error
    assert server.received[-2].headers["authorization"] == "Bearer hush-new-OPENAI_API_KEY"
    assert site.seen[0].headers["authorization"] == "Bearer hush-new-SHOP_TOKEN"
    assert desks[0].requests[-1][1]["authorization"] == "Bearer hush-new-DESK_TOKEN"
    recording = await handle.history()
    history = b"".join(event.SerializeToString() for each in recording.histories for event in each.events)
    assert b"refused" in history
    home = Path(perdure_env["PERDURE_HOME"])
    places = {
        "history": history + b"".join(recording.payloads.values()),
        "the server's files": b"".join(path.read_bytes() for path in home.iterdir() if path.is_file()),
        "events": repr([event async for event in handle.events()]).encode(),
        "status": repr((waiting, await handle.get_status(), result.to_dict())).encode(),
        "logs": caplog.text.encode(),
    }
    assert [place for place, data in places.items() if b"hush-" in data] == []


async def test_a_function_decides_which_remote_calls_wait_for_a_person(runtime, site, desks):
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}, "additionalProperties": True}

    def pay(name, gate):
        return http_tool(name, url=site.url, method="POST", input_schema=schema, approval_required=gate)

    tools = [
        pay("pay", lambda cents: cents > 50),
        pay("repay", lambda args: args["cents"] > 50),
        mcp_tool(desks[0].url, approval_required=lambda tool_name, args: args.get("title") == "Fire"),
    ]
    free = calls("pay", cents=5) + calls("repay", cents=6) + calls("create_ticket", title="Jam")
    held = [
        calls("pay", cents=99),
        calls("repay", cents=99, args={"cents": 1}),
        calls("create_ticket", title="Fire"),
    ]
    handle = await runtime.start(Agent("a", scripted(free, *held, "Done"), tools=tools), "Hi")
    asked = []
    async for event in handle.events():
        if event.type == "waiting":
            asked.append(event.tool_name)
            await (handle.approve() if event.tool_name == "pay" else handle.reject("No"))
    assert asked == ["pay", "repay", "create_ticket"]
    assert sorted(json.loads(seen.body)["cents"] for seen in site.seen) == [5, 6, 99]
    assert len(desks[0].calls) == 1
