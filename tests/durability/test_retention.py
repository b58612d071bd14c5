"""An open run stays readable and decidable after retention has removed its earlier histories."""

import time
from collections import Counter
from contextlib import closing

import pytest
from typer.testing import CliRunner

from perdure import Agent, AgentRuntime, ApprovalError, tool
from perdure.activities.storage.blobs import Blobs
from perdure.cli.main import app
from perdure.core.runs import RunInput
from perdure.gateway.server import serving
from perdure.gateway.settings import GatewaySettings
from perdure.sdk.client.internals import async_runtime, connection_of, run_on
from perdure.sdk.history.events import EventProjection
from perdure.sdk.history.records import Decoder, Started
from perdure.testing import calls, replay, says, scripted
from support.durable import client_of, results_in, unique
from support.processes import eventually, pending
from support.retention import closed_histories, expire, is_gone
from support.scenarios import SCENARIOS
from support.servers import StockServer
from support.wire import Wire


@tool
def look(page: int) -> str:
    return f"Page {page}."


@tool(approval_required=True)
def refund(cents: int) -> str:
    return f"Refunded {cents}."


def clerk():
    by_results = {
        0: says("Looking.") + calls("look", page=1) + calls("missing"),
        2: calls("look", page=2),
        3: calls("refund", cents=9),
        4: says("Done."),
    }
    return Agent(
        "clerk", scripted(lambda request: by_results[len(results_in(request))]), tools=[look, refund]
    )


@pytest.fixture
def runtime(perdure_env):
    """Its runs continue as new after every turn."""
    with AgentRuntime(task_queue=unique("retention"), history_events=10, drain_seconds=1) as rolling:
        yield rolling


@pytest.fixture
def wire(runtime):
    server = serving(async_runtime(runtime), GatewaySettings(port=0, task_queue=unique("gateway")))
    with Wire(run_on(runtime, server.__aenter__())) as client:
        yield client
    run_on(runtime, server.__aexit__(None, None, None))


def so_far(handle, after=None):
    return list(handle.events(after, tokens=False, ordered=True, follow=False))


def facts(events):
    return [event.replace(cursor="") for event in events]


def test_a_run_whose_start_has_gone_is_read_decided_and_forked_as_before(runtime):
    agent = clerk()
    prompt = [{"role": role, "content": role * 100} for role in ("user", "assistant", "user")]
    runtime.run(Agent("clerk", scripted("Hello.")), "Hi.", session_id="s")
    handle = runtime.start(agent, prompt, session_id="s")
    pending(handle)
    given, before, closed = handle.input(), so_far(handle), closed_histories(handle)
    assert len(closed) == 2

    # Retention is jittered, so the later history may go first.
    for gone in reversed(closed):
        expire(runtime, [gone])
        after = so_far(handle)
        assert after[-1] == before[-1] and all(event in before for event in after)
    assert after == before[-len(after) :] and after[0].seq > 1
    assert so_far(handle, before[0].cursor) == after
    assert so_far(handle, after[0].cursor) == after[1:]
    assert handle.input().replace(progress=None) == given
    assert handle.get_status().is_waiting

    with pytest.raises(ApprovalError, match="cents"):
        handle.approve(args={"cents": "all"})
    handle.approve(args={"cents": 5})
    result = handle.wait()
    assert result.tool_calls[-1].result == "Refunded 5." and len(result.tool_calls) == 4
    assert replay(handle.history()) == 2

    fork = runtime.fork(handle.workflow_id, turn=3)
    assert pending(fork)[0].args == {"cents": 9}
    fork.approve()
    forked = fork.wait().messages
    assert forked[:10] == result.messages[:10] and [m.content for m in forked[10:]] == [
        "",
        "Refunded 9.",
        "Done.",
    ]


def test_a_repeated_message_is_no_event_although_the_first_has_gone(runtime):
    agent = Agent("clerk", scripted(*[calls("refund", cents=n) for n in (1, 2)], "Done."), tools=[refund])
    handle = runtime.start(agent, "Go")
    pending(handle)
    handle.send("Hurry.", idempotency_key="once")
    handle.approve()
    eventually(lambda: pending(handle)[0].args == {"cents": 2})
    expire(runtime, closed_histories(handle))
    handle.send("Hurry.", idempotency_key="once")
    handle.cancel()
    assert handle.wait().stop_reason == "cancelled"
    assert "user_message" not in [event.type for event in so_far(handle)]


def test_a_run_that_an_earlier_version_continued_is_still_read(runtime, monkeypatch):
    """Such a run carries neither the length of its prompt nor the number of its events."""
    replace = RunInput.replace
    unknown = ("prompt_length", "event_count")
    monkeypatch.setattr(
        RunInput, "replace", lambda self, **new: replace(self, **{k: new[k] for k in new if k not in unknown})
    )
    handle = runtime.start(clerk(), "Refund A7.")
    pending(handle)
    before, closed = so_far(handle), closed_histories(handle)
    expire(runtime, closed[:1])
    fewer = so_far(handle)
    expire(runtime, closed[1:])

    after = so_far(handle, before[0].cursor)
    assert after == fewer[-len(after) :] and after[-1].approval == before[-1].approval
    assert [message.content for message in handle.input().prompt] == ["Refund A7."]
    handle.approve(args={"cents": 5})
    handle.wait()
    assert so_far(handle, before[-1].cursor)[-1].type == "done"


