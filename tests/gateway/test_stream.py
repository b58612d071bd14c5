"""The event stream."""

import asyncio
import socket
from contextlib import AsyncExitStack, closing
from itertools import islice, pairwise

import httpx2
import pytest

from perdure.gateway import server
from perdure.gateway.settings import GatewaySettings
from perdure.sdk.client.internals import async_runtime, run_on
from perdure.testing import calls, scripted
from support.processes import eventually
from support.wire import Wire, agent, unique


def test_a_stream_resumes_anywhere_on_any_gateway_with_nothing_lost_or_repeated(gateway, model_server):
    model_server.script = scripted(calls("look", n=1) + calls("look", n=2), "Line one\nline\u2028two")
    wire, other = gateway(), gateway()
    run = wire.start(agent("panel", strategy="parallel", agents=[agent("a", "look"), agent("b", "look")]))
    with closing(wire.events(run)) as live:
        seen = list(islice(live, 3))
    for task in reversed([wire.take("look") for _ in range(4)]):
        wire.finish(task, {"result": task["inputData"]["n"] * 10})
    seen += other.events(run, after=3)

    member = ["thinking", *["tool_call", "tool_result"] * 2, "thinking"]
    assert sorted(event["type"] for event in seen) == sorted(["handoff", *member] * 2 + ["done"])
    assert [event["id"] for event in seen] == list(range(1, 16))
    assert seen[-1]["output"]["subResults"]["b"] == "Line one\nline\u2028two"
    for call, result in pairwise(seen):
        if call["type"] == "tool_call":
            assert (result["result"], result["executionId"]) == (call["args"]["n"] * 10, call["executionId"])
    for after in (None, 1, 6, 14, 15, 99):
        assert list(wire.events(run, after)) == seen[after:]


def test_a_waiting_stream_sends_heartbeats_and_leaves_nothing_behind(
    wire, runtime, model_server, monkeypatch
):
    async def copiers():
        return sum("EventStream._copy" in repr(task) for task in asyncio.all_tasks())

    monkeypatch.setattr("perdure.gateway.sse.HEARTBEAT_SECONDS", 0.05)
    model_server.script = calls("look")
    run = wire.start(agent("desk", "look"))
    with wire.stream("GET", f"/api/agent/stream/{run}") as response:
        lines = response.iter_lines()
        assert next(lines) == ":connected"
        assert ":heartbeat" in lines
        assert run_on(runtime, copiers()) == 1
    eventually(lambda: run_on(runtime, copiers()) == 0)
    assert wire.status(run)["isRunning"]


def test_a_stopping_gateway_drops_its_streams_since_clients_take_a_clean_end_for_success(
    runtime, model_server, caplog
):
    model_server.script, opened = calls("look"), AsyncExitStack()
    serving = server.serving(async_runtime(runtime), GatewaySettings(port=0, task_queue=unique("gateway")))
    with Wire(run_on(runtime, opened.enter_async_context(serving))) as wire:
        events = wire.events(wire.start(agent("desk", "look")))
        assert next(events)["type"] == "thinking"
        with socket.create_connection((wire.base_url.host, wire.base_url.port)) as poller:
            poller.sendall(
                b"GET /api/tasks/poll/batch/idle?timeout=30000 HTTP/1.1\r\nHost: localhost\r\n\r\n"
            )
            assert wire.poll("idle") == []
            run_on(runtime, opened.aclose())
            assert poller.makefile().read().endswith("[]")
        with pytest.raises(httpx2.TransportError):
            next(events)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_last_event_id_that_is_no_number_is_refused(wire):
    response = wire.get(f"/api/agent/stream/{wire.start(agent())}", headers={"Last-Event-ID": "later"})
    assert (response.status_code, response.json()["error"].partition(":")[0]) == (400, "last-event-id")
