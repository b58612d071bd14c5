"""A server that stalls, restarts or limits its rate only slows a client down."""

import asyncio
import logging
from datetime import timedelta
from itertools import islice, pairwise

import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import RPCError, RPCStatusCode

from perdure import Agent, AsyncAgentRuntime, tool
from perdure.sdk.client.internals import connection_of
from perdure.testing import calls, scripted
from perdure.worker import retries
from perdure.worker.connection import connect
from perdure.worker.settings import Settings
from support.durable import recorded
from support.network import Network
from support.servers import StockServer


def desk():
    pay = tool(lambda: "Paid.", name="pay", approval_required=True)
    return Agent("desk", scripted(calls("pay"), "Done."), tools=[pay])


async def waiting(runtime, agent):
    handle = await runtime.start(agent, "Go")
    await anext(event async for event in handle.events() if event.approval)
    return handle.workflow_id


@pytest.mark.parametrize("seconds", [1.5, pytest.param(30, marks=pytest.mark.soak)])
async def test_requests_made_during_a_stall_take_effect_once(perdure_env, monkeypatch, seconds):
    agent = desk()
    async with AsyncAgentRuntime(agent, drain_seconds=1) as direct:
        address = (await connection_of(direct).connect()).address
        approved, told, cancelled = [await waiting(direct, agent) for _ in range(3)]
        with Network(address) as network:
            far, late = (AsyncAgentRuntime(worker=False, address=network.address) for _ in range(2))
            await far.start("desk", "First")
            if seconds < 30:  # Each request then times out several times, and every copy of it arrives.
                for module in ("sdk.client.start", "sdk.client.signals", "sdk.history.reader"):
                    monkeypatch.setattr(f"perdure.{module}.RPC_TIMEOUT", timedelta(seconds=0.4))
                monkeypatch.setattr("perdure.worker.connection._RPC_TIMEOUT", timedelta(seconds=0.4))
            with network.stalled():
                requests = asyncio.gather(
                    far.start(agent, "Second"),
                    late.start("desk", "Third"),
                    far.handle(approved).wait(),
                    far.handle(approved).approve(),
                    far.handle(told).send("Hurry."),
                    far.handle(cancelled).cancel(),
                )
                await asyncio.sleep(seconds)
            second, third, result, *_ = await requests
            assert second.is_new and third.is_new and result.output == "Done."
            await asyncio.gather(far.shutdown(), late.shutdown())
        await direct.handle(told).approve()
        heard = [m.content for m in (await direct.handle(told).wait()).messages if m.role == "user"]
        assert heard == ["Go", "Hurry."]
        assert (await direct.handle(cancelled).wait()).stop_reason == "cancelled"


@pytest.mark.parametrize(
    ("status", "failures"), [(RPCStatusCode.RESOURCE_EXHAUSTED, 12), (RPCStatusCode.UNAVAILABLE, 8)]
)
async def test_tries_are_spread_further_and_further_apart(monkeypatch, status, failures):
    pauses, errors = [], [RPCError("No.", status, b"")] * failures

    async def request():
        if errors:
            raise errors.pop()
        return "answer"

    async def note(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(retries.asyncio, "sleep", note)
    if status is RPCStatusCode.RESOURCE_EXHAUSTED:
        monkeypatch.setattr(retries, "OUTAGE_SECONDS", 0)
    assert await retries.retried(request, "somewhere") == "answer"
    assert len(set(pauses)) == failures and max(pauses) <= 5
    assert all(earlier <= later for earlier, later in islice(pairwise(pauses), 5))


def test_the_first_task_of_a_run_still_reaches_the_local_worker_with_its_start(runtime):
    agent = Agent("quick", scripted("Done."))
    runtime.run(agent, "Begin polling.")
    handle = runtime.start(agent, "Go")
    assert handle.wait().output == "Done."
    assert not recorded(handle.history(), "workflow_task_timed_out")


async def test_a_request_that_is_too_large_is_not_taken_for_a_rate_limit(perdure_env):
    connection = await connect(Settings())
    service = retries.retrying(connection.client).workflow_service
    with pytest.raises(RPCError, match="larger than max"):
        await service.describe_namespace(DescribeNamespaceRequest(namespace="x" * 5_000_000), retry=True)
    await connection.close()


@pytest.mark.soak
@pytest.mark.timeout(600)
async def test_a_rate_limited_namespace_fails_no_request(perdure_env, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    agent = desk()

    async def errand(address, number):
        async with AsyncAgentRuntime(worker=False, address=address) as client:
            handle = await client.start("desk", "Go")
            assert (await connection_of(client).connect()).indexed
            await anext(event async for event in handle.events() if event.approval)
            await handle.send("Hurry.")
            await (handle.cancel() if number % 2 else handle.approve())
            result = await handle.wait()
            return result.stop_reason, [m.content for m in result.messages].count("Hurry.")

    with StockServer(tmp_path, {"frontend.namespaceRPS": 10}) as server:
        async with AsyncAgentRuntime(agent, address=server.address, drain_seconds=1):
            ends = await asyncio.gather(*(errand(server.address, number) for number in range(20)))
    assert ends == [("end_turn", 1), ("cancelled", 0)] * 10
