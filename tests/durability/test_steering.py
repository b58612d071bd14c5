"""Messages, pauses, cancellation, deadlines and idempotency keys."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Agent, AgentRuntime, Budget, RunFinishedError, ToolContext, tool
from perdure.testing import calls, fails, says, scripted
from support.durable import Gate, is_paired, unique
from support.processes import eventually, pending


def held_tool(gate, **options):
    @tool(**options)
    async def hold() -> str:
        await gate.hold()
        return "held"

    return hold


def held_turn(gate, turn):
    async def step(request):
        await gate.hold()
        return turn

    return step


def test_a_message_sent_during_a_tool_call_follows_its_result(runtime):
    gate, model = Gate(), scripted(calls("hold"), "done")
    handle = runtime.start(Agent("desk", model, tools=[held_tool(gate)]), "Go")
    gate.wait()
    handle.send("one")
    handle.send("two")
    gate.open()

    assert handle.wait().output == "done"
    assert [message.content for message in model.requests[1].messages] == ["Go", "", "held", "one", "two"]
    with pytest.raises(RunFinishedError, match="session_id"):
        handle.send("three")


@pytest.mark.parametrize(("max_turns", "output", "unread"), [(2, "second", []), (1, "first", ["Wait"])])
def test_a_message_sent_during_the_answer_gets_another_turn_or_is_returned(
    runtime, max_turns, output, unread
):
    gate = Gate()
    model = scripted(held_turn(gate, "first"), "second")
    handle = runtime.start(Agent("desk", model, max_turns=max_turns), "Go")
    gate.wait()
    handle.send("Wait")
    gate.open()
    result = handle.wait()

    assert (result.output, result.unread) == (output, unread)


def test_a_message_reaches_the_member_that_holds_the_conversation(runtime):
    gate = Gate()
    member = Agent("member", scripted(calls("hold"), "done"), tools=[held_tool(gate)])
    handle = runtime.start(Agent("desk", scripted(calls("transfer_to_member"), "bye"), agents=[member]), "Go")
    gate.wait()
    handle.send("In euros")
    next(event for event in handle.events() if event.type == "user_message" and event.agent == "member")
    gate.open()

    assert [message.content for message in handle.wait().messages].count("In euros") == 1
    assert member.model.requests[-1].messages[-1].content == "In euros"


def test_a_pause_holds_a_sub_agents_next_step_until_resume(runtime):
    gate, ran = Gate(), []

    @tool
    def pay() -> None:
        ran.append(1)

    member = Agent("member", scripted(held_turn(gate, calls("pay")), "paid"), tools=[pay])
    handle = runtime.start(Agent("team", agents=[member], strategy="sequential"), "Go")
    gate.wait()
    handle.pause()
    events = (event for event in handle.events() if event.agent == "member")
    next(event for event in events if event.type == "paused")
    gate.open()
    next(event for event in events if event.type == "tool_call")

    status = handle.get_status()
    assert (status.status, "resume()" in status.waiting_for, ran) == ("PAUSED", True, [])
    handle.resume()
    assert (handle.wait().output, ran) == ("paid", [1])
    assert [event.type for event in events][:2] == ["resumed", "tool_result"]


@pytest.mark.parametrize(("ending", "reason"), [("cancel", "cancelled"), ("stop", "stopped")])
def test_a_run_that_is_ended_before_any_worker_sees_it_does_nothing(perdure_env, ending, reason):
    agent, queue = Agent("desk", scripted("done")), unique("later")
    with AgentRuntime(worker=False, task_queue=queue) as client:
        handle = client.start(agent, "Go")
        getattr(handle, ending)()
        with AgentRuntime(agent, task_queue=queue):
            assert handle.wait().stop_reason == reason
    assert agent.model.requests == []


def test_a_paused_run_can_be_cancelled(runtime):
    @tool(approval_required=True)
    def pay() -> None:
        raise AssertionError

    handle = runtime.start(Agent("desk", scripted(calls("pay"), "done"), tools=[pay]), "Go")
    pending(handle)
    handle.pause()
    handle.approve()
    handle.cancel()
    result = handle.wait()

    assert result.status == "CANCELLED"
    assert result.tool_calls[0].result == "Not run: the run ended first."


@pytest.mark.parametrize(("seconds", "status"), [(None, "CANCELLED"), (2, "TIMED_OUT")])
def test_an_ending_reaches_streams_tools_and_every_child(runtime, model_server, seconds, status):
    model_server.script = says("word " * 100_000, piece_delay=0.05)
    gate, blocking = Gate(), Gate()

    @tool(effect="write", concurrent=True)
    def block(context: ToolContext) -> None:
        blocking.reached.set()
        try:
            while True:
                time.sleep(0.01)
        finally:
            blocking.cancelled.set()

    worker = Agent("worker", scripted(calls("hold") + calls("block"), "no"), tools=[held_tool(gate), block])
    inner = Agent("inner", agents=[worker], strategy="sequential")
    team = Agent("team", agents=[Agent("talker", "openai/test"), inner], strategy="parallel")
    handle = runtime.start(team, "Go", budget=Budget(seconds=seconds))
    if not seconds:
        eventually(lambda: gate.reached.is_set() and blocking.reached.is_set() and model_server.open_streams)
        handle.cancel("Not needed.")
    result = handle.wait()

    assert result.status == status
    assert {child.status for child in result.children} <= {"CANCELLED", "TIMED_OUT"}
    eventually(lambda: model_server.open_streams == 0)
    eventually(lambda: all(each.cancelled.is_set() == each.reached.is_set() for each in (gate, blocking)))
    assert len(worker.model.requests) <= 1
    assert all(is_paired(below.messages) for child in result.children for below in child.children)


def test_a_deadline_ends_a_wait_for_approval(runtime):
    @tool(approval_required=True)
    def pay() -> None: ...

    handle = runtime.start(Agent("desk", scripted(calls("pay")), tools=[pay], timeout_seconds=0.5), "Go")

    assert handle.wait().stop_reason == "timeout"
    assert handle.get_status().pending_approvals == []


def test_a_once_call_that_ends_just_after_a_cancellation_keeps_its_result(runtime):
    gate = Gate()
    handle = runtime.start(
        Agent("desk", scripted(calls("hold")), tools=[held_tool(gate, effect="once")]), "Go"
    )
    gate.wait()
    handle.cancel()
    gate.open()
    result = handle.wait()

    assert (result.status, result.tool_calls[0].result) == ("CANCELLED", "held")


def test_a_wait_of_three_hours_is_over_the_retry_budget(runtime):
    model = scripted(fails(429, retry_after=3 * 3600), "too early")
    result = runtime.run(Agent("desk", model), "Go")

    assert (result.stop_reason, len(model.requests)) == ("rate_limit", 1)
    assert "10800 s, which is over the retry budget" in result.error


def test_a_wait_of_ten_minutes_shows_when_it_ends_and_can_be_cancelled(runtime):
    model = scripted(fails(429, retry_after=600), "too early")
    handle = runtime.start(Agent("desk", model), "Go")
    eventually(lambda: "attempt 2 at 20" in handle.get_status().waiting_for)
    handle.cancel()

    assert (handle.wait().status, len(model.requests)) == ("CANCELLED", 1)


def test_a_key_gives_one_run_however_often_and_whenever_it_is_used(runtime):
    agent = Agent(unique("desk"), scripted("done"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: runtime.run(agent, "Go", idempotency_key="k"), range(4)))
    results.append(runtime.run(agent, "Go", idempotency_key="k"))

    assert {(result.workflow_id, result.output) for result in results} == {(results[0].workflow_id, "done")}
    assert len(agent.model.requests) == 1
    others = [{"idempotency_key": "K"}, {"idempotency_key": "k", "context": {"tenant": "other"}}, {}]
    assert len({runtime.run(agent, "Go", **options).workflow_id for options in others}) == 3
    assert len(agent.model.requests) == 4


def test_a_key_does_not_start_a_failed_run_again(runtime):
    agent = Agent(unique("desk"), scripted(fails(401), "done"))

    assert [runtime.run(agent, "Go", idempotency_key="k").stop_reason for _ in "12"] == ["authentication"] * 2