def test_a_team_is_followed_through_the_gateway_the_console_and_the_command_line(runtime, wire, monkeypatch):
    monkeypatch.setattr("perdure.gateway.conductor.stream.ERA_SECONDS", 1)
    members = [Agent("greeter", scripted("Refund A7.")), clerk()]
    handle = runtime.start(Agent("team", agents=members, strategy="sequential"), "Help me.")
    run, [asked] = handle.workflow_id, pending(handle)
    before = so_far(handle)
    with closing(wire.events(run)) as live:
        last_id = next(frame["id"] for frame in live if frame["type"] == "waiting")
    assert "retention" not in CliRunner().invoke(app, ["show", run]).output
    expire(runtime, closed_histories(handle))

    after = so_far(handle)
    assert after[-1].approval == asked and all(event in facts(before) for event in facts(after))
    execution = wire.ok("GET", f"/workflow/{run}")
    assert execution["input"]["prompt"] == "Help me." and execution["tasks"][-1]["taskType"] == "HUMAN"
    assert wire.ok("GET", f"/workflow/{asked.run_id}")["tokenUsage"]["totalTokens"] == 45
    shown = wire.get(f"/console/api/runs/{asked.run_id}/input").json()
    assert (shown["prompt"][0]["content"], shown["first_turn"], shown["has_expired"]) == (
        "Refund A7.",
        3,
        True,
    )
    assert wire.get(f"/console/api/runs/{asked.run_id}/events/1/content").status_code == 404
    printed = CliRunner().invoke(app, ["show", run]).output
    assert "Request: Help me." in printed and printed.count("retention has removed") == 1

    eventually(lambda: time.time() - before[-1].time.timestamp() > 1)
    decision = {"id": asked.id, "approved": True, "args": '{"cents": 5}'}
    assert wire.post("/console/api/decisions", json=decision).is_success
    assert [frame["type"] for frame in wire.events(run, last_id)] == [
        "tool_call",
        "tool_result",
        "thinking",
        "done",
    ]
    assert list(handle.wait().sub_results) == ["greeter", "clerk"]


@pytest.mark.soak
def test_a_terminated_member_whose_history_has_gone_is_still_named(runtime):
    handle = runtime.start(Agent("team", agents=[clerk()], strategy="sequential"), "Go")
    child = pending(handle)[0].run_id
    run_on(runtime, client_of(runtime).get_workflow_handle(child).terminate())
    handle.wait()
    expire(runtime, [each for each in closed_histories(handle) if each[0] == child])
    [done] = [event for event in so_far(handle) if event.type == "agent_done"]
    assert (done.target, done.stop_reason) == ("clerk", "terminated")


@pytest.mark.soak
def test_with_a_retention_of_seconds(perdure_env, tmp_path):
    with (
        StockServer(tmp_path, retention_seconds=5) as server,
        AgentRuntime(address=server.address, history_events=10) as runtime,
    ):
        handle = runtime.start(clerk(), "Refund A7.")
        pending(handle)
        before, closed = so_far(handle), closed_histories(handle)
        eventually(lambda: all(is_gone(runtime, *each) for each in closed))
        after = so_far(handle)
        assert len(after) < len(before) and after == before[-len(after) :]
        assert handle.input().prompt[0].content == "Refund A7."
        handle.approve(args={"cents": 5})
        assert handle.wait().tool_calls[-1].result == "Refunded 5."


@pytest.mark.parametrize(
    "name",
    ["handoff", "supervisor", "swarm", "guardrails", "fallback_and_compaction", "steering", "ordered_calls"],
)
def test_a_run_counts_its_events_as_a_reader_does(runtime, name):
    handle = runtime.handle(SCENARIOS[name](runtime))
    numbers = run_on(runtime, counts(runtime, handle.history()))
    assert numbers and all(carried == read for carried, read in numbers), numbers


async def counts(runtime, recording):
    """At each continue-as-new: the count that the run carried over, and the events read so far."""
    link, seen, found = connection_of(runtime), Counter(), []
    decoder = Decoder((await link.connect()).client.data_converter)
    for history in recording.histories:
        run_id, projection = history.workflow_id, EventProjection(link.transcripts)
        async for _, record in decoder.parse(run_id, history.events, {}):
            seen[run_id] += len(await projection.read(record))
            if isinstance(record, Started) and projection.input.progress:
                found.append((projection.input.event_count, seen[run_id]))
    return found


def test_taking_a_run_over_does_not_store_its_large_approvals_again(perdure_env, monkeypatch):
    @tool(approval_required=True)
    def sign(text: str) -> str:
        return "Signed."

    agent = Agent(
        "notary", scripted(calls("sign", text="a" * 40_000), calls("sign", text="b"), "Done."), tools=[sign]
    )
    stored, put = [], Blobs.put
    with AgentRuntime(agent) as first:
        handle = first.start(agent, "Go")
        handle.approve(pending(handle)[0].id, args={"text": "c" * 40_000})
        eventually(lambda: pending(handle)[0].args == {"text": "b"})
    monkeypatch.setattr(Blobs, "put", lambda self, scope, data: stored.append(data) or put(self, scope, data))
    with AgentRuntime(agent) as second:
        second.handle(handle.workflow_id).approve()
        assert second.handle(handle.workflow_id).wait().output == "Done."
    assert not [data for data in stored if b'"requested_at"' in data or b'"type":"approved"' in data]
