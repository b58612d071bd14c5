"""What all shapes share: nesting, streaming, approval, cancellation, messages, context and replay."""

import pytest

from perdure import Agent, ToolContext, define_agent, tool
from perdure.testing import calls, says, scripted
from support.replays import runs_replayed
from support.shape_scenarios import SCENARIOS
from support.shapes import HOLDERS, around, chaired, echo, speaker

every_holder = pytest.mark.parametrize("shape", HOLDERS)


def tree_of(result):
    yield result
    for child in result.children:
        yield from tree_of(child)


def cashier(paid):
    @tool(approval_required=True)
    def refund(order_id: str, context: ToolContext) -> str:
        """Pay an order back."""
        paid.append((order_id, dict(context.context), context.parent_chain, context.services["db"]))
        return "The refund is on its way"

    return speaker("cashier", calls("refund", order_id="A7"), echo, tools=[refund])


def asks_to_refund(event):
    return event.type == "waiting" and event.tool_name == "refund"


@every_holder
def test_a_shape_streams_waits_for_approval_and_hands_its_context_down(runtime, shape):
    paid, models = [], []
    member = cashier(paid)
    team = around(shape, member, script=lambda *turns: models.append(scripted(*turns)) or models[-1])
    handle = runtime.start(team, "Refund A7", stream=True, context={"tenant": "tenant-4471"})

    waiting = chaired(handle, until=asks_to_refund)[-1]
    assert (waiting.agent, waiting.depth, waiting.parent_id) == ("cashier", 1, handle.workflow_id)
    assert handle.get_status().is_waiting and paid == []
    handle.approve(waiting.approval_id)
    result, events = handle.wait(), list(handle.events())

    assert result.is_success and "The refund is on its way" in result.output
    [(order_id, context, chain, database)] = paid
    assert (context, chain, database.owner_of(order_id)) == (
        {"tenant": "tenant-4471"},
        (shape,),
        "owner of A7",
    )
    requests = [request for model in (member.model, *models) for request in model.requests]
    assert "tenant-4471" not in repr(requests)
    deltas = [event.content for event in events if event.type == "text_delta" and event.agent == "cashier"]
    assert "".join(deltas) == "The refund is on its way"
    assert {event.root_id for event in events} == {handle.workflow_id}
    assert [event.output for event in events if event.type == "done"] == [result.output]
    assert (result.usage.requests, result.usage.total_tokens) == (len(requests), 15 * len(requests))
    assert [call.name for call in result.tool_calls].count("refund") == 1


@every_holder
def test_cancelling_a_shape_ends_its_members_too(runtime, shape):
    paid = []
    handle = runtime.start(around(shape, cashier(paid)), "Refund A7")
    waiting = chaired(handle, until=asks_to_refund)[-1]

    handle.cancel()
    result = handle.wait()

    assert (result.status, result.stop_reason, paid) == ("CANCELLED", "cancelled", [])
    assert result.sub_results["cashier"].status == "CANCELLED"
    assert result.sub_results["cashier"].usage.total_tokens == 15 <= result.usage.total_tokens
    assert runtime.handle(waiting.workflow_id).get_status().is_complete


@every_holder
def test_a_shape_takes_a_list_of_messages(runtime, shape):
    member = speaker("member")
    messages = [
        {"role": "user", "content": "My order is A7."},
        {"role": "assistant", "content": "What about it?"},
        {"role": "user", "content": "Where is it?"},
    ]
    chaired(handle := runtime.start(around(shape, member), messages))
    result = handle.wait()

    assert result.is_success
    assert [message.content for message in result.messages[:3]] == [each["content"] for each in messages]
    seen = [message.content for message in member.model.requests[0].messages]
    is_briefed = shape in ("supervisor", "agent_tool", "steps")
    assert seen == (["Where is it?"] if is_briefed else [each["content"] for each in messages])


def nested(runtime, shapes, leaf):
    agent = leaf
    for level, shape in enumerate(reversed(shapes)):
        agent = around(shape, agent, f"{shape}{level}")
    chaired(handle := runtime.start(agent, "Where is A7?"))
    return handle.wait()


@define_agent
def locate(request: str, context: ToolContext) -> str:
    return f"found {'A7' if 'A7' in request else 'nothing'} at depth {len(context.parent_chain)}"


@pytest.mark.parametrize("shapes", [HOLDERS, HOLDERS[::-1]], ids=["forwards", "backwards"])
def test_all_shapes_nest_in_one_chain(runtime, shapes):
    result = nested(runtime, shapes, locate)

    assert "found A7 at depth 12" in result.output
    assert all(run.is_success for run in tree_of(result))


@pytest.mark.soak
@pytest.mark.parametrize("inner", HOLDERS)
@every_holder
def test_every_shape_is_a_member_of_every_other(runtime, shape, inner):
    assert "found A7 at depth 2" in nested(runtime, [shape, inner], locate).output


@every_holder
def test_a_members_failure_is_named(runtime, shape):
    @define_agent
    def broken(request):
        raise RuntimeError("the disk is full")

    chaired(handle := runtime.start(around(shape, broken), "Go"))
    result = handle.wait()

    is_told_to_a_model = shape in ("handoff", "supervisor", "agent_tool", "steps")
    assert result.is_success == is_told_to_a_model
    report = result.output if is_told_to_a_model else result.error
    assert "broken" in report and "the disk is full" in report
    assert result.sub_results["broken"].status == "FAILED"


def test_one_agent_serves_overlapping_runs(runtime):
    agent = Agent("parrot", scripted(lambda request: says(request.messages[-1].content, delay=0.1)))
    team = around("sequential", agent)
    handles = [runtime.start(team, f"Run {number}") for number in range(3)]

    assert [handle.wait().output for handle in handles] == ["Run 0", "Run 1", "Run 2"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_shapes_history_replays(runtime, name):
    handle = runtime.handle(SCENARIOS[name](runtime))

    assert runs_replayed(handle.history()) == len(list(tree_of(handle.wait())))
