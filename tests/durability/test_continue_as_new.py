"""A long run moves to a new Temporal run between turns, and nobody outside can tell."""

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from perdure import Agent, AgentRuntime, Budget, ToolContext, tool
from perdure.sdk.client.internals import run_on
from perdure.testing import calls, replay, says, scripted
from support.durable import Gate, client_of, counting, recorded, recorded_bytes, results_in, unique
from support.processes import eventually, pending


@pytest.fixture
def runtime(perdure_env):
    """Every turn ends in a continue-as-new."""
    with AgentRuntime(task_queue=unique("rolling"), history_events=10, drain_seconds=1) as runtime:
        yield runtime


@tool
async def step(n: int, context: ToolContext) -> str:
    return context.idempotency_key


@tool(approval_required=True)
async def refund(order: str) -> str:
    return f"refunded {order}"


def rollovers(handle):
    return len(recorded(handle.history(), "workflow_execution_continued_as_new"))


def test_turns_usage_keys_messages_and_events_carry_over(runtime):
    model = scripted(calls("step", n=0), calls("refund", order="A7"), calls("step", n=0), "done")
    handle = runtime.start(Agent("long", model, tools=[step, refund]), "Go")
    pending(handle)
    handle.send("Be quick.")
    handle.approve()
    events, result = list(handle.events()), handle.wait()

    assert rollovers(handle) == 3
    assert (result.output, result.turns, result.usage.total_tokens) == ("done", 4, 60)
    assert result.tool_calls[0].result != result.tool_calls[2].result
    assert [m.content for m in result.messages if m.role == "user"] == ["Go", "Be quick."]
    assert list(model.requests[-1].messages) == result.messages[:-1]
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    turn = ["thinking", "message", "tool_call"]
    assert [event.type for event in events] == [
        *(*turn, "tool_result"),
        *(*turn, "waiting", "user_message", "approved", "tool_result"),
        *(*turn, "tool_result"),
        *("thinking", "message", "done"),
    ]
    assert list(handle.events(after=events[6].cursor)) == events[7:]
    assert (handle.get_status().agent, handle.get_status().prompt) == ("long", "Go")
    assert replay(handle.history()) == 4


def test_a_child_that_waits_for_approval_holds_the_move_back(runtime):
    clerk = Agent("clerk", scripted(calls("refund", order="A7"), "paid"), tools=[refund])
    model = scripted(
        calls("create_task", agent="clerk", prompt="Refund A7", description="refund", background=True),
        *[calls("step", n=0)] * 8,
        calls("wait_for_task", task_id="task-1"),
        "done",
    )
    handle = runtime.start(Agent("boss", model, agents=[clerk], strategy="supervisor", tools=[step]), "Go")
    approval = pending(handle)[0]
    eventually(lambda: len(handle.history().histories[0].events) >= 80)
    assert rollovers(handle) == 0

    handle.approve(approval.id)
    result = handle.wait()

    assert (result.output, result.workflow_id, result.turns) == ("done", handle.workflow_id, 11)
    assert (result.sub_results["clerk"].output, result.usage.requests) == ("paid", 13)
    assert rollovers(handle) >= 2
    own = [event.seq for event in handle.events() if event.depth == 0]
    assert own == list(range(1, len(own) + 1))


def test_no_message_is_lost_among_many_moves(runtime):
    def until_told(request):
        return "done" if request.messages[-1].content == "last" else calls("step", n=0)

    handle = runtime.start(Agent("long", scripted(until_told), tools=[step], max_turns=1000), "Go")
    sent = []
    while len(sent) < 30 or rollovers(handle) < 3:
        handle.send(text := f"note {len(sent)}")
        sent.append(text)
    handle.send("last")

    assert [m.content for m in handle.wait().messages if m.role == "user"] == ["Go", *sent, "last"]


@pytest.mark.parametrize(("ending", "reason"), [("cancel", "cancelled"), ("stop", "stopped")])
def test_an_ending_is_not_forgotten_in_a_move(runtime, ending, reason):
    model = scripted(calls("step", n=0))
    handles = [runtime.start(Agent("long", model, tools=[step], max_turns=1000), "Go") for _ in range(3)]
    for handle in handles:
        eventually(lambda handle=handle: rollovers(handle))
        getattr(handle, ending)()

    for result in (handle.wait() for handle in handles):
        assert result.stop_reason == reason
        assert result.messages[0].content == "Go" and result.usage.requests == result.turns > 0


def test_a_pause_carries_over(runtime):
    gate = Gate()

    @tool
    async def hold() -> None:
        await gate.hold()

    model = scripted(calls("hold"), "done")
    handle = runtime.start(Agent("long", model, tools=[hold]), "Go")
    gate.wait()
    handle.pause()
    gate.open()
    eventually(lambda: rollovers(handle))

    assert (handle.get_status().status, len(model.requests)) == ("PAUSED", 1)
    handle.resume()
    assert handle.wait().output == "done"


def test_a_run_outlives_the_retention_of_its_first_temporal_run(runtime):
    model = scripted(calls("step", n=0), calls("refund", order="A7"), "done")
    handle = runtime.start(Agent("long", model, tools=[step, refund]), "Go")
    pending(handle)
    client, started = client_of(runtime), recorded(handle.history(), "workflow_execution_started")
    first = WorkflowExecution(workflow_id=handle.workflow_id, run_id=started[0].original_execution_run_id)
    request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=first)
    run_on(runtime, client.workflow_service.delete_workflow_execution(request))
    eventually(lambda: rollovers(handle) == 0)
    handle = runtime.handle(handle.workflow_id)
    handle.approve()

    assert (handle.wait().output, handle.wait().messages[0].content) == ("done", "Go")
    assert (replay(handle.history()), handle.delete()) == (2, 1)


@pytest.mark.parametrize(
    ("max_turns", "budget", "reason"),
    [(3, None, "max_turns"), (9999, Budget(tokens=40), "token_budget"), (9999, Budget(seconds=1), "timeout")],
)
def test_limits_count_from_the_true_beginning(runtime, max_turns, budget, reason):
    agent = Agent("long", scripted(calls("step", n=0)), tools=[step], max_turns=max_turns)
    result = runtime.run(agent, "Go", budget=budget)

    assert result.stop_reason == reason
    assert result.turns == 3 or reason == "timeout"


@pytest.mark.soak
def test_2000_turns_finish_under_default_settings(perdure_runtime):
    @tool(effect="read")
    async def fetch(n: int) -> str:
        return f"{n}:".ljust(4096, "x")

    def script(request):
        del model.requests[:]
        if len(results_in(request)) == 1500:
            return calls("refund", order="A7")
        return says(request.messages[-1].content) if len(results_in(request)) == 2000 else count(request)

    model, count = scripted(script), counting("fetch", 2000)
    handle = perdure_runtime.start(Agent("long", model, tools=[fetch, refund], max_turns=2001), "Go")
    eventually(lambda: handle.get_status().is_waiting, seconds=3000, every=1)
    handle.send("Carry on.")
    handle.approve()
    result, recording = handle.wait(), handle.history()

    assert result.output.startswith("1999:")
    assert (result.turns, result.usage.total_tokens, len(result.tool_calls)) == (2001, 2001 * 15, 2000)
    assert [m.content for m in result.messages if m.role == "user"] == ["Go", "Carry on."]
    numbers = [event.seq for event in handle.events()]
    assert numbers == list(range(1, len(numbers) + 1))
    assert len(recording.histories) > 3 and recorded_bytes(recording) < 40_000_000
    print(f"{len(recording.histories)} Temporal runs, {recorded_bytes(recording)} bytes")
